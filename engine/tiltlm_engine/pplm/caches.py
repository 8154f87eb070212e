"""Copies a group's caches out of their pages for a step, and puts the steered one back.

The pages hold the steered cache as its difference from the clean one. A step moves a key by far less than 16 bits
resolve, but they resolve the difference well.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.model.cache import PAGE, PagedCache, page_table, pages_for
from tiltlm_engine.model.probe import WorkingCache
from tiltlm_engine.pplm.member import Member


class Group:
    """Rows of like length and one horizon."""

    def __init__(self, cache: PagedCache, members: list[Member]) -> None:
        self._cache, self.members = cache, members
        layers, device = len(cache.keys), cache.keys.device
        longest, horizon = max(member.length for member in members), members[0].horizon
        self._clean_pages = page_table([member.held.pages for member in members], pages_for(longest), device)
        self._moved_pages = page_table([member.held.steered_pages for member in members], pages_for(longest), device)
        lengths = torch.tensor([member.length for member in members], device=device)

        self.steered = WorkingCache([], [], lengths - 1, tried=1)
        self.clean = WorkingCache([], [], lengths, tried=horizon) if horizon else None
        for layer in range(layers):
            keys, values = self._read(layer, self._clean_pages, longest)
            moved_keys, moved_values = self._read(layer, self._moved_pages, longest)
            self.steered.keys.append(keys + moved_keys)
            self.steered.values.append(values + moved_values)
            if self.clean:
                self.clean.keys.append(F.pad(keys, (0, 0, 0, horizon)))
                self.clean.values.append(F.pad(values, (0, 0, 0, horizon)))

        unset = torch.zeros(layers, device=device)
        self.norms = torch.stack([unset if member.held.norms is None else member.held.norms for member in members])

    def store(self) -> None:
        """Keep the steered cache, with the token that was tried last as its newest position."""
        device, longest = self.norms.device, self.steered.keys[0].shape[2]
        own = [(row, page) for row, member in enumerate(self.members) for page in range(pages_for(member.length))]
        places, rows = torch.tensor(own, device=device).T, torch.arange(len(self.members), device=device)
        for layer, working in enumerate(zip(self.steered.keys, self.steered.values, strict=True)):
            moved = []
            for steered, clean in zip(working, self._read(layer, self._clean_pages, longest), strict=True):
                steered[rows, :, self.steered.lengths] = steered[:, :, -1].clone()
                moved.append(F.pad(steered.sub_(clean), (0, 0, 0, -longest % PAGE)))
            self._cache.overwrite(layer, self._moved_pages, places, *moved)
        for member, norms in zip(self.members, self.norms, strict=True):
            member.held.norms = norms

    def _read(self, layer: int, table: Tensor, positions: int) -> list[Tensor]:
        return [part[:, :, :positions].float() for part in self._cache.read(layer, table)]
