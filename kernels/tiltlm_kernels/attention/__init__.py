"""Paged attention, forward and backward. `in_torch` and `in_triton` each implement a `PagedAttention`."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tiltlm_kernels.layers import Backward

BLOCK_SIZE = 16  # tokens
NORM_EPS = 1e-15


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int | None = None
    softcap: float = 0.0  # a scaled score s becomes `softcap * tanh(s / softcap)`; 0 turns it off
    sinks: Tensor | None = None  # [heads] float32: a further score in each softmax, whose value is 0


class LayerCache(NamedTuple):
    """One layer's blocks. Keys are transposed, so that scores, like the output, are weighted sums of adjacent rows.

    Each block is contiguous. Both tensors have one stride from block to block, which is a multiple of D and of 16.
    The C kernels also take a dtype that is not the queries'. `int8_cache` describes that dtype.
    """

    keys: Tensor  # [blocks, kv heads, D, block size]
    values: Tensor  # [blocks, kv heads, block size, D]


class AttentionMetadata(NamedTuple):
    """The layout of one forward pass's T tokens, which are flattened over the sequences. All tensors are int64.

    A token attends to its row's blocks up to its own position. Blocks before its sliding window are never read.
    Draft tokens are not in those blocks. They come in runs of `draft_len`, and each attends to the cache before its
    run and, causally, to its run. In Triton a padding token, at position -1, reads no block.
    """

    block_tables: Tensor | None  # [rows, max blocks]; None without a cache, which only `in_torch` allows
    rows: Tensor  # [T]: each token's row of `block_tables`
    positions: Tensor  # [T]
    slot_mapping: Tensor | None  # [T]: block * block size + offset, where its K and V are stored. In Triton -1 skips it
    num_decodes: int  # leading tokens that are not in `query_tiles`
    query_tiles: Tensor | None = None  # [tiles, 2]: the first token and the length of each run of one row's tokens
    draft_len: int | None = None  # None unless the tokens are drafts. With `query_tiles` it is 1


class CacheUpdate(NamedTuple):
    """PPLM's gradient step on a float32 cache, taken in the backward pass of one draft token a row.

    cache -= step_size * G / N^gamma, where G is the masked gradient and N its norm over the row's keys and values.
    A row's settings are `step_size`, `gamma`, whether N is at least its previous value, and then the mask: its first
    position, its length, and whether its weights rise linearly to 1.
    """

    settings: Tensor  # [T, 6] float32
    norms: Tensor  # [rows] float32: receives N


class AttentionOps(Protocol):
    """Built once a pass from its `AttentionMetadata`, and called once a layer.

    q is [T, heads, D], and k and v are [T, kv heads, D]. All three are views of one [T, all heads, D] in Triton.
    """

    ROPE_WRITES_KV: bool  # if so, the caller stores K and V with `apply_rope`, and `output` is ignored

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        output: LayerCache | None,
    ) -> Tensor:
        """Stores k and v in the KV cache `output`, if any, and returns q's attention over `cache`: [T, heads, D]."""

    def vjp(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        update: CacheUpdate | None = None,
    ) -> tuple[Tensor, Backward]:
        """Attends without storing k and v, so for draft tokens or without a cache, and also returns a backward pass.

        That returns dq, dk and dv as one [T, all heads, D], and applies `update`, PPLM's gradient step, to the cache.
        """
