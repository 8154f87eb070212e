"""The KV cache: one allocation, lent out in pages."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from tiltlm_kernels.attention import PAGE
from tiltlm_kernels.transfer import upload


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def length_class(tokens: int) -> int:
    """Equal for rows that are all short, or within a factor of two: those that are worth padding to one shape."""
    return (max(pages_for(tokens), 4) - 1).bit_length()


def page_table(rows: Sequence[list[int]], width: int) -> Tensor:
    """[rows, width], on the host: each row's pages, cut to that many or padded with its first."""
    return torch.tensor([(pages + pages[:1] * width)[:width] for pages in rows])


class PagedCache:
    """A page may have several holders: the samples of a request share their prompt's pages."""

    def __init__(
        self, pages: int, layers: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # Keys lie transposed, so that a page's scores, like its output, are a weighted sum of adjacent rows.
        self.keys = torch.empty(layers, pages, heads, head_dim, PAGE, dtype=dtype, device=device)
        self.values = torch.empty(layers, pages, heads, PAGE, head_dim, dtype=dtype, device=device)
        self.pages = pages
        self._holders = [0] * pages
        self._free = list(range(pages))  # a heap: taking the lowest leaves the rest of a CPU's allocation untouched

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        """New pages. They are zeroed, because a NaN left by an earlier row would survive a weight of 0."""
        pages = [heapq.heappop(self._free) for _ in range(count)]
        if pages:
            index = upload(pages, self.keys.device)
            self.keys.index_fill_(1, index, 0)
            self.values.index_fill_(1, index, 0)
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return list(pages)

    def copy(self, source: int) -> int:
        [page] = self.share([heapq.heappop(self._free)])
        self.keys[:, page], self.values[:, page] = self.keys[:, source], self.values[:, source]
        return page

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)

    def write(self, layer: int | slice, pages: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store [tokens, heads, head_dim] keys and values, each token at its page and offset.

        With a slice of layers they are [tokens, layers, heads, head_dim].
        """
        self.keys[layer][..., pages, :, :, offsets] = keys
        self.values[layer][..., pages, :, offsets, :] = values

    def read(self, layer: int, table: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of a page table's keys and values: [rows, heads, positions, head_dim]."""
        keys = self.keys[layer][table].permute(0, 2, 1, 4, 3).contiguous().flatten(2, 3)
        return keys, self.values[layer][table].transpose(1, 2).flatten(2, 3)
