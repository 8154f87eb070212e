"""Attention over a paged cache that is read where it lies.

The C and torch forms, below, take one new token a row. `in_triton` takes any number.
"""

from typing import Protocol

from torch import Tensor

from tiltlm_kernels.attention import in_c
from tiltlm_kernels.backends import load_backend

PAGE = 16  # tokens


class PagedAttention(Protocol):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        cap: float = 0,
    ) -> Tensor:
        """Store k and v [B, kv heads, D] at the rows' positions, and attend with q [B, heads, D]. Gives q's shape.

        One layer's `keys` are [pages, kv heads, D, PAGE], and its `values` [pages, kv heads, PAGE, D].
        With a `cap`, a scaled score s becomes `cap * tanh(s / cap)`.
        """


def paged_attention(table: Tensor, positions: Tensor, keys: Tensor, heads: int) -> PagedAttention:
    """Planned once a step, and called once a layer. `table` [B, width] has each row's pages, in int64.

    `keys` are any layer's.
    """
    if in_c.takes(keys):
        return in_c.Attention(table, positions)
    return load_backend("torch", keys.device, "attention").Attention(table, positions, keys, heads)
