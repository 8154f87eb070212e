"""`InputBatch`: the running sequences as named arrays (columns) by slot, so that a step's host work is vectorised."""

from dataclasses import dataclass, field

import numpy as np

from tiltlm_engine.requests.sequence import Sequence

BEAMS, PLAIN = -1, 0  # sampling groups; any other is the `sampling_group` of a control's executor
AUX_GROUP_OFFSET = 1 << 20  # added to the group of an auxiliary slot, which thereby sorts last
Column = np.ndarray  # int64, by slot


@dataclass
class BatchUpdate:
    """The slots that changed, for the parts that keep state by slot. They apply it in the order of its fields."""

    removed: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)  # each forked from its parent
    added: list[int] = field(default_factory=list)


class InputBatch:
    """Lengths include the prompt. An aux slot has a second prompt and its sequence's output, and is never sampled."""

    priority: Column  # lower is older
    sampling_group: Column
    parent: Column  # the slot that it was forked from since the last step, or -1
    has_aux: Column
    is_prefilling: Column
    is_pending: Column  # its last token is still on the device, and not yet in `token_ids`
    is_throttled: Column  # its steps count against the fair-share quota
    uses_long_rope: Column  # it is past the length that LongRoPE's short frequencies serve
    num_tokens: Column  # the last of which has not run yet
    num_computed_tokens: Column  # whose K and V are in the cache
    num_prompt_tokens: Column
    phase_start: Column  # the position of the first token that its present controls choose
    len_at_admission: Column  # above `num_tokens` while a preempted sequence redoes its output
    min_len: Column
    max_len: Column
    pooling_start: Column  # the first position in a classifier head's mean
    unique_token_at: Column  # the length at which it takes a token that no sibling has, or -1
    forced_eos: Column  # the token that it must end on at `max_len`, or -1
    needs_text: Column  # it streams, or its text can stop it or change its phase, so each token is detokenised at once
    needs_logprobs: Column
    is_probed: Column  # by a probe of its own or a vector's
    has_probes: Column  # whose readings are reported
    has_head_probes: Column
    can_speculate: Column
    has_masks: Column
    has_penalties: Column
    has_step_controls: Column
    num_bias_terms: Column
    first_token_skips: Column  # a bit for each bias term that skips the first output token

    def __init__(self, size: int) -> None:
        """Makes a zeroed array for each annotated field, over `size` sequence slots and one that pads CUDA graphs."""
        self.size, self.update = size, BatchUpdate()
        self.aux_offset = size + 1  # slot `aux_offset + slot` runs that sequence's negative prompt, for guidance
        self.sequences: dict[int, Sequence] = {}  # by slot
        self.token_ids = np.zeros((2 * self.aux_offset, 1), np.int64)
        self.stop_token_ids = np.full((size, 1), -1)  # padded with -1
        self._columns = np.zeros((len(InputBatch.__annotations__), 2 * self.aux_offset), np.int64)
        vars(self).update(zip(InputBatch.__annotations__, self._columns, strict=True))
        self._free, self._in_use = list(range(size))[::-1], np.zeros(size, bool)
        self._slots: np.ndarray | None = None

    @property
    def slots(self) -> np.ndarray:
        """The slots in use, oldest sequence first."""
        if self._slots is None:
            slots = np.fromiter(self.sequences, np.int64, len(self.sequences))
            self._slots = slots[self.priority[slots].argsort(kind="stable")]
        return self._slots

    def num_output_tokens(self, slots: np.ndarray | int) -> np.ndarray:
        return self.num_tokens[slots] - self.num_prompt_tokens[slots]

    def output_ids(self, slot: int) -> list[int]:
        """The slot's generated tokens, without those that it has yet to generate again after a preemption."""
        return self.token_ids[slot, self.num_prompt_tokens[slot] : self.num_tokens[slot]].tolist()

    def phase_ids(self, slot: int) -> list[int]:
        """Those of `output_ids` that its present controls chose."""
        return self.token_ids[slot, self.phase_start[slot] : self.num_tokens[slot]].tolist()

    def add(self, sequence: Sequence, redo_output: bool) -> int:
        """Puts a sequence in a free slot, and returns that. With `redo_output`, it decodes a preempted output anew."""
        request, params, phase, plan = sequence.request, sequence.request.params, sequence.phase, sequence.phase.plan
        slot, prompt_len, forced_eos = self._take_slot(sequence), len(request.prompt_ids), request.forced_eos
        group = plan.executor.sampling_group if plan else BEAMS if params.num_beams > 1 else PLAIN  # how it is sampled
        self._start(slot, group, request.prompt_ids, sequence.output_ids, params.max_tokens)
        if phase.aux_prompt_ids:  # guidance's negative prompt, which runs in a slot of its own with the same output
            self.has_aux[slot], aux_slot, aux_group = True, self.aux_offset + slot, AUX_GROUP_OFFSET + group
            output_ids = sequence.output_ids[: phase.start if redo_output else None]
            self._start(aux_slot, aux_group, phase.aux_prompt_ids, output_ids, params.max_tokens)
        self.phase_start[slot] = prompt_len + phase.start
        if redo_output:
            self.num_tokens[slot] = self.phase_start[slot]
        if (spare := self.stop_token_ids.shape[1] - len(request.stop_token_ids)) < 0:
            self.stop_token_ids = np.pad(self.stop_token_ids, ((0, 0), (0, -spare)), constant_values=-1)
        self.stop_token_ids[slot] = [*request.stop_token_ids] + [-1] * spare
        self.priority[slot] = sequence.priority
        self.is_throttled[slot] = bool(plan and plan.throttle_weight)  # it is slow, so it gets only a share of the time
        self.min_len[slot], self.pooling_start[slot] = prompt_len + params.min_tokens, phase.pooling_start
        # The position at which each of the request's `n` outputs must take a different token.
        self.unique_token_at[slot] = prompt_len + request.generation.num_forced_bos if params.unique_first_token else -1
        self.forced_eos[slot] = -1 if forced_eos is None else forced_eos
        self.needs_text[slot] = request.streams or request.has_phases or bool(params.stop or params.tools)
        # A request's `lift` (logprob gained by steering) and PPLM's trace are reported along with the logprobs.
        self.needs_logprobs[slot] = (
            params.logprobs is not None or params.lift or bool(request.plan and request.plan.traces)
        )
        self.has_masks[slot], self.has_step_controls[slot] = bool(phase.matchers), bool(phase.step_controls)
        self.is_probed[slot], self.has_probes[slot] = phase.first_read < np.inf, bool(request.probes)
        self.has_head_probes[slot] = any(term.probe and term.probe.head_target for term in phase.vectors)
        self.can_speculate[slot] = phase.can_speculate
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty, params.dry_multiplier
        self.has_penalties[slot] = penalties != (1, 0, 0, 0)
        for i, term in enumerate(phase.bias.terms):
            self.num_bias_terms[slot] += 1
            self.first_token_skips[slot] |= term.skips_first_token << i
        self.update.added.append(slot)
        return slot

    def fork(self, parent: int) -> int:
        child, length = self._take_slot(self.sequences[parent]), self.num_tokens[parent]
        self._columns[:, child], self.stop_token_ids[child] = self._columns[:, parent], self.stop_token_ids[parent]
        self.parent[child], self.token_ids[child, :length] = parent, self.token_ids[parent, :length]
        self.update.parents.append(parent)
        self.update.children.append(child)
        return child

    def remove(self, slot: int) -> None:
        del self.sequences[slot]
        self._free.append(slot)
        self.update.removed.append(slot)
        self._in_use[slot], self._slots = False, None

    def append_pending(self, slots: np.ndarray) -> None:
        """Counts a sampled token that is still on the device, for each live slot. `set_pending` writes it later."""
        slots = slots[self._in_use[slots]]
        self.num_tokens[slots] += 1
        self.is_pending[slots] = True

    def set_pending(self, slots: np.ndarray, token_ids: np.ndarray) -> None:
        """Writes each slot's last token, which was counted when it was sampled and has only now reached the host."""
        self.token_ids[slots, self.num_tokens[slots] - 1], self.is_pending[slots] = token_ids, False

    def _start(self, slot: int, group: int, prompt_ids: list[int], output_ids: list[int], max_tokens: int) -> None:
        """Resets a slot's columns, and writes its tokens. Slots of one `group` are sampled in the same way."""
        token_ids, max_len = prompt_ids + output_ids, len(prompt_ids) + max_tokens
        if max_len > self.token_ids.shape[1]:  # doubling is cheap, as unwritten pages cost no RAM
            used = max(self.num_tokens.max(), self.len_at_admission.max())  # the latter is larger while one is redone
            narrow, self.token_ids = self.token_ids, np.zeros((len(self.token_ids), 2 * max_len), np.int64)
            self.token_ids[:, :used] = narrow[:, :used]
        self._columns[:, slot], self.num_tokens[slot] = 0, len(token_ids)
        self.sampling_group[slot], self.parent[slot], self.is_prefilling[slot] = group, -1, True
        self.len_at_admission[slot], self.num_prompt_tokens[slot] = self.num_tokens[slot], max_len - max_tokens
        self.max_len[slot], self.token_ids[slot, : self.num_tokens[slot]] = max_len, token_ids

    def _take_slot(self, sequence: Sequence) -> int:
        slot = self._free.pop()
        self.sequences[slot], self._in_use[slot], self._slots = sequence, True, None
        return slot
