"""The forward kernel of paged attention in Triton: FlashAttention's online softmax, over a split of a tile's keys."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_common import LOG2_E, dot, kv_offsets, load_rows, log2_scores, store_rows
from tiltlm_kernels.attention.triton_splits import NOT_SPECIALISED, count_splits, find_split, load_tile
from tiltlm_kernels.sampling.triton_scores import NEG_INF

INITIAL_MAX = tl.constexpr(-1e30)  # the initial row maximum. It is finite, so an empty row makes no NaN


@triton.jit(**NOT_SPECIALISED)
def attention_kernel(
    qkv: tensor,  # [T, all heads, HEAD_DIM]
    keys: tensor,
    values: tensor,
    block_tables: tensor,
    max_blocks: tensor,
    rows: tensor,
    positions: tensor,
    tiles: tensor,  # [num_tiles, 2]: first token and token count; None for one token a tile
    draft_len: tensor,  # tokens a sequence whose K and V are only in `qkv` (drafts); None if all are in the cache
    window: tensor,
    min_split_len: tensor,
    max_splits: tensor,
    num_tiles: tensor,
    scale: tensor,
    sinks: tensor,  # [heads], or None
    out: tensor,  # [T, heads, HEAD_DIM]: receives the output of each tile that has one split
    parts: tensor,  # [T, heads, max_splits, HEAD_DIM]: receives that of each split of the others
    lse: tensor,  # [T, heads, max_splits]: receives each softmax's log-sum-exp in base 2
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,  # elements from one cache block to the next
    SOFTCAP: tl.constexpr,
    PROGRAMS_PER_TILE: tl.constexpr,  # which divide its rows between them
    BLOCK_M: tl.constexpr,  # (token, query head) rows of a program
    BLOCK_N: tl.constexpr,  # keys of one iteration
    BLOCK_D: tl.constexpr,  # HEAD_DIM, rounded up to a power of two
) -> None:
    """Attends tiles of one sequence's tokens, for one KV head's query heads.

    Workers share the splits round-robin, and return at once if none is left. A padding tile has no split. A decode's
    first split needs no search: it has programs of its own, which follow the workers in the grid.
    """
    IEEE: tl.constexpr = qkv.dtype.element_ty == tl.float32
    STRIDE: tl.constexpr = (GROUP_SIZE + 2) * KV_HEADS * HEAD_DIM
    PROGRAMS: tl.constexpr = KV_HEADS * PROGRAMS_PER_TILE  # of one tile or worker
    program, kv_head = tl.program_id(0) // PROGRAMS, tl.program_id(0) // PROGRAMS_PER_TILE % KV_HEADS
    first_lane = tl.program_id(0) % PROGRAMS_PER_TILE * BLOCK_M
    num_workers = tl.num_programs(0) // PROGRAMS - (num_tiles if tiles is None else 0)
    tile, split, stop = program - num_workers, 0, program + 1
    if program < num_workers:
        tile, split, stop = find_split(
            program, num_tiles, positions, tiles, draft_len, window, min_split_len, max_splits
        )

    # Values that were hoisted out of this loop would stay in registers through the inner one.
    for index in tl.range(program, stop, tl.maximum(num_workers, 1), disable_licm=True):
        if index > program:
            tile, split, _ = find_split(
                index, num_tiles, positions, tiles, draft_len, window, min_split_len, max_splits
            )
        first, count, first_pos, window_start, end = load_tile(tile, positions, tiles, draft_len, window)
        num_splits = count_splits(window_start, end, min_split_len, max_splits)
        end = tl.where(first_lane < count * GROUP_SIZE, end, 0)  # a short tile may leave this program no rows
        begin = window_start // BLOCK_N * BLOCK_N
        split_len = tl.cdiv(tl.maximum(end - begin, 0), num_splits * BLOCK_N) * BLOCK_N
        begin += split * split_len

        lanes, tile_qkv = first_lane + tl.arange(0, BLOCK_M), qkv + first * STRIDE
        tokens, heads, mask = lanes // GROUP_SIZE, kv_head * GROUP_SIZE + lanes % GROUP_SIZE, lanes < count * GROUP_SIZE
        q = load_rows(tile_qkv, tokens * STRIDE + heads * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(keys.dtype.element_ty)
        q_pos = (first_pos + (tokens if draft_len is None else 0 * tokens))[:, None]  # a tile's drafts share one
        row_max, row_sum = tl.full((BLOCK_M,), INITIAL_MAX, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        if sinks is not None:  # the first split starts its softmax with the sink
            has_sink = mask & (split == 0)
            row_max = tl.where(has_sink, tl.load(sinks + heads, mask=mask, other=0) * LOG2_E, row_max)
            row_sum = tl.where(has_sink, 1.0, row_sum)
        acc, columns = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.arange(0, BLOCK_N)[None, :]

        if draft_len is not None:  # the first split also takes the token itself, and the drafts before it, from `qkv`
            for distance in range(tl.minimum((first % draft_len).to(tl.int32) + 1, window) if tiles is None else 1):
                key = (tokens - distance) * STRIDE + (GROUP_SIZE * KV_HEADS + kv_head) * HEAD_DIM
                qk = tl.sum(q.to(tl.float32) * load_rows(tile_qkv, key, mask, HEAD_DIM, BLOCK_D).to(tl.float32), 1)
                score = tl.where(split == 0, log2_scores(qk, scale, SOFTCAP)[0], NEG_INF)
                new_max = tl.maximum(row_max, score)
                prob, alpha = tl.exp2(score - new_max), tl.exp2(row_max - new_max)
                value = load_rows(tile_qkv, key + KV_HEADS * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(tl.float32)
                row_max, row_sum = new_max, row_sum * alpha + prob
                acc = acc * alpha[:, None] + prob[:, None] * value

        block_table = block_tables + tl.load(rows + first) * max_blocks
        for start in range(begin, tl.minimum(begin + split_len, end), BLOCK_N):
            key_offsets, key_mask, value_offsets, value_mask = kv_offsets(
                block_table, kv_head, start, window_start, end, BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, BLOCK_N, BLOCK_D
            )
            k = tl.load(keys + key_offsets, mask=key_mask, other=0)
            v = tl.load(values + value_offsets, mask=value_mask, other=0)
            visible = (columns <= tl.minimum(q_pos, end - 1) - start) & (columns > q_pos - window - start)
            scores = tl.where(visible, log2_scores(dot(q, k, IEEE), scale, SOFTCAP)[0], NEG_INF)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
            acc = acc * alpha[:, None] + dot(probs.to(v.dtype), v, IEEE)

        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        acc *= (1 / row_sum)[:, None]
        base = (first * KV_HEADS + kv_head) * GROUP_SIZE  # so that all other offsets fit 32 bits
        out_rows = tokens * ((KV_HEADS - 1) * GROUP_SIZE) + lanes
        part_base, part_rows = base * max_splits + split, out_rows * max_splits
        tl.store(lse + part_base + part_rows, row_max + tl.log2(row_sum), mask=mask)
        if num_splits == 1:
            store_rows(out + base * HEAD_DIM, out_rows * HEAD_DIM, mask, acc, HEAD_DIM)
        else:
            store_rows(parts + part_base * HEAD_DIM, part_rows * HEAD_DIM, mask, acc, HEAD_DIM)
