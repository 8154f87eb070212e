"""The sum of each row's final states, for the rows that a head judges."""

import torch
from torch import Tensor

from tiltlm_engine.controls.executor import Rows
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.requests.slots import Slots
from tiltlm_kernels.transfer import upload


class Pooling:
    """A sum from position 0 is also kept where another row may take up the prompt without running it."""

    def __init__(self, model: ModelAccess) -> None:
        self._sums, self._device = model.pooled, model.pooled.device
        self._by_page = self._sums.new_empty(model.cache.pages, self._sums.shape[1])  # up to the page's end
        self._by_prompt = torch.empty_like(self._sums)  # by slot: up to its prompt's last token

    def follow(self, first: int, slot: int) -> None:
        self._sums[slot] = self._by_prompt[first]

    def add_prefill(self, slots: Slots, slot: int, end: int, states: Tensor) -> None:
        start, pages, sums = end - len(states), slots.pages[slot], states.cumsum(0, dtype=torch.float32)
        by_page = slots.pools_from[slot] == 0
        sums += self._by_page[pages[start // PAGE - 1]] if by_page and start and not start % PAGE else self._sums[slot]
        self._sums[slot], self._by_prompt[slot] = sums[-1], sums[-1] - states[-1]
        if by_page:
            filled = upload(pages[start // PAGE : end // PAGE].copy(), self._device)
            self._by_page[filled] = sums[PAGE - 1 - start % PAGE :: PAGE]

    def add_decoded(self, slots: Slots, rows: Rows, states: Tensor) -> None:
        judged = (rows.lengths > slots.pools_from[rows.slots]) & (slots.prefilling[rows.slots] == 0)
        if judged.any():
            self._sums[rows.at] += states.where(upload(judged[:, None], self._device), 0)
