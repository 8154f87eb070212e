"""The device's table of bias rows, which the rows of a batch index."""

from collections.abc import Sequence

import numpy as np
import torch

from tiltlm_engine.controls.bias_rows import BiasRow
from tiltlm_engine.requests.bias_state import BiasState
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload

FIRST_SIZE = 16


class BiasTable:
    """It grows only to what one batch needs. A bias row stays in its place until another needs the room."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._table = torch.zeros(FIRST_SIZE, width, dtype=torch.float32, device=device)
        self._places: dict[BiasRow, int] = {}

    def for_batch(self, rows: Sequence[BiasState]) -> BiasRows:
        self._load(dict.fromkeys(term.row for row in rows for term in row.terms))
        shape = (len(rows), max(len(row.terms) for row in rows))
        places, scale, once = np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(shape, bool)
        used = np.zeros((len(rows), mask_words(self._table.shape[1])), np.uint32)
        for b, row in enumerate(rows):
            for slot, term in enumerate(row.terms):
                places[b, slot], scale[b, slot], once[b, slot] = self._places[term.row], term.scale, term.once
            for slot, fade in row.fades.items():
                scale[b, slot] *= fade.factor
            if row.used_words:
                used[b] = row.used_words.mask
        parts = (places, scale, once, used.view(np.int32))
        return BiasRows(self._table, *(upload(part, self._table.device) for part in parts))

    def _load(self, needed: dict[BiasRow, None]) -> None:
        if len(needed) > len(self._table):
            self._table, self._places = self._table.new_zeros(2 * len(needed), self._table.shape[1]), {}
        for bias in (bias for bias in needed if bias not in self._places):
            place = len(self._places)
            if place == len(self._table):
                place = self._places.pop(next(old for old in self._places if old not in needed))
            tokens = bias.tokens if isinstance(bias.tokens, slice) else upload(bias.tokens, self._table.device)
            self._table[place].zero_()[tokens] = upload(bias.values, self._table.device)
            self._places[bias] = place
