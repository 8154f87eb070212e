"""A vLLM logits processor for the bias controls: `--logits-processors tiltlm.vllm:SteeringLogitsProcessor`."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tiltlm.adapters.servers import TrackedSequence, create_server_biaser, validate_arguments
from tiltlm_kernels.transfer import download

__all__ = ["SteeringLogitsProcessor"]
INTERFACES = ("vllm.v1.worker.gpu.sample.logits_processor", "vllm.v1.sample.logits_processor")


def _processor_base_classes() -> list[type]:
    """Returns vLLM's `LogitsProcessor` classes. Each model runner has its own, and a release may lack either."""
    bases = []
    for name in INTERFACES:
        with contextlib.suppress(ModuleNotFoundError):
            bases.append(importlib.import_module(name).LogitsProcessor)
    if not bases:
        raise ImportError(f"tiltlm.vllm needs a vLLM that has {' or '.join(INTERFACES)}")
    return list(dict.fromkeys(bases))


@dataclass
class _Slot:
    arguments: Mapping[str, Any]
    prompt: Sequence[int] = ()  # this and `output` come with a BatchUpdate
    output: Sequence[int] = ()  # a live reference to the list that vLLM appends to
    sequence: TrackedSequence | None = None


_RowUpdate = tuple[int, TrackedSequence, Sequence[int], Sequence[int]]  # logits row, sequence, new ids, draft ids


class SteeringLogitsProcessor(*_processor_base_classes()):  # type: ignore[misc]
    """Serves both of vLLM's model runners. Each request's `controls` are JSON text in `extra_args` or `vllm_xargs`."""

    def __init__(self, vllm_config: Any, req_states: Any, is_pin_memory: bool = False) -> None:
        """vLLM's V2 model runner passes its per-request buffers as `req_states`. The V1 runner passes its device."""
        from vllm.tokenizers import cached_tokenizer_from_config

        tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        self._biaser = create_server_biaser(tokenizer)
        self._eos_token_id, self._req_states = tokenizer.eos_token_id, req_states
        self._slots: dict[int, _Slot | None] = {}  # by vLLM's request index; None for a request with no controls

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        validate_arguments(sampling_params.extra_args or {})

    def is_argmax_invariant(self) -> bool:
        return False

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Records the controls of the request that vLLM has put at `req_idx`, and returns whether it has any."""
        self._slots[req_idx] = _make_slot(sampling_params)  # overwrites, since vLLM reuses an index without notice
        return self._slots[req_idx] is not None

    def update_state(self, batch_update: Any) -> None:
        """Mirrors vLLM's `BatchUpdate` of removed, added and moved requests, so that `_slots` follows its rows."""
        if batch_update is None:
            return
        slots = self._slots
        slots.update(dict.fromkeys(batch_update.removed))
        for index, params, prompt, output in batch_update.added:
            slots[index] = _make_slot(params, prompt or (), output)
        for source, target, direction in batch_update.moved:
            slots[source], slots[target] = slots.get(target) if direction.name == "SWAP" else None, slots.get(source)

    def apply(self, logits: Tensor, ctx: Any = None) -> Tensor:
        """Biases `logits` in place. A sequence whose controls are invalid is forced to EOS."""
        states = {}
        updates = self._updates_by_row(len(logits)) if ctx is None else self._updates_by_slot(ctx)
        for row, sequence, new_ids, draft_ids in updates:
            if sequence.error is None:
                states[row] = sequence.advance(new_ids, draft_ids)
            elif self._eos_token_id is not None:  # raising would stop the engine, and going on would hide the error
                logits[row], logits[row, self._eos_token_id] = -math.inf, 0
        return self._biaser.add_(logits, states)

    def _updates_by_row(self, num_rows: int) -> Iterator[_RowUpdate]:
        """Yields (logits row, sequence, its new tokens, no drafts) for each steered row, under vLLM's V1 runner."""
        for row in range(num_rows):
            if slot := self._slots.get(row):
                slot.sequence = slot.sequence or TrackedSequence(self._biaser, slot.arguments, slot.prompt)
                new_ids = slot.output[slot.sequence.num_output_tokens :]
                end = new_ids.index(-1) if -1 in new_ids else None  # -1 is a placeholder for a token not yet sampled
                yield row, slot.sequence, new_ids[:end], ()

    def _updates_by_slot(self, ctx: Any) -> Iterator[_RowUpdate]:
        """Yields (logits row, sequence, new tokens, speculative drafts) for each steered row, under the V2 runner."""
        if not any(map(self._slots.get, ctx.idx_mapping_np.tolist())):
            return
        arrays = download([ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids, ctx.pos])
        slot_indices, offsets, input_ids, positions = (array.tolist() for array in arrays)
        token_ids = self._req_states.all_token_ids.gpu
        for row, (index, num_drafts, position) in enumerate(zip(slot_indices, offsets, positions, strict=True)):
            slot, end = self._slots.get(index), position + 1 - num_drafts  # `end` counts committed tokens
            if not slot or end < (prompt_len := int(self._req_states.prompt_len.np[index])):
                continue  # unsteered, or still in its prefill
            if not slot.sequence:
                slot.sequence = TrackedSequence(self._biaser, slot.arguments, token_ids[index, :prompt_len].tolist())
            start = prompt_len + slot.sequence.num_output_tokens
            if start >= end - 1:  # at most one token is new, and it is among this step's inputs
                new_ids = [input_ids[row - num_drafts]] if start < end else []
            else:  # after accepted drafts, or a preemption
                new_ids = token_ids[index, start:end].tolist()
            yield row, slot.sequence, new_ids, input_ids[row - num_drafts + 1 : row + 1]


def _make_slot(params: Any, prompt: Sequence[int] = (), output: Sequence[int] = ()) -> _Slot | None:
    """Returns what the processor tracks for a request with these `SamplingParams`, or None if it has no controls."""
    steered = params is not None and (params.extra_args or {}).get("controls") is not None
    return _Slot(params.extra_args, prompt, output) if steered else None
