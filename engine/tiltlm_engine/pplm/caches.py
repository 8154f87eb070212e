"""Lays a group's steered and clean caches out for a step, row beside row.

Both are float32 whatever the model's precision: an iteration moves a key by far less than 16 bits resolve.
"""

import torch
from torch import Tensor

from tiltlm_engine.model.cache import PagedCache, page_table, pages_for
from tiltlm_engine.model.probe import WorkingCache
from tiltlm_engine.pplm.member import Member


def pplm_copies(dtype: torch.dtype) -> int:
    """A PPLM row's share of the cache's budget, in plain rows: its pages, two float32 copies, and their padding."""
    return 16 // dtype.itemsize


class Group:
    """Rows of like length and one horizon."""

    def __init__(self, cache: PagedCache, members: list[Member]) -> None:
        self._cache, self.members, device = cache, members, cache.keys.device
        self._longest = max(member.length for member in members)
        self._lengths = torch.tensor([member.length for member in members], device=device)
        self.steered = WorkingCache(self._zeros(self._longest), self._lengths - 1, tried=1)
        for row, member in enumerate(members):
            own, held = self.steered.entries[:, :, row : row + 1, :, : member.length - 1], member.held
            if held.steered is None:  # the two caches are equal after the prompt
                self._read([member], own)
            else:
                own.copy_(held.steered)
                held.steered = None  # so that the last step's memory is free before the clean copy needs it
        unset = torch.zeros(len(cache.keys), device=device)
        self.norms = torch.stack([unset if member.held.norms is None else member.held.norms for member in members])

    def clean(self) -> WorkingCache | None:
        """A copy of the clean caches, if the rows run soft tokens on them."""
        if not (horizon := self.members[0].horizon):
            return None
        entries = self._zeros(self._longest + horizon)
        self._read(self.members, entries[..., : self._longest, :])
        return WorkingCache(entries, self._lengths, tried=horizon)

    def store(self) -> None:
        """Leave each row its steered cache, with the token that was tried last as its newest position."""
        entries = self.steered.entries
        for row, (member, norms) in enumerate(zip(self.members, self.norms, strict=True)):
            entries[:, :, row, :, member.length - 1] = entries[:, :, row, :, -1]
            member.held.steered, member.held.norms = entries[:, :, row : row + 1, :, : member.length], norms

    def _zeros(self, columns: int) -> Tensor:
        layers, _, kv_heads, _, head_dim = self._cache.values.shape
        return self._cache.values.new_zeros(
            layers, 2, len(self.members), kv_heads, columns, head_dim, dtype=torch.float32
        )

    def _read(self, members: list[Member], into: Tensor) -> None:
        positions = into.shape[4]
        table = page_table([member.held.pages for member in members], max(pages_for(positions), 1), into.device)
        for layer, parts in enumerate(into):
            for part, read in zip(parts, self._cache.read(layer, table), strict=True):
                part.copy_(read[:, :, :positions])
