"""Lays a group's steered and clean caches out row beside row, and keeps them so while the same rows go on."""

import torch
from torch import Tensor

from tiltlm_engine.controls.pplm.rows import Member
from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, page_table, pages_for
from tiltlm_engine.models.working_attention import WorkingCache
from tiltlm_engine.requests.slots import Layout
from tiltlm_engine.runners.graphs import row_bucket
from tiltlm_kernels import native
from tiltlm_kernels.transfer import upload

SPARE_COLUMNS = 3 * PAGE  # laying out anew takes time, and memory for the old caches beside the new


def pplm_copies(dtype: torch.dtype) -> int:
    """A PPLM row's share of the cache's budget, in plain rows: its pages, two float32 copies, and their padding."""
    return 16 // dtype.itemsize


class Group:
    """Rows of like length and one horizon. For a graph, the last is repeated to fill a bucket."""

    def __init__(self, cache: PagedCache, members: list[Member], for_graph: bool) -> None:
        self._cache, self._real = cache, members
        self.members = members + members[-1:] * (row_bucket(len(members)) - len(members) if for_graph else 0)
        longest, horizon = max(member.length for member in members), members[0].horizon
        lengths = upload([member.length for member in self.members], cache.keys.device)
        self._rows = torch.arange(len(lengths), device=lengths.device)

        self._layout = layout = self._kept(longest, horizon) or self._laid_out(longest, horizon, for_graph)
        # A graph's shapes must last, so it takes the spare columns too.
        columns = layout.steered.shape[4] if for_graph else longest
        self.norms, self.steered = layout.norms, WorkingCache(layout.steered[..., :columns, :], lengths - 1, tried=1)
        self.clean = None
        if layout.clean is not None:
            self.clean = WorkingCache(layout.clean[..., : columns + horizon, :], lengths, tried=horizon)
            self._append_clean(self.clean)

    def store(self) -> None:
        """Leave each row its steered cache, with the token that was tried last as its newest position."""
        entries = self.steered.entries
        entries[:, :, self._rows, :, self.steered.lengths] = entries[..., -1, :].movedim(2, 0).clone()
        for seat, member in enumerate(self._real):
            member.held.layout, member.held.seat = self._layout, seat

    def _kept(self, longest: int, horizon: int) -> Layout | None:
        layout = self._real[0].held.layout
        fits = layout and layout.plan == (len(self._real), len(self.members), horizon)
        seated = all(x.held.layout is layout and x.held.seat == seat for seat, x in enumerate(self._real))
        return layout if layout and fits and seated and longest <= layout.steered.shape[4] else None

    def _laid_out(self, longest: int, horizon: int, for_graph: bool) -> Layout:
        columns = pages_for(longest) * PAGE
        if not for_graph:
            columns = min(columns + SPARE_COLUMNS, max(member.row.job.most_cached for member in self.members))
        self._drop_clean_copies()
        layout = self._steered_layout(columns, horizon)
        for member in self._real:
            member.held.layout = None  # so that the old steered caches are free before the clean copy needs memory
        if horizon:
            pages = self._cache.keys  # the C widens them as it reads, and torch cannot
            layout.clean = self._zeros(columns + horizon, pages.dtype if native.takes(pages) else torch.float32)
            self._read(self.members, layout.clean[..., :longest, :])
        return layout

    def _drop_clean_copies(self) -> None:
        for old in filter(None, (member.held.layout for member in self._real)):
            old.clean, old.plan = None, None

    def _steered_layout(self, columns: int, horizon: int) -> Layout:
        # Float32 whatever the model's precision: an iteration moves a key by far less than 16 bits resolve.
        steered = self._zeros(columns, torch.float32)
        norms = steered.new_zeros(len(self.members), len(steered))
        for seat, member in enumerate(self.members):
            own, held = steered[:, :, seat : seat + 1, :, : member.length - 1], member.held
            if held.layout:
                own.copy_(held.layout.steered[:, :, held.seat : held.seat + 1, :, : member.length - 1])
                norms[seat] = held.layout.norms[held.seat]
            else:  # the two caches are equal after the prompt
                self._read([member], own)
        return Layout(steered, norms, (len(self._real), len(self.members), horizon))

    def _append_clean(self, clean: WorkingCache) -> None:
        places = [(x.held.pages[(x.length - 1) // PAGE], (x.length - 1) % PAGE) for x in self.members]
        pages, offsets = upload(places, self._rows.device).T
        newest = self._cache.keys[:, pages, :, :, offsets], self._cache.values[:, pages, :, offsets]
        clean.entries[:, :, self._rows, :, clean.lengths - 1] = torch.stack(newest, 2).to(clean.entries.dtype)

    def _zeros(self, columns: int, dtype: torch.dtype) -> Tensor:
        layers, _, kv_heads, _, head_dim = self._cache.values.shape
        return self._cache.values.new_zeros(layers, 2, len(self.members), kv_heads, columns, head_dim, dtype=dtype)

    def _read(self, members: list[Member], into: Tensor) -> None:
        positions = into.shape[4]
        table = upload(page_table([x.held.pages for x in members], max(pages_for(positions), 1)), into.device)
        for layer, parts in enumerate(into):
            for part, read in zip(parts, self._cache.read(layer, table), strict=True):
                part.copy_(read[:, :, :positions])
