"""The bias controls inside vLLM: `--logits-processors tiltlm.vllm:SteeringLogitsProcessor`."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tiltlm.hosts.remote import Followed, check_arguments, operators_bias
from tiltlm_kernels.transfer import download

__all__ = ["SteeringLogitsProcessor"]
INTERFACES = ("vllm.v1.worker.gpu.sample.logits_processor", "vllm.v1.sample.logits_processor")


def _bases() -> list[type]:
    """Each model runner accepts only subclasses of its own interface, and a release may lack either."""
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
    prompt: Sequence[int] = ()  # these two come with a BatchUpdate
    output: Sequence[int] = ()  # vLLM's own list, which it appends to
    followed: Followed | None = None


_Due = tuple[int, Followed, Sequence[int], Sequence[int]]  # a row of logits, its sequence, new tokens and drafts


class SteeringLogitsProcessor(*_bases()):  # type: ignore[misc]
    """Serves both of vLLM's model runners. Each request's `controls` are JSON text in `extra_args` or `vllm_xargs`."""

    def __init__(self, vllm_config: Any, req_states: Any, is_pin_memory: bool = False) -> None:
        """The runner that sends `BatchUpdate`s passes its device as `req_states`."""
        from vllm.tokenizers import cached_tokenizer_from_config

        tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        self._bias, self._eos, self._requests = operators_bias(tokenizer), tokenizer.eos_token_id, req_states
        self._slots: dict[int, _Slot | None] = {}

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        check_arguments(sampling_params.extra_args or {})

    def is_argmax_invariant(self) -> bool:
        return False

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._slots[req_idx] = _slot(sampling_params)  # a slot is recycled without notice
        return self._slots[req_idx] is not None

    def update_state(self, batch_update: Any) -> None:
        if batch_update is None:
            return
        slots = self._slots
        slots.update(dict.fromkeys(batch_update.removed))
        for index, params, prompt, output in batch_update.added:
            slots[index] = _slot(params, prompt or (), output)
        for source, target, direction in batch_update.moved:
            slots[source], slots[target] = slots.get(target) if direction.name == "SWAP" else None, slots.get(source)

    def apply(self, logits: Tensor, ctx: Any = None) -> Tensor:
        states = {}
        for row, followed, new, drafts in self._by_place(len(logits)) if ctx is None else self._by_slot(ctx):
            if followed.error is None:
                states[row] = followed.after(new, drafts)
            elif self._eos is not None:  # raising would stop the whole engine, and going on would hide the fault
                logits[row], logits[row, self._eos] = -math.inf, 0
        return self._bias.add_(logits, states)

    def _by_place(self, rows: int) -> Iterator[_Due]:
        for row in range(rows):
            if slot := self._slots.get(row):
                slot.followed = slot.followed or Followed(self._bias, slot.arguments, slot.prompt)
                new = slot.output[slot.followed.seen :]
                yield row, slot.followed, new[: new.index(-1)] if -1 in new else new, ()  # -1 is not yet drawn

    def _by_slot(self, ctx: Any) -> Iterator[_Due]:
        if not any(map(self._slots.get, ctx.idx_mapping_np.tolist())):
            return
        read = download([ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids, ctx.pos])
        indexes, offsets, inputs, positions = (part.tolist() for part in read)
        history = self._requests.all_token_ids.gpu
        for row, (index, drafted, position) in enumerate(zip(indexes, offsets, positions, strict=True)):
            slot, end = self._slots.get(index), position + 1 - drafted  # of the tokens that are there for good
            if not slot or end < (first := int(self._requests.prompt_len.np[index])):
                continue  # unsteered, or part of the way through its prompt
            slot.followed = slot.followed or Followed(self._bias, slot.arguments, history[index, :first].tolist())
            start = first + slot.followed.seen
            if start >= end - 1:
                new = [inputs[row - drafted]] if start < end else []
            else:  # after accepted drafts, or a preemption
                new = history[index, start:end].tolist()
            yield row, slot.followed, new, inputs[row - drafted + 1 : row + 1]


def _slot(params: Any, prompt: Sequence[int] = (), output: Sequence[int] = ()) -> _Slot | None:
    steered = params is not None and (params.extra_args or {}).get("controls") is not None
    return _Slot(params.extra_args, prompt, output) if steered else None
