"""Split-KV attention (Flash-Decoding): how a tile's keys are split by their count, and how the splits are merged.

The host only sets limits. Each program finds the splits from the positions, so no launch depends on a length.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_common import load_rows
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.sampling.triton_scores import NEG_INF

MIN_SPLIT_LEN = 512  # keys. A row of no more is not split
MAX_SPLITS = tl.constexpr(32)
MAX_PREFILL_PARTS = 8192  # (token, split) pairs in a prefill's scratch memory
SPLIT_LEN_PER_TOKEN = 4  # keys, for each token of a prefill
SCAN_BLOCK = tl.constexpr(256)  # tiles that a worker examines at a time
NOT_SPECIALISED = {
    "do_not_specialize": ["max_blocks", "window", "draft_len", "min_split_len", "max_splits", "num_tiles"],
    "do_not_specialize_on_alignment": ["rows", "positions", "tiles"],
}


class Splits(NamedTuple):
    min_len: int  # a tile gets a split for every so many keys,
    max_count: int  # up to this many

    def for_rows_up_to(self, length: int) -> "Splits":
        """Drops the splits that no row can have. Two stay, so that the same kernels run whatever the length."""
        return Splits(self.min_len, min(self.max_count, max(cdiv(length, self.min_len), 2)))


NO_SPLITS = Splits(MIN_SPLIT_LEN, 1)
DECODE_SPLITS = Splits(MIN_SPLIT_LEN, MAX_SPLITS.value)  # the same in any batch, and so is each bit of a row's output


def prefill_splits(num_tokens: int, window: int) -> Splits:
    """A pass of more tokens has fewer and longer splits: it fills the GPU anyway, and its matmuls take longer."""
    min_len = max(MIN_SPLIT_LEN, SPLIT_LEN_PER_TOKEN * num_tokens)
    return Splits(min_len, max(min(MAX_SPLITS.value, cdiv(window, min_len), MAX_PREFILL_PARTS // num_tokens), 1))


@triton.jit
def load_tile(
    tile: tensor, positions: tensor, tiles: tensor, draft_len: tensor, window: tensor
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Returns a tile's first token, its token count, its first position, and the start and end of its cached keys.

    `tile` may be a vector. A padding tile, of no tokens or at position -1, has no keys.
    """
    if tiles is None:
        first, count = tile.to(tl.int64), 1
    else:
        first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    first_pos = tl.load(positions + first).to(tl.int32)
    end = first_pos + count if draft_len is None else first_pos - (first % draft_len).to(tl.int32)
    end = tl.where((first_pos >= 0) & (count > 0), end, 0)
    return first, count, first_pos, tl.maximum(first_pos - window + 1, 0), end


@triton.jit
def count_splits(start: tensor, end: tensor, min_split_len: tensor, max_splits: tensor) -> tensor:
    return tl.minimum(tl.cdiv(tl.maximum(end - start, 1), min_split_len), max_splits)


@triton.jit
def find_split(
    index: tensor,
    num_tiles: tensor,
    positions: tensor,
    tiles: tensor,
    draft_len: tensor,
    window: tensor,
    min_split_len: tensor,
    max_splits: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Numbers the splits that workers take. Returns the tile and split of number `index`, and their total."""
    FIRST_SPLIT: tl.constexpr = 1 if tiles is None else 0
    found, total = 0, 0  # found is tile * MAX_SPLITS + split
    for first_tile in range(0, num_tiles, SCAN_BLOCK):
        ids = first_tile + tl.arange(0, SCAN_BLOCK)
        _, count, _, start, end = load_tile(tl.minimum(ids, num_tiles - 1), positions, tiles, draft_len, window)
        num_splits = count_splits(start, end, min_split_len, max_splits) - FIRST_SPLIT
        num_splits = tl.where((ids < num_tiles) & (count > 0), num_splits, 0)
        rank = index - (total + tl.cumsum(num_splits, 0) - num_splits)
        found += tl.sum(tl.where((rank >= 0) & (rank < num_splits), ids * MAX_SPLITS + FIRST_SPLIT + rank, 0))
        total += tl.sum(num_splits)
    return found // MAX_SPLITS, found % MAX_SPLITS, total


@triton.jit(**NOT_SPECIALISED)
def reduce_splits_kernel(
    positions: tensor,  # this and the other tensors are as in `attention_kernel`
    tiles: tensor,
    draft_len: tensor,
    window: tensor,
    min_split_len: tensor,
    max_splits: tensor,
    out: tensor,
    parts: tensor,
    lse: tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merges the splits of one head of a tile's tokens, weighted by their log-sum-exps, if it has more than one."""
    first, count, _, start, end = load_tile(tl.program_id(0), positions, tiles, draft_len, window)
    num_splits = count_splits(start, end, min_split_len, max_splits)
    split_ids, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    for token in range(tl.program_id(2), tl.where(num_splits > 1, count, 0), tl.num_programs(2)):
        head = (first + token) * tl.num_programs(1) + tl.program_id(1)
        part_rows, mask = head * max_splits + split_ids, split_ids < num_splits
        part_lse = tl.load(lse + part_rows, mask=mask, other=NEG_INF)
        weights = tl.exp2(part_lse - tl.max(part_lse))
        acc = tl.sum(load_rows(parts, part_rows * HEAD_DIM, mask, HEAD_DIM, BLOCK_D) * weights[:, None], 0)
        tl.store(out + head * HEAD_DIM + dims, acc / tl.sum(weights), mask=dims < HEAD_DIM)
