"""The sampler. A sequence's settings are uploaded once, when it is added, and its state then stays on the device."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.controls.executor import ControlBatch, tempered_scores
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.outputs import TokenLogprobs
from tiltlm_engine.requests.generation_config import GenerationConfig
from tiltlm_engine.requests.input_batch import BEAMS, PLAIN, InputBatch
from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.request import MAX_CONTROLS
from tiltlm_engine.requests.step_outputs import (
    AsyncOutput,
    Failures,
    GraphSampler,
    GroupLogits,
    ModelOutput,
    SamplerOutput,
    group_slices,
)
from tiltlm_engine.sampler.bias import Biases
from tiltlm_engine.sampler.logits_processors import CheckpointProcessors, Penalties
from tiltlm_engine.sampler.logprobs import beam_candidates, gather_logprobs, to_token_logprobs, unique_first_token
from tiltlm_engine.sampler.masks import Masks
from tiltlm_engine.sampler.step_controls import StepControls
from tiltlm_engine.scheduler.scheduler import Schedule
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.bias_state import store_tokens_
from tiltlm_kernels.sampling.settings import SamplingTensors
from tiltlm_kernels.transfer import start_download, upload

UNIFORMS_AT_ONCE = 64  # tokens whose random numbers are generated in one call


class SamplingFeatures:
    def __init__(self, slots: np.ndarray, batch: InputBatch) -> None:
        """Notes which optional sampling features any of these slots uses, so that a step can skip the others."""
        lengths, any_of = batch.num_tokens[slots], np.logical_or.reduce
        self.num_bias_terms = int(batch.num_bias_terms[slots].max())
        self.penalties = bool(any_of(batch.has_penalties[slots]))
        self.step_controls, self.masks = any_of(batch.has_step_controls[slots]), any_of(batch.has_masks[slots])
        self.logprobs = any_of(batch.needs_logprobs[slots])
        self.length_limits = any_of((lengths < batch.min_len[slots]) | (batch.forced_eos[slots] >= 0))
        self.redoes_output = any_of(lengths < batch.len_at_admission[slots])  # it decodes a preempted output anew
        # A request whose `n` outputs must each begin with a different token has yet to choose those.
        self.unique_first_token = any_of(lengths <= batch.unique_token_at[slots])


class SamplingGroup(SamplingFeatures):
    def __init__(self, kind: int, rows: slice, output: ModelOutput, batch: InputBatch, params: SamplingTensors) -> None:
        """Gathers the settings of `rows`, which are sampled alike: `kind` is beams, plain, or one control's id."""
        self.kind, self.rows = kind, rows
        self.slots, self.slot_indices = output.slots[rows], output.slot_indices[rows]  # on the host, and on the device
        super().__init__(slots := self.slots, batch)
        self.params = SamplingTensors(*(param.index_select(0, self.slot_indices) for param in params))
        # Some row is at its first output token, and has a logit bias that does not apply there.
        self.skips_first_bias = batch.first_token_skips[slots][
            batch.num_tokens[slots] == batch.phase_start[slots]
        ].any()
        self.logprobs_slots: list[int] = slots[logprobs_rows := np.flatnonzero(batch.needs_logprobs[slots])].tolist()
        self.logprobs_rows = upload(logprobs_rows, self.slot_indices.device) if self.logprobs else None
        self.logprobs_requests = [batch.sequences[slot].request.params for slot in self.logprobs_slots]
        self.lift = any(request.lift for request in self.logprobs_requests)  # lift: logprob gained by steering
        # The next step waits for these tokens if the host needs them, or must time this step for the fair-share quota.
        on_host = kind == BEAMS or self.step_controls or self.masks or self.unique_first_token
        self.blocks_next_step = bool(on_host or batch.is_throttled[slots].any())


class Sampler:
    def __init__(
        self,
        batch: InputBatch,
        vocabulary: Vocabulary,
        generation: GenerationConfig,
        config: EngineConfig,
        writes: StagedWrites,
    ) -> None:
        device, self._writes = config.device, writes
        width = logit_width(vocabulary.size)
        dtypes = (torch.float32, torch.int32, torch.float32, torch.float32)
        self._batch, self._device, self._eos = batch, device, np.array(sorted(generation.eos), np.int64)
        self._ops = load_backend(config.backend, device)
        self.last_token_ids = torch.zeros(2 * batch.aux_offset, dtype=torch.int64, device=device)  # by slot
        self._params = SamplingTensors(*(torch.zeros(batch.size + 1, dtype=dtype, device=device) for dtype in dtypes))
        processors = CheckpointProcessors(generation, vocabulary.size, device) if generation.processors else None
        self._checkpoint_processors, self._reads_token_ids = processors, bool(processors and processors.reads_token_ids)
        self._is_triton = config.backend == "triton"
        self.biases = Biases(batch, vocabulary, config, writes)
        self._penalties = Penalties(batch, width, config, writes)
        self.step_controls, self.masks = StepControls(batch), Masks(batch, width, device)
        self._stateful = self.biases, self._penalties, self.step_controls, self.masks
        self._rngs = Uniforms(batch)
        self._groups, self._cached_groups_key = list[SamplingGroup](), b""
        self._graph_samplers: dict[bytes, tuple[Hashable, Callable[..., Tensor]] | None] = {}  # by the step's slots
        self._failures: Failures = {}  # of the current step

    def add(self, slots: list[int]) -> None:
        """Uploads the sampling parameters and the state of the sequences that have taken these slots."""
        self._forget_groups()
        batch, added = self._batch, np.array(slots)
        pairs = [(batch.sequences[slot].request.params, batch.sequences[slot].phase.top_k) for slot in slots]
        params = np.array([(x.temperature, top_k, x.top_p, x.min_p) for x, top_k in pairs])
        for tensor, values in zip(self._params, params.T, strict=True):
            self._writes.write_rows(tensor, added, values)
        self._writes.write_rows(self.last_token_ids, added, batch.token_ids[added, batch.num_tokens[added] - 1])
        for part in (*self._stateful, self._rngs):
            part.add(added)

    def fork(self, parents: list[int], children: list[int]) -> None:
        """Copies each parent's state. A beam is ranked and not sampled, so it needs no random numbers."""
        for part in self._stateful:
            part.fork(parents, children)

    def remove(self, slots: list[int]) -> None:
        self._forget_groups()
        for part in self._stateful:
            part.remove(slots)

    def start_masks(self, slots: np.ndarray) -> None:
        """Starts computing the constrained sequences' token masks, which overlaps with the forward pass."""
        if self.masks.states:
            self.masks.start(slots)

    def process_logits(self, output: ModelOutput) -> list[GroupLogits]:
        """Applies the logits processors, and gathers each group's bias. A feature that nobody uses costs nothing."""
        if (key := output.slots.tobytes()) != self._cached_groups_key:  # the groups are rebuilt only if the rows change
            slices, self._cached_groups_key = group_slices(self._batch.sampling_group[output.slots]).items(), key
            self._groups = [SamplingGroup(kind, rows, output, self._batch, self._params) for kind, rows in slices]
        groups, slots, parts, extra_rows, self._failures = self._groups, output.slots, [output.logits], {}, {}
        for kind, control in output.controls.items():
            if control.extra_logits:  # a second set, such as PPLM's steered logits, processed as further rows
                extra_rows[kind] = slice(len(slots), len(slots) + len(control.slots))
                slots = np.concatenate([slots, control.slots])
                parts.append(control.extra_logits)
        features = [(x.lift, x.penalties, x.step_controls, x.masks, x.length_limits) for x in groups]
        lift, penalties, step_controls, masks, length_limits = map(any, zip(*features, strict=True))
        raw = output.logits.values.clone() if lift else output.logits.values  # lift: report the gain over raw logits
        needs_true_logits = penalties or step_controls or self._checkpoint_processors  # `values` has a shift per row
        tensors = [x.unshifted() if needs_true_logits else x.values for x in parts]
        logits = torch.cat(tensors) if extra_rows else tensors[0]
        if self._checkpoint_processors:  # those of the model's generation config
            self._checkpoint_processors.apply_(logits, slots, self._batch)
        if penalties:
            self._penalties.apply_(logits, slots)
        if step_controls:
            self.step_controls.apply_(logits, slots, self._failures)
        if masks:  # a token mask may lower some tokens' logits, besides banning others
            self.masks.apply_soft_penalties_(logits, slots, self._failures)
        if length_limits:
            self._apply_length_limits_(logits, slots)

        processed = []
        for group in groups:
            bias = self.biases.gather(group.slot_indices, group.num_bias_terms)
            if group.skips_first_bias:  # some biases do not apply to a chat reply's first token
                skipped = self.biases.skipped_terms(group.slots, group.num_bias_terms)
                bias = _without_terms(bias, upload(skipped, self._device)) if skipped.any() else bias
            bias = replace(bias, allowed=self.masks.bitmask(group.slots)) if group.masks else bias
            extra = logits[extra_rows[group.kind]] if group.kind in extra_rows else None
            group_control = output.controls.get(group.kind)
            unsteered = group_control.unsteered_logits if group_control else None
            group_raw = raw[group.rows] if unsteered is None else unsteered
            processed.append(GroupLogits(group_control, group_raw, logits[group.rows], extra, bias))
        return processed

    def sample(self, processed: list[GroupLogits]) -> AsyncOutput:
        """Launches each group's sampling, and one download of all results. Beams get ranked candidates instead."""
        failures, candidates, first_tokens, sampled = self._failures, {}, dict[int, TokenLogprobs](), []
        for group, logits in zip(self._groups, processed, strict=True):
            chosen = self._unique_first_tokens(group, logits) if group.unique_first_token else {}
            if group.kind == BEAMS:
                ranked = beam_candidates([self._batch.sequences[slot].request for slot in group.slots.tolist()], logits)
                candidates = dict(zip(group.slots.tolist(), ranked, strict=True)) | {x: [y] for x, y in chosen.items()}
            else:
                first_tokens |= chosen
                sampled.append((group, logits.control, self._sample_group(group, logits, chosen)))
        slots = np.concatenate([self._eos[:0], *(group.slots for group, *_ in sampled)])
        download = start_download([tensor for *_, tensors in sampled for tensor in tensors])

        def wait() -> SamplerOutput:
            arrays, token_ids, logprobs = iter(download()), [slots[:0]], dict[int, TokenLogprobs]()
            for group, control, tensors in sampled:
                group_ids, *logprob_arrays = itertools.islice(arrays, len(tensors))
                token_ids.append(group_ids)
                logprobs |= self._read_logprobs(group, control, logprob_arrays) if logprob_arrays else {}
            live = self._batch.is_pending[slots] > 0
            live_ids = np.concatenate(token_ids)[live]
            if self.step_controls.states:
                self.step_controls.advance(slots[live], live_ids, failures)
            return SamplerOutput(slots[live], live_ids, logprobs | first_tokens, candidates, failures)

        blocks = any(group.blocks_next_step for group in self._groups)
        return AsyncOutput(slots, wait, self._reads_token_ids or blocks)

    def graph_sampler(self, schedule: Schedule) -> GraphSampler | None:
        """Sampling for a CUDA graph, or None unless the step samples, and with no more than biases and penalties."""
        slots, batch, has_prefill = schedule.slots, self._batch, schedule.num_decodes < len(schedule.slots)
        if has_prefill:
            if not self._are_plain(slots) or (
                self._checkpoint_processors and self._checkpoint_processors.biases_first_token
            ):
                return None
            slots = slots[schedule.starts + schedule.query_lens >= batch.num_tokens[slots]]
        if (slots_key := slots.tobytes()) not in self._graph_samplers:  # most steps have the slots of the one before
            features = SamplingFeatures(slots, batch) if len(slots) and self._are_plain(slots) else None
            if not features or features.step_controls or features.masks or features.logprobs:
                self._graph_samplers[slots_key] = None
            # For a while, these fix some tokens: by length, to redo a preempted output, or so that outputs differ.
            elif not (features.length_limits or features.redoes_output or features.unique_first_token):
                self._graph_samplers[slots_key] = self._graph_function(features)
        if not (found := self._graph_samplers.get(slots_key)):
            return None
        (key, sample), inputs = found, [self._rngs.next(slots)[:, 0]]
        if has_prefill and key != "plain":
            inputs.append(self.biases.skipped_terms(slots, MAX_CONTROLS))
        return GraphSampler(key, slots, inputs, sample)

    def _are_plain(self, slots: np.ndarray) -> bool:
        batch = self._batch
        has_others = np.count_nonzero(batch.sampling_group[slots] != PLAIN) or np.count_nonzero(
            batch.has_head_probes[slots]
        )
        return not (has_others or self._reads_token_ids)

    def _graph_function(self, features: SamplingFeatures) -> tuple[Hashable, Callable[..., Tensor]]:
        """Returns the `key` and `sample` of a `GraphSampler`. With Triton, few keys serve every batch."""
        penalties, num_terms = features.penalties, features.num_bias_terms
        if self._is_triton and (num_terms or penalties):
            num_terms = MAX_CONTROLS

        def sample(logits: Logits, indices: Tensor, uniforms: Tensor, skipped: Tensor | None = None) -> Tensor:
            # `logits.values` is shifted by a constant in each row, which is harmless only to a softmax.
            values = logits.unshifted() if penalties or self._checkpoint_processors else logits.values
            if self._checkpoint_processors:
                values += self._checkpoint_processors.bias  # the generation config's bans and biases of single tokens
            if penalties:
                self._penalties.apply_to_all_(values, indices)
            params = SamplingTensors(*(param.index_select(0, indices) for param in self._params))
            bias = self.biases.gather(indices, num_terms)
            bias = bias if skipped is None else _without_terms(bias, skipped)
            token_ids = self._ops.sample(values, uniforms, bias, params)
            self._advance(indices, store_tokens_(self.last_token_ids, indices, token_ids), num_terms, penalties)
            return token_ids

        kind = "penalised" if penalties else "biased" if num_terms else "plain"
        kind = "DRY" if penalties and self._penalties.dry else kind
        return (kind, num_terms, *self.biases.graph_key) if num_terms else kind, sample

    def download(self, slots: np.ndarray, token_ids: Tensor) -> AsyncOutput:
        """Starts the download of the tokens that a `GraphSampler` drew."""
        download = start_download([token_ids])

        def wait() -> SamplerOutput:
            live = self._batch.is_pending[slots] > 0
            return SamplerOutput(slots[live], download()[0][live], {}, {}, {})

        return AsyncOutput(slots, wait, blocks_next_step=False)

    def force_tokens(self, slots: np.ndarray, token_ids: np.ndarray, failures: Failures) -> None:
        """Advances these slots' state by tokens that were chosen outside the sampler."""
        self._forget_groups()
        features = SamplingFeatures(slots, self._batch)
        slot_indices, on_device = upload(np.stack([slots, token_ids]), self._device)
        self.last_token_ids.index_copy_(0, slot_indices, on_device)
        self._advance(slot_indices, on_device, features.num_bias_terms, features.penalties)
        self.step_controls.advance(slots, token_ids, failures)

    def _forget_groups(self) -> None:
        """The batch has changed, so the next step regroups its rows."""
        self._cached_groups_key, self._graph_samplers = b"", {}

    def _apply_length_limits_(self, logits: Tensor, slots: np.ndarray) -> None:
        """Bans stop tokens before `min_tokens`, and forces a checkpoint's `forced_eos_token_id` at `max_tokens`."""
        batch, lengths = self._batch, self._batch.num_tokens[slots]
        early = np.flatnonzero((lengths < batch.min_len[slots]) & ~self.masks.must_stop(slots))
        banned = np.concatenate([np.tile(self._eos, (len(early), 1)), batch.stop_token_ids[slots[early]]], 1)
        rows, token_ids = upload(np.stack([early[(banned >= 0).nonzero()[0]], banned[banned >= 0]]), self._device)
        logits[rows, token_ids] = logits.new_full((), -math.inf)
        for row in np.flatnonzero((batch.forced_eos[slots] >= 0) & (lengths == batch.max_len[slots] - 1)).tolist():
            logits[row].fill_(-math.inf)[batch.forced_eos[slots[row]]].fill_(0)

    def _unique_first_tokens(self, group: SamplingGroup, logits: GroupLogits) -> dict[int, TokenLogprobs]:
        """By slot, the first token of each sequence that must begin differently from its request's other outputs."""
        batch, chosen = self._batch, {}
        for row in np.flatnonzero(batch.num_tokens[group.slots] == batch.unique_token_at[group.slots]).tolist():
            sequence = batch.sequences[slot := int(group.slots[row])]
            try:
                chosen[slot] = unique_first_token(sequence, logits, slice(row, row + 1))
            except RequestError as error:
                self._failures.setdefault(sequence.request, error)
        return chosen

    def _sample_group(
        self, group: SamplingGroup, inputs: GroupLogits, first_tokens: dict[int, TokenLogprobs]
    ) -> list[Tensor]:
        """Samples a group's rows. Returns the token ids, then any logprobs, then any tokens its control chose among."""
        control, logits, bias, params = inputs.control, inputs.logits, inputs.bias, group.params
        uniforms = upload(self._rngs.next(group.slots), self._device)
        extra = inputs.extra_logits  # a control that samples for itself, as PPLM does, may have a second set of logits
        custom = control.executor.sample(control, logits, extra, bias, uniforms, params) if control else None
        token_ids = custom.token_ids if custom else self._ops.sample(logits, uniforms[:, 0].contiguous(), bias, params)
        if first_tokens or group.redoes_output:  # tokens fixed by slot in advance, or known from before a preemption
            self._override_tokens_(token_ids, group.slots, first_tokens)
        valid_ids, tensors = token_ids.clamp(min=0), [token_ids]
        if (rows := group.logprobs_rows) is not None:
            temperature = params.temperature[rows]
            scores = custom.scores(rows) if custom else tempered_scores(logits[rows], bias.select(rows), temperature)
            logprobs, raw = scores.log_softmax(1), inputs.raw_logits[rows]
            tensors += gather_logprobs(group.logprobs_requests, valid_ids[rows, None], logprobs, raw, temperature)
            tensors += [custom.candidate_ids[rows]] if custom else []
        if control:
            control.executor.commit(control, valid_ids)
        self.last_token_ids.index_copy_(0, group.slot_indices, valid_ids)
        self._advance(group.slot_indices, valid_ids, group.num_bias_terms, group.penalties)
        return tensors

    def _override_tokens_(self, token_ids: Tensor, slots: np.ndarray, first_tokens: dict[int, TokenLogprobs]) -> None:
        """Replaces sampled tokens with fixed ones: those redone after a preemption, and pre-chosen first tokens."""
        batch, lengths = self._batch, self._batch.num_tokens[slots]
        chosen = [first_tokens[slot].token_id if slot in first_tokens else -1 for slot in slots.tolist()]
        forced = np.where(lengths < batch.len_at_admission[slots], batch.token_ids[slots, lengths], chosen)
        token_ids[upload(np.flatnonzero(forced >= 0), self._device)] = upload(forced[forced >= 0], self._device)

    def _read_logprobs(
        self, group: SamplingGroup, control: ControlBatch | None, arrays: list[np.ndarray]
    ) -> dict[int, TokenLogprobs]:
        """Builds each slot's logprobs from the five arrays of `gather_logprobs`. A sixth has PPLM's candidates."""
        by_row = to_token_logprobs(group.logprobs_requests, arrays[:5])
        logprobs = {slot: token for slot, [token] in zip(group.logprobs_slots, by_row, strict=True)}
        for slot, candidate_ids in zip(group.logprobs_slots, arrays[5].tolist(), strict=True) if arrays[5:] else ():
            if control and self._batch.is_pending[slot]:  # it still awaits this token, so it has not been removed
                logprobs[slot] = control.executor.amend_logprobs(slot, logprobs[slot], candidate_ids)
        return logprobs

    def _advance(self, slot_indices: Tensor, token_ids: Tensor, num_bias_terms: int, penalties: bool) -> None:
        """Updates each slot's biases and penalties with its new token."""
        if num_bias_terms:
            self.biases.advance(slot_indices, token_ids, num_bias_terms)
        if penalties:
            self._penalties.advance(slot_indices, token_ids)


def _without_terms(bias: BiasRows, skipped: Tensor) -> BiasRows:
    return replace(bias, scale=bias.scale.masked_fill(skipped, 0))


class Uniforms:
    """A sequence's k-th token takes the k-th number of its own generator, in any batch and after any preemption."""

    def __init__(self, batch: InputBatch) -> None:
        self._batch, self._buffers = batch, np.zeros((batch.size, 2, UNIFORMS_AT_ONCE), np.float32)  # drawn ahead
        self._buffered_until = np.zeros(batch.size, np.int64)  # by slot, in output tokens
        self._generators: dict[int, list[np.random.Generator]] = {}  # by slot: the seeded streams of sampling uniforms

    def add(self, slots: np.ndarray) -> None:
        """Seeds each slot's generators, and skips the numbers that a resumed sequence has used."""
        self._buffered_until[slots] = self._batch.num_output_tokens(slots) // UNIFORMS_AT_ONCE * UNIFORMS_AT_ONCE
        for slot, skipped in zip(slots.tolist(), self._buffered_until[slots].tolist(), strict=True):
            index, request = self._batch.sequences[slot].index, self._batch.sequences[slot].request
            if request.uses_beams or not request.params.temperature:
                self._buffered_until[slot] = NEVER
                continue
            phase = self._batch.sequences[slot].phase
            key = (index, 1, 1) if phase.needs_new_uniforms else (index,)
            keys = [key, (*key, 0)][: phase.plan.num_uniforms if phase.plan else 1]
            seeds = [np.random.SeedSequence(request.seed % 2**64, spawn_key=key) for key in keys]
            self._generators[slot] = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
            for generator in self._generators[slot] if skipped else ():
                generator.random(skipped, np.float32)

    def next(self, slots: np.ndarray) -> np.ndarray:
        """[len(slots), 2]: the random numbers for each slot's next token. The second is for controls that need two."""
        generated = self._batch.num_output_tokens(slots)
        for slot in slots[generated >= self._buffered_until[slots]].tolist():
            self._buffered_until[slot] += UNIFORMS_AT_ONCE
            for stream, generator in enumerate(self._generators[slot]):
                generator.random(dtype=np.float32, out=self._buffers[slot, stream])
        return self._buffers[slots, :, generated % UNIFORMS_AT_ONCE]
