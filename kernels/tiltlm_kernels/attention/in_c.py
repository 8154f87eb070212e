"""Decode attention in C."""

from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.attention import Scoring


def takes(keys: Tensor) -> bool:
    """`keys` are one layer's."""
    return native.takes(keys) and keys.shape[2] % 4 == 0


class Attention:
    """Without `keep`, k and v are not stored, so several rows may try tokens at one position of one cache."""

    def __init__(self, table: Tensor, positions: Tensor, keep: bool = True) -> None:
        self._table, self._positions, self._keep = table.long().contiguous(), positions.long().contiguous(), keep

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        (rows, heads, head_dim), (scale, window, cap) = q.shape, scoring
        newest = [x if x.stride()[1:] == (head_dim, 1) else x.contiguous() for x in (q, k, v)]
        out, strides = q.new_empty(q.shape), [x.stride(0) for x in newest]
        sizes = [rows, heads, k.shape[1], head_dim, *strides, self._table.shape[1], window or 0, self._keep]
        native.call("attend", [*newest, keys, values, out, self._table, self._positions], sizes, scale, cap)
        return out
