"""Lays a group's steered and clean caches out row beside row, and keeps them so while the same rows go on."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.pplm.rows import PplmRows
from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, own_pages, pages_for
from tiltlm_engine.models.working_attention import WorkingCache
from tiltlm_kernels import native
from tiltlm_kernels.transfer import upload

SPARE_COLUMNS = 3 * PAGE  # laying out anew takes time, and memory for the old caches beside the new
COPY_BYTES = 16  # a row's pages, two float32 copies, and their padding


@dataclass(eq=False)
class Layout:
    """The caches of some rows, side by side. It lives as long as one of them is in it."""

    steered: Tensor  # [layers, keys and values, rows, kv heads, columns, D]
    norms: Tensor  # [rows, layers]: what each gradient was last divided by
    made_for: Hashable  # the rows and their horizon; None once one of them has left or moved
    clean: Tensor | None = None  # a copy of the rows' pages, if they run soft tokens


Homes = dict[int, tuple[Layout, int]]  # by slot: a layout, and the row in it


class Group:
    """Rows of like length and one horizon."""

    def __init__(self, cache: PagedCache, homes: Homes, rows: PplmRows) -> None:
        self._cache, self._homes, self.rows = cache, homes, rows
        longest, horizon = int(rows.lengths.max()), int(rows.horizons[0])
        lengths = upload(rows.lengths, cache.keys.device)
        self._numbers = torch.arange(len(lengths), device=lengths.device)

        layout, made_for = homes.get(int(rows.slots[0]), (None, 0))[0], (rows.slots.tobytes(), horizon)
        if not (layout and layout.made_for == made_for and longest <= layout.steered.shape[4]):
            del layout
            layout = self._laid_out(longest, horizon)
            layout.made_for = made_for
        self.norms, self.steered = layout.norms, WorkingCache(layout.steered[..., :longest, :], lengths - 1, tried=1)
        self.clean = None
        if layout.clean is not None:
            self.clean = WorkingCache(layout.clean[..., : longest + horizon, :], lengths, tried=horizon)
            self._append_clean(self.clean)

    def store(self) -> None:
        """Leave each row its steered cache, with the token that was tried last as its newest position."""
        entries = self.steered.entries
        entries[:, :, self._numbers, :, self.steered.lengths] = entries[..., -1, :].movedim(2, 0).clone()

    def _laid_out(self, longest: int, horizon: int) -> Layout:
        slots = self.rows.slots.tolist()
        columns = min(pages_for(longest) * PAGE + SPARE_COLUMNS, int(self.rows.most_cached.max()))
        self._drop_clean_copies(slots)
        layout = self._steered_layout(columns)
        # Now, so that the old steered caches are free before the clean copy needs memory.
        self._homes.update({slot: (layout, number) for number, slot in enumerate(slots)})
        if horizon:
            pages = self._cache.keys  # the C widens them as it reads, and torch cannot
            layout.clean = self._zeros(columns + horizon, pages.dtype if native.takes(pages) else torch.float32)
            self._read(self.rows, layout.clean[..., :longest, :])
        return layout

    def _drop_clean_copies(self, slots: list[int]) -> None:
        for old, _ in filter(None, map(self._homes.get, slots)):
            old.clean, old.made_for = None, None

    def _steered_layout(self, columns: int) -> Layout:
        # Float32 whatever the model's precision: an iteration moves a key by far less than 16 bits resolve.
        steered = self._zeros(columns, torch.float32)
        norms = steered.new_zeros(len(self.rows), len(steered))
        for number, (slot, length) in enumerate(zip(self.rows.slots.tolist(), self.rows.lengths.tolist(), strict=True)):
            own = steered[:, :, number : number + 1, :, : length - 1]
            if slot in self._homes:
                old, there = self._homes[slot]
                own.copy_(old.steered[:, :, there : there + 1, :, : length - 1])
                norms[number] = old.norms[there]
            else:  # the two caches are equal after the prompt
                self._read(self.rows[number : number + 1], own)
        return Layout(steered, norms, None)

    def _append_clean(self, clean: WorkingCache) -> None:
        positions = self.rows.lengths - 1
        places = np.stack([self.rows.pages[np.arange(len(positions)), positions // PAGE], positions % PAGE])
        pages, offsets = upload(places, self._numbers.device)
        newest = self._cache.keys[:, pages, :, :, offsets], self._cache.values[:, pages, :, offsets]
        clean.entries[:, :, self._numbers, :, clean.lengths - 1] = torch.stack(newest, 2).to(clean.entries.dtype)

    def _zeros(self, columns: int, dtype: torch.dtype) -> Tensor:
        layers, _, kv_heads, _, head_dim = self._cache.values.shape
        return self._cache.values.new_zeros(layers, 2, len(self.rows), kv_heads, columns, head_dim, dtype=dtype)

    def _read(self, rows: PplmRows, into: Tensor) -> None:
        table = upload(own_pages(rows.pages, rows.lengths), into.device)
        for layer, parts in enumerate(into):
            for part, read in zip(parts, self._cache.read(layer, table), strict=True):
                part.copy_(read[:, :, : into.shape[4]])
