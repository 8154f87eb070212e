"""The tokens that each row's mask controls allow. A thread works them out while the model runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Allowed, Matcher
from tiltlm_engine.requests.batch import Failures
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.slots import Slots
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload


@dataclass
class _Row:
    prepared: PreparedRequest
    matchers: list[Matcher]
    read: int  # tokens of the output that they have taken
    found: list[Allowed] = field(default_factory=list)
    failure: RequestError | None = None

    def update(self, output: list[int]) -> None:
        """A token that the checkpoint forces, at either end, is not theirs to judge."""
        prepared = self.prepared
        left = prepared.request.max_tokens - len(output) - (prepared.forced_last is not None)
        try:
            for matcher in self.matchers:
                for token in output[self.read :]:
                    matcher.advance(token)
            self.read = max(self.read, len(output))
            is_free = left and len(output) >= prepared.checkpoint.forced_first
            self.found = [matcher.allowed(is_last=left == 1) for matcher in self.matchers if is_free]
        except RequestError as error:
            self.failure = error


class Masks:
    def __init__(self, slots: Slots, width: int, device: torch.device) -> None:
        self._slots, self._words, self._device = slots, mask_words(width), device
        self._rows: dict[int, _Row] = {}
        self._updating: Future[None] | None = None

    def join(self, joined: np.ndarray) -> None:
        for slot in joined[self._slots.masked[joined] > 0].tolist():
            prepared = self._slots.samples[slot].prepared
            self._rows[slot] = _Row(prepared, [x.copy() for x in prepared.matchers], prepared.checkpoint.forced_first)

    def release(self, slots: list[int]) -> None:
        for slot in slots if self._rows else ():
            self._rows.pop(slot, None)

    def fork(self, parent: int, child: int) -> None:
        if row := self._rows.get(parent):
            self._rows[child] = replace(row, matchers=[matcher.copy() for matcher in row.matchers])

    def start(self, rows: np.ndarray) -> None:
        if self._rows:
            due = [(self._rows[slot], self._slots.output(slot)) for slot in rows[self._slots.masked[rows] > 0].tolist()]
            self._updating = self._thread.submit(_update, due)

    def finish_(self, logits: Tensor, owners: np.ndarray, failures: Failures) -> None:
        """Wait for the masks, and lower the tokens that are allowed only at a cost. `owners` has each row's slot."""
        assert self._updating
        self._updating.result()
        costly = []
        for place, row in self._masked(owners):
            if row.failure:
                failures.setdefault(row.prepared, row.failure)
            for found in row.found:
                if found.costly is not None and len(found.costly):
                    costly.append(np.array(np.broadcast_arrays(place, found.costly, -found.cost), np.float32))
        if costly:
            places, tokens, changes = upload(np.concatenate(costly, 1), self._device)
            logits.index_put_((places.long(), tokens.long()), changes.to(logits.dtype), accumulate=True)

    def allowed(self, rows: np.ndarray) -> Tensor:
        words = np.full((len(rows), self._words), -1, np.int32)
        for place, row in self._masked(rows):
            for found in row.found:
                words[place] &= found.mask
            if deferred := row.prepared.deferred_ends:
                _ban_unless_alone(words[place], deferred)
        return upload(words, self._device)

    def must_end(self, rows: np.ndarray) -> np.ndarray:
        ending = np.zeros(len(rows), bool)
        for place, row in self._masked(rows):
            ending[place] = any(found.must_end for found in row.found)
        return ending

    def _masked(self, rows: np.ndarray) -> list[tuple[int, _Row]]:
        return [(place, self._rows[rows[place]]) for place in np.flatnonzero(self._slots.masked[rows]).tolist()]

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "tiltlm-masks")


def _ban_unless_alone(words: np.ndarray, tokens: frozenset[int]) -> None:
    others = words.view(np.uint32).copy()
    for token in tokens:
        others[token // 32] &= ~np.uint32(1 << token % 32)
    if others.any():
        words[:] = others.view(np.int32)


def _update(due: list[tuple[_Row, list[int]]]) -> None:
    for row, output in due:
        row.update(output)
