"""Token bitmasks from each sequence's mask controls. A worker thread computes them while the model runs."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Matcher, TokenMask
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.step_outputs import Failures
from tiltlm_kernels.sampling.bias import num_mask_words
from tiltlm_kernels.transfer import upload


@dataclass
class _MaskState:
    request: PreparedRequest
    matchers: list[Matcher]
    num_consumed: int  # output tokens that the matchers have seen
    masks: list[TokenMask] = field(default_factory=list)
    failure: RequestError | None = None

    def update(self, output_ids: list[int]) -> None:
        """Feeds the new tokens to the matchers, and takes their next masks. A forced BOS or EOS is exempt."""
        request = self.request
        remaining = request.params.max_tokens - len(output_ids) - (request.forced_eos is not None)
        try:
            for matcher in self.matchers:
                for token_id in output_ids[self.num_consumed :]:
                    matcher.advance(token_id)
            self.num_consumed = max(self.num_consumed, len(output_ids))
            is_forced = not remaining or len(output_ids) < request.generation.num_forced_bos
            self.masks = [matcher.next_mask(is_last=remaining == 1) for matcher in self.matchers if not is_forced]
        except RequestError as error:
            self.failure = error


class Masks:
    def __init__(self, batch: InputBatch, width: int, device: torch.device) -> None:
        self._batch, self._num_words, self._device = batch, num_mask_words(width), device
        self.states: dict[int, _MaskState] = {}  # by slot
        self._worker, self._computing = ThreadPoolExecutor(1, "tiltlm-masks"), Future[list[None]]()

    def add(self, slots: np.ndarray) -> None:
        for slot in slots[self._batch.has_masks[slots] > 0].tolist():
            request, phase = self._batch.sequences[slot].request, self._batch.sequences[slot].phase
            matchers = [matcher.copy() for matcher in phase.matchers]
            self.states[slot] = _MaskState(request, matchers, request.generation.num_forced_bos + phase.start)

    def fork(self, parents: list[int], children: list[int]) -> None:
        for parent, child in zip(parents, children, strict=True):
            if state := self.states.get(parent):
                self.states[child] = replace(state, matchers=[matcher.copy() for matcher in state.matchers])

    def remove(self, slots: list[int]) -> None:
        for slot in self.states.keys() & slots:
            del self.states[slot]

    def start(self, slots: np.ndarray) -> None:
        """Starts computing these slots' next masks on the worker thread."""
        work = [(state, self._batch.output_ids(slots[row])) for row, state in self._masked(slots)]
        self._computing = self._worker.submit(list, itertools.starmap(_MaskState.update, work))

    def apply_soft_penalties_(self, logits: Tensor, slots: np.ndarray, failures: Failures) -> None:
        """Waits for the masks, and lowers the logits of the tokens that they allow only at a cost."""
        self._computing.result()
        costs = []
        for row, state in self._masked(slots):
            if state.failure:
                failures.setdefault(state.request, state.failure)
            for mask in state.masks:
                if mask.penalised_ids is not None and len(mask.penalised_ids):
                    costs.append(np.array(np.broadcast_arrays(row, mask.penalised_ids, -mask.penalty), np.float32))
        if costs:
            rows, token_ids, changes = upload(np.concatenate(costs, 1), self._device)
            logits.index_put_((rows.long(), token_ids.long()), changes.to(logits.dtype), accumulate=True)

    def bitmask(self, slots: np.ndarray) -> Tensor:
        """[len(slots), words] int32: the tokens that all masks of each slot allow."""
        bitmask = np.full((len(slots), self._num_words), -1, np.int32)
        for row, state in self._masked(slots):
            for mask in state.masks:
                bitmask[row] &= mask.bitmask
            if deferred := state.request.deferred_stop_token_ids:  # `ignore_eos` holds EOS back while it can
                _ban_if_others_are_allowed_(bitmask[row], deferred)
        return upload(bitmask, self._device)

    def must_stop(self, slots: np.ndarray) -> np.ndarray:
        """For each slot, whether a mask allows only stop tokens."""
        stops = np.zeros(len(slots), bool)
        for row, state in self._masked(slots):
            stops[row] = any(mask.must_stop for mask in state.masks)
        return stops

    def _masked(self, slots: np.ndarray) -> list[tuple[int, _MaskState]]:
        """The index and the state of each of these slots that has a mask control."""
        return [(row, self.states[slots[row]]) for row in np.flatnonzero(self._batch.has_masks[slots]).tolist()]


def _ban_if_others_are_allowed_(bitmask: np.ndarray, token_ids: frozenset[int]) -> None:
    others = bitmask.view(np.uint32).copy()
    for token_id in token_ids:
        others[token_id // 32] &= ~np.uint32(1 << token_id % 32)
    if others.any():
        bitmask[:] = others.view(np.int32)
