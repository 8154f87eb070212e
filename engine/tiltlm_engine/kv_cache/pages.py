"""The KV cache's memory: one allocation, in pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.attention import PAGE
from tiltlm_kernels.huge_pages import release_memory
from tiltlm_kernels.transfer import upload


def pages_for(tokens: Any) -> Any:
    """Of a number, or of each in an array."""
    return (tokens + PAGE - 1) // PAGE


def page_bytes(layers: int, heads: int, head_dim: int, dtype: torch.dtype) -> int:
    return 2 * PAGE * layers * heads * head_dim * dtype.itemsize


def octaves(numbers: np.ndarray) -> np.ndarray:
    """Equal for numbers within a factor of two."""
    return np.frexp(numbers)[1]


def length_classes(tokens: np.ndarray) -> np.ndarray:
    """Equal for rows that are all short, or within a factor of two: those that are worth padding to one shape."""
    return octaves(np.maximum(pages_for(tokens), 4) - 1)


def own_pages(table: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Each row's pages for so many tokens, padded with its first, so that nothing of another row reaches it."""
    counts = pages_for(tokens)
    width = max(counts.max(), 1)
    return np.where(np.arange(width) < counts[:, None], table[:, :width], table[:, :1])


class Pages:
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        # Keys lie transposed, so that a page's scores, like its output, are a weighted sum of adjacent rows.
        self.keys = keys  # [layers, pages, heads, D, a page's tokens]
        self.values = values  # [layers, pages, heads, a page's tokens, D]
        self._layers = list(zip(keys, values, strict=True))

    def of_layer(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._layers[layer]


class PagedCache(Pages):
    def __init__(
        self, pages: int, layers: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        keys = torch.empty(layers, pages, heads, head_dim, PAGE, dtype=dtype, device=device)
        super().__init__(keys, keys.new_empty(layers, pages, heads, PAGE, head_dim))
        self.pages, self.page_bytes = pages, page_bytes(layers, heads, head_dim, dtype)

    def in_float32(self) -> Pages:
        """The same memory. Where the cache has 16 bits, a page then holds half as many tokens."""
        values = self.values.flatten(3).view(torch.float32).unflatten(3, (-1, self.values.shape[4]))
        return Pages(self.keys.view(torch.float32), values)

    def clear(self, pages: Sequence[int]) -> None:
        """Before C or torch first reads a page, because a NaN left by an earlier row would survive a weight of 0."""
        if pages:
            index = upload(np.array(pages), self.keys.device)
            self.keys.index_fill_(1, index, 0)
            self.values.index_fill_(1, index, 0)

    def release(self, pages: Sequence[int]) -> None:
        """Give these pages' memory back to the system, on a CPU. Their contents are lost."""
        if pages:
            ordered = np.sort(pages)
            for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1):
                for layer in (*self.keys, *self.values):
                    release_memory(layer[run[0] : run[-1] + 1])

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From the first page of each pair to the second."""
        for source, target in pairs:
            self.keys[:, target], self.values[:, target] = self.keys[:, source], self.values[:, source]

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


class PageTable:
    """Each row's pages on the device, where a graph finds them. It has its full width at once, so it never moves."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.pages = torch.zeros(rows, width, dtype=torch.int64, device=device)

    def set(self, rows: np.ndarray, pages: np.ndarray) -> None:
        self.pages[upload(rows, self.pages.device), : pages.shape[1]] = upload(pages, self.pages.device)
