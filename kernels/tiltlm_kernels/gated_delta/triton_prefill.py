"""The Triton kernels for the chunked form of the gated delta rule.

For a chunk that starts from the state S, with `from_start` and `to_end` the decays between each token and its edges:

    deltas = solve @ (v - from_start * (k @ S))
    o = from_start * (q @ S) + scores @ deltas
    S = from_start[-1] * S + k.T @ (to_end * deltas)

The first two kernels compute all that does not depend on S, for all chunks at once. The scan then takes a segment's
chunks in order. They share `qkv` [T, CHANNELS], in which o overwrites v, and `terms`: each token's row of `solve` and
of `scores` [T, Hv, CHUNK], and `from_start` and `to_end` [T, Hv]. The decays, S and all sums are float32, and the
operands of a dot product have x's dtype.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_common import dot, load_rows, store_rows
from tiltlm_kernels.gated_delta.triton_common import (
    find_state,
    gated_norm,
    head_parts,
    l2_norm,
    load_gates,
    load_inputs,
    load_window,
    silu,
    store_history,
)

LOG2_CHUNK = tl.constexpr(5)
CHUNK = tl.constexpr(1 << LOG2_CHUNK.value)  # tokens. With 64, the inverse would take more work than the scan
SEARCH_BLOCK = tl.constexpr(128)  # segments
NORM_ROWS = tl.constexpr(16)  # (token, value head) pairs of a program


@triton.jit
def find_chunk(segments: tensor, num_segments: tensor) -> tuple[tensor, tensor]:
    """For this program's chunk: its segment, which is `num_segments` past the last chunk, and its offset in that."""
    segment, skipped, total = 0, 0, 0
    for start in range(0, num_segments, SEARCH_BLOCK):
        ids = start + tl.arange(0, SEARCH_BLOCK)
        counts = tl.cdiv(tl.load(segments + 4 * ids + 1, mask=ids < num_segments, other=0).to(tl.int32), CHUNK)
        before = (total + tl.cumsum(counts, 0) <= tl.program_id(0)) & (ids < num_segments)
        segment += tl.sum(before.to(tl.int32))
        skipped += tl.sum(tl.where(before, counts, 0))
        total += tl.sum(counts)
    return segment, (tl.program_id(0) - skipped) * CHUNK


@triton.jit(do_not_specialize=["index_stride", "num_segments"], do_not_specialize_on_alignment=["indices", "segments"])
def delta_conv_kernel(
    x: tensor,
    x_stride: tensor,
    states: tensor,
    state_stride: tensor,
    indices: tensor,
    index_stride: tensor,
    segments: tensor,
    num_segments: tensor,
    weight: tensor,
    qkv: tensor,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # of the convolution
    BLOCK: tl.constexpr,  # the larger of K_DIM and V_DIM, rounded up to a power of two
) -> None:
    """One program takes the convolution, SiLU and norm of one chunk, for one head of q, k or v."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    segment, start = find_chunk(segments, num_segments)
    if segment == num_segments:
        return
    segments += 4 * segment
    first, length, source = tl.load(segments), tl.load(segments + 1), tl.load(segments + 2)
    index, lanes, dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    kind = tl.minimum(index // K_HEADS, 2)  # q, k or v
    head = tl.where(kind == 2, index - 2 * K_HEADS, index % K_HEADS * (V_HEADS // K_HEADS))  # has the history
    column = tl.where(kind == 2, 2 * K_HEADS * K_DIM + head * V_DIM, index * K_DIM)
    size, mask = tl.where(kind == 2, V_DIM, K_DIM), start + lanes < length

    history = find_state((states, state_stride, indices, index_stride), source, head) + K_DIM * V_DIM
    conv = x + first * x_stride, x_stride, history, 2 * K_DIM + V_DIM, tl.where(source >= 0, WIDTH - 1, 0)
    sums = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in range(WIDTH):
        inputs = load_inputs(conv, (column, kind * K_DIM, size), start + lanes + tap - WIDTH + 1, mask, WIDTH, BLOCK)
        sums += inputs * tl.load(weight + tap * CHANNELS + column + dims, mask=dims < size, other=0)
    out = silu(sums)
    if kind < 2:
        out = l2_norm(out) * tl.where(kind == 0, K_DIM**-0.5, 1.0)
    qkv += (first + start) * CHANNELS + column
    tl.store(qkv + lanes[:, None] * CHANNELS + dims, out, mask=mask[:, None] & (dims < size))


@triton.jit
def invert_unit_lower(lower: tensor, IEEE: tl.constexpr) -> tensor:
    """Returns the inverse of I plus the strictly lower triangle of `lower`, by joining ever larger diagonal blocks.

    Each intermediate is part of the true inverse, so it is small. The powers in a Neumann series reach 1e8 when keys
    repeat, and their sum then has no correct digit.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    PRECISION: tl.constexpr = "ieee" if IEEE else "tf32x3"
    inverse = tl.where(rows == columns, 1.0, tl.where((rows > columns) & (rows ^ columns == 1), -lower, 0.0))
    for level in range(1, LOG2_CHUNK):
        corners = tl.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["num_segments"], do_not_specialize_on_alignment=["segments"])
def delta_solve_kernel(
    x: tensor,
    x_stride: tensor,
    segments: tensor,
    num_segments: tensor,
    A_log: tensor,
    dt_bias: tensor,
    qkv: tensor,
    terms: tl.tuple,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    """One program computes the `terms` of one chunk and one value head."""
    IEEE: tl.constexpr = x.dtype.element_ty == tl.float32
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    segment, start = find_chunk(segments, num_segments)
    if segment == num_segments:
        return
    head, lanes = tl.program_id(1), tl.arange(0, CHUNK)
    first, mask = tl.load(segments + 4 * segment) + start, start + lanes < tl.load(segments + 4 * segment + 1)
    rows, columns = lanes[:, None], lanes[None, :]
    q_part, k_part, _ = head_parts(head, K_HEADS, V_HEADS, K_DIM, V_DIM)
    kk, qk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for dim in range(0, K_DIM, CHUNK):  # in square tiles, since whole float32 operands would spill
        tile = qkv + first * CHANNELS + dim + (rows * CHANNELS + columns)
        tile_mask = mask[:, None] & (dim + columns < K_DIM)
        q, k = tl.load(tile + q_part[0], mask=tile_mask, other=0), tl.load(tile + k_part[0], mask=tile_mask, other=0)
        kk, qk = kk + dot(k, tl.trans(k), IEEE), qk + dot(q, tl.trans(k), IEEE)

    b = x + (first + lanes) * x_stride + CHANNELS + V_HEADS * V_DIM + head
    g, beta = load_gates(b, mask, A_log + head, dt_bias + head, V_HEADS)
    # decay[i, j] is from token j to token i. It sums just those g, since a difference of two long sums loses digits.
    between = tl.where(rows > columns, g[:, None], 0.0)
    decay = tl.where(rows >= columns, tl.exp(tl.cumsum(between, 0)), 0.0)
    all_solve, all_scores, all_from_start, all_to_end = terms
    pair, pairs = first * V_HEADS + head, lanes * V_HEADS
    tl.store(all_from_start + pair + pairs, tl.exp(tl.cumsum(g, 0)), mask=mask)
    tl.store(all_to_end + pair + pairs, tl.exp(tl.sum(between, 0)), mask=mask)
    store_rows(all_scores + pair * CHUNK, pairs * CHUNK, mask, qk * decay, CHUNK)
    solve = invert_unit_lower(beta[:, None] * kk * decay, IEEE) * beta[None, :]
    store_rows(all_solve + pair * CHUNK, pairs * CHUNK, mask, solve, CHUNK)


@triton.jit(do_not_specialize=["index_stride"], do_not_specialize_on_alignment=["indices", "segments"])
def delta_scan_kernel(
    x: tensor,
    x_stride: tensor,
    states: tensor,
    state_stride: tensor,
    indices: tensor,
    index_stride: tensor,
    segments: tensor,
    qkv: tensor,
    terms: tl.tuple,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,  # WIDTH, rounded up to a power of two
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr,  # the state's columns in one program
) -> None:
    """One program takes some columns of one value head's state through one segment. Columns are independent."""
    IEEE: tl.constexpr = x.dtype.element_ty == tl.float32
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    segments += 4 * tl.program_id(0)
    first, length = tl.load(segments), tl.load(segments + 1).to(tl.int32)
    source, target = tl.load(segments + 2), tl.load(segments + 3)
    head, lanes, cache = tl.program_id(1), tl.arange(0, CHUNK), (states, state_stride, indices, index_stride)
    k_dims, v_dims = tl.arange(0, BLOCK_K)[None, :], tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    q_part, k_part, v_part = head_parts(head, K_HEADS, V_HEADS, K_DIM, V_DIM)
    all_solve, all_scores, all_from_start, all_to_end = terms
    old, new = find_state(cache, source, head), find_state(cache, target, head)
    state_offsets, state_mask = k_dims * V_DIM + v_dims, (k_dims < K_DIM) & (v_dims < V_DIM)
    # S, v and the deltas are transposed, so that the warps divide the tokens, and none repeats another's work.
    S = tl.load(old + state_offsets, mask=state_mask & (k_dims < tl.where(source >= 0, K_DIM, 0)), other=0)

    for start in range(0, length, CHUNK):
        chunk, pair = qkv + (first + start) * CHANNELS, (first + start) * V_HEADS + head
        mask, pairs = start + lanes < length, lanes * V_HEADS
        from_start = tl.load(all_from_start + pair + pairs, mask=mask, other=0)[None, :]
        to_end = tl.load(all_to_end + pair + pairs, mask=mask, other=0)[None, :]
        whole_decay = tl.load(all_from_start + pair + (tl.minimum(length - start, CHUNK) - 1) * V_HEADS)
        values, v_mask = chunk + v_part[0] + (lanes[None, :] * CHANNELS + v_dims), mask[None, :] & (v_dims < V_DIM)
        q = load_rows(chunk + q_part[0], lanes * CHANNELS, mask, K_DIM, BLOCK_K)
        k = load_rows(chunk + k_part[0], lanes * CHANNELS, mask, K_DIM, BLOCK_K)
        v = tl.load(values, mask=v_mask, other=0).to(tl.float32)

        o = from_start * dot(S.to(q.dtype), tl.trans(q), IEEE)
        errors = v - from_start * dot(S.to(k.dtype), tl.trans(k), IEEE)
        solve = load_rows(all_solve + pair * CHUNK, pairs * CHUNK, mask, CHUNK, CHUNK)
        deltas = dot(errors.to(k.dtype), tl.trans(solve), IEEE)
        scores = load_rows(all_scores + pair * CHUNK, pairs * CHUNK, mask, CHUNK, CHUNK)
        tl.store(values, o + dot(deltas.to(k.dtype), tl.trans(scores), IEEE), mask=v_mask)
        S = whole_decay * S + dot((to_end * deltas).to(k.dtype), k, IEEE)

    if target >= 0:
        tl.debug_barrier()  # the target may be the source, which other threads may not yet have read
        tl.store(new + state_offsets, S, mask=state_mask)
        if tl.program_id(2) == 0:
            stride = 2 * K_DIM + V_DIM
            conv = x + first * x_stride, x_stride, old + K_DIM * V_DIM, stride, tl.where(source >= 0, WIDTH - 1, 0)
            q_window = load_window(conv, q_part, length - 1, WIDTH, BLOCK_W, BLOCK_K)
            k_window = load_window(conv, k_part, length - 1, WIDTH, BLOCK_W, BLOCK_K)
            v_window = load_window(conv, v_part, length - 1, WIDTH, BLOCK_W, BLOCK_V)
            tl.debug_barrier()
            store_history(q_window, q_part, new + K_DIM * V_DIM, stride, WIDTH)
            store_history(k_window, k_part, new + K_DIM * V_DIM, stride, WIDTH)
            store_history(v_window, v_part, new + K_DIM * V_DIM, stride, WIDTH)


@triton.jit(do_not_specialize=["first", "num_tokens"])
def delta_norm_kernel(
    x: tensor,
    x_stride: tensor,
    first: tensor,  # the first token that is not a decode token
    num_tokens: tensor,
    weight: tensor,
    eps: tensor,
    qkv: tensor,
    out: tensor,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program takes the gated RMSNorm of some of the scan's outputs."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    pairs = first * V_HEADS + tl.program_id(0) * NORM_ROWS + tl.arange(0, NORM_ROWS)
    tokens, columns, mask = (pairs // V_HEADS).to(tl.int64), pairs % V_HEADS * V_DIM, pairs < num_tokens * V_HEADS
    o = load_rows(qkv + 2 * K_HEADS * K_DIM, tokens * CHANNELS + columns, mask, V_DIM, BLOCK_V).to(tl.float32)
    z = load_rows(x + CHANNELS, tokens * x_stride + columns, mask, V_DIM, BLOCK_V)
    store_rows(out, pairs.to(tl.int64) * V_DIM, mask, gated_norm(o, z, weight, eps, V_DIM), V_DIM)
