"""The rows of bias that the draw reads."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.controls.bias_rows import BiasRow
from tiltlm_engine.requests.bias_state import BiasState
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload


class BiasTable(SharedTable):
    def __init__(self, width: int, device: torch.device, rows: int = 16) -> None:
        super().__init__((rows, width), device)

    def hold_row(self, row: BiasRow) -> int:
        return self.hold(row, partial(_write, row))

    def for_batch(self, rows: Sequence[BiasState]) -> BiasRows:
        """For a host that keeps each row's state itself. It lasts until the next call."""
        self.holders.clear()
        shape = (len(rows), max(len(row.terms) for row in rows))
        places, scale, once = np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(shape, bool)
        used = np.zeros((len(rows), mask_words(self.values.shape[1])), np.int32)
        for b, row in enumerate(rows):
            for at, term in enumerate(row.terms):
                places[b, at], scale[b, at], once[b, at] = self.hold_row(term.row), term.scale, term.once
                scale[b, at] *= not (term.waits and row.is_opening)
            for at, fade in row.fades.items():
                scale[b, at] *= fade.factor
            if row.used_words:
                used[b] = row.used_words.mask
        return BiasRows(self.values, *(upload(part, self.values.device) for part in (places, scale, once, used)))


def _write(row: BiasRow, entry: Tensor) -> None:
    entry[row.tokens if isinstance(row.tokens, slice) else upload(row.tokens, entry.device)] = upload(
        row.values, entry.device
    )
