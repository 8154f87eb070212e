"""The forward kernels of paged attention in Triton: FlashAttention's online softmax, and split-KV decoding."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_common import LOG2_E, dot, kv_offsets, load_rows, log2_scores, store_rows
from tiltlm_kernels.sampling.triton_scores import NEG_INF

INITIAL_MAX = tl.constexpr(-1e30)  # the initial row maximum. It is finite, so an empty row makes no NaN
MAX_SPLITS = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["max_blocks", "window", "draft_len"],
    do_not_specialize_on_alignment=["rows", "positions", "tiles"],
)
def attention_kernel(
    qkv: tensor,  # [T, all heads, HEAD_DIM]
    keys: tensor,
    values: tensor,
    block_tables: tensor,
    max_blocks: tensor,
    rows: tensor,
    positions: tensor,
    tiles: tensor,  # [programs, 2]: first token and token count; None for one token a program
    draft_len: tensor,  # tokens a sequence whose K and V are only in `qkv` (drafts); None if all are in the cache
    scale: tensor,
    window: tensor,
    sinks: tensor,  # [heads], or None
    out: tensor,  # [T, heads, splits, HEAD_DIM]
    lse: tensor,  # [T, heads, splits]: receives each softmax's log-sum-exp in base 2, unless it is None
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,  # elements from one cache block to the next
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,  # (token, query head) rows of a program
    BLOCK_N: tl.constexpr,  # keys of one iteration
    BLOCK_D: tl.constexpr,  # HEAD_DIM, rounded up to a power of two
) -> None:
    """One program attends a tile of one sequence's tokens, for one KV head's query heads, over one split of keys."""
    IEEE: tl.constexpr = qkv.dtype.element_ty == tl.float32
    STRIDE: tl.constexpr = (GROUP_SIZE + 2) * KV_HEADS * HEAD_DIM
    first, kv_head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_M)
    count = 1
    if tiles is not None:
        count = tl.load(tiles + 2 * first + 1).to(tl.int32)
        first = tl.load(tiles + 2 * first)
    # A tile's tokens have consecutive positions, except that draft tokens in a tile all share one.
    first_pos = tl.load(positions + first).to(tl.int32)
    if draft_len is None:
        end = first_pos + count
    else:
        draft_index = (first % draft_len).to(tl.int32)  # its index among its sequence's draft tokens
        end = tl.where(count > 0, first_pos - draft_index, 0)
    window_start = tl.maximum(first_pos - window + 1, 0)
    begin = window_start // BLOCK_N * BLOCK_N
    split_len = tl.cdiv(tl.maximum(end - begin, 1), tl.num_programs(2) * BLOCK_N) * BLOCK_N
    begin += tl.program_id(2) * split_len

    tokens, heads, mask = lanes // GROUP_SIZE, kv_head * GROUP_SIZE + lanes % GROUP_SIZE, lanes < count * GROUP_SIZE
    base = first * (GROUP_SIZE * KV_HEADS) * tl.num_programs(2)  # so that all other offsets fit 32 bits
    out_rows = (tokens * (GROUP_SIZE * KV_HEADS) + heads) * tl.num_programs(2) + tl.program_id(2)
    if lse is not None and draft_len is None:  # noqa: SIM102 (this is decided at compile time)
        if (tl.program_id(2) > 0) & (begin >= end):  # a split with nothing to read
            tl.store(lse + base + out_rows, NEG_INF, mask=mask)
            return
    qkv += first * STRIDE
    q = load_rows(qkv, tokens * STRIDE + heads * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(keys.dtype.element_ty)
    q_pos = (first_pos + (tokens if draft_len is None else 0 * tokens))[:, None]
    row_max, row_sum = tl.full((BLOCK_M,), INITIAL_MAX, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # the first split starts its softmax with the sink
        has_sink = mask & (tl.program_id(2) == 0)
        row_max = tl.where(has_sink, tl.load(sinks + heads, mask=mask, other=0) * LOG2_E, row_max)
        row_sum = tl.where(has_sink, 1.0, row_sum)
    acc, columns = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.arange(0, BLOCK_N)

    if draft_len is not None:
        for distance in range(tl.minimum(draft_index + 1, window)):  # itself first; drafts are in `qkv`
            key = (tokens - distance) * STRIDE + (GROUP_SIZE * KV_HEADS + kv_head) * HEAD_DIM
            qk = tl.sum(q.to(tl.float32) * load_rows(qkv, key, mask, HEAD_DIM, BLOCK_D).to(tl.float32), 1)
            score = log2_scores(qk, scale, SOFTCAP)[0]
            new_max = tl.maximum(row_max, score)
            prob, alpha = tl.exp2(score - new_max), tl.exp2(row_max - new_max)
            value = load_rows(qkv, key + KV_HEADS * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(tl.float32)
            row_max, row_sum = new_max, row_sum * alpha + prob
            acc = acc * alpha[:, None] + prob[:, None] * value

    block_table = block_tables + tl.load(rows + first) * max_blocks
    for start in range(begin, tl.minimum(begin + split_len, end), BLOCK_N):
        key_offsets, key_mask, value_offsets, value_mask = kv_offsets(
            block_table, kv_head, start, window_start, end, BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, BLOCK_N, BLOCK_D
        )
        k = tl.load(keys + key_offsets, mask=key_mask, other=0)
        v = tl.load(values + value_offsets, mask=value_mask, other=0)
        k_pos = (start + columns)[None, :]
        visible = (k_pos <= tl.minimum(q_pos, end - 1)) & (k_pos > q_pos - window)
        scores = tl.where(visible, log2_scores(dot(q, k, IEEE), scale, SOFTCAP)[0], NEG_INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
        acc = acc * alpha[:, None] + dot(probs.to(v.dtype), v, IEEE)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    store_rows(out + base * HEAD_DIM, out_rows * HEAD_DIM, mask, acc / row_sum[:, None], HEAD_DIM)
    if lse is not None:
        tl.store(lse + base + out_rows, row_max + tl.log2(row_sum), mask=mask)


@triton.jit(do_not_specialize=["splits"])
def reduce_splits_kernel(
    parts: tensor, lse: tensor, splits: tensor, out: tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    """Merges the splits' outputs for one head of one token, weighted by their log-sum-exps."""
    head, split_ids, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    part_rows, mask = head * splits + split_ids, split_ids < splits
    part_lse = tl.load(lse + part_rows, mask=mask, other=NEG_INF)
    weights = tl.exp2(part_lse - tl.max(part_lse))
    acc = tl.sum(load_rows(parts, part_rows * HEAD_DIM, part_lse > NEG_INF, HEAD_DIM, BLOCK_D) * weights[:, None], 0)
    tl.store(out + head * HEAD_DIM + dims, acc / tl.sum(weights), mask=dims < HEAD_DIM)
