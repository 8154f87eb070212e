"""The backward pass of paged attention in Triton, and PPLM's update of the KV cache.

A program takes one KV head of one token. The cache's gradient exists only as tiles in registers: once for its norm,
and once more for the update.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels import attention
from tiltlm_kernels.attention.triton_common import dot, kv_offsets, load_rows, log2_scores, store_rows
from tiltlm_kernels.layers.triton_norm import load_f32
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX

BLOCK_N = tl.constexpr(16)  # keys of one iteration
MAX_SLICE = tl.constexpr(128)  # of a head, in one dot product. A wider one would spill
NORM_EPS = tl.constexpr(attention.NORM_EPS)
NUM_SETTINGS = tl.constexpr(6)  # of a row; see CacheUpdate
NOT_SPECIALISED = {
    "do_not_specialize": ["max_blocks", "window", "draft_len"],
    "do_not_specialize_on_alignment": ["rows", "positions", "norms"],
}


@triton.jit(**NOT_SPECIALISED)
def attention_backward_kernel(
    saved: tl.tuple,  # qkv, the output, its log-sum-exps, and its gradient
    keys: tensor,
    values: tensor,
    block_tables: tensor,
    max_blocks: tensor,
    rows: tensor,
    positions: tensor,
    draft_len: tensor,
    scale: tensor,
    window: tensor,
    grads: tensor,  # receives dq, dk and dv, in qkv's shape
    settings: tensor,  # [T, NUM_SETTINGS]: PPLM's step and window; this and the next two are None without an update
    norms: tensor,  # [rows]: the gradient's norm in PPLM's previous iteration
    squares: tensor,  # [T, KV_HEADS + 1]: receives each head's part of the squared norm, and its lower bound
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,  # elements from one cache block to the next
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IEEE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Computes dq, dk and dv for one uncached (draft) token and KV head, and the squared norm of PPLM's KV gradient."""
    SLICE: tl.constexpr = min(BLOCK_D, MAX_SLICE)
    token, kv_head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_M)
    draft_index, columns = tl.program_id(0) % draft_len, tl.arange(0, BLOCK_N)  # index among its row's drafts
    row, position = tl.load(rows + token), tl.load(positions + token).to(tl.int32)
    start = (token * (GROUP_SIZE + 2) + GROUP_SIZE) * (KV_HEADS * HEAD_DIM) + kv_head * HEAD_DIM  # its key's offset
    stride, dims = KV_HEADS * HEAD_DIM, tl.arange(0, BLOCK_D)

    # dk and dv are sums over the token itself and the later draft tokens of its sequence.
    dk, dv = tl.zeros((BLOCK_D,), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for later in range(tl.minimum(draft_len - draft_index, window)):
        later_query = _load_query(saved, token + later, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_M)
        prob, draft_dqk, key = _draft_key_grads(later_query, saved[0] + start, stride, scale, HEAD_DIM, SOFTCAP)
        dk += tl.sum(draft_dqk * later_query[0], 0)
        dv += tl.sum(prob * later_query[1], 0)
    tl.store(grads + start + dims, dk, mask=dims < HEAD_DIM)
    tl.store(grads + start + stride + dims, dv, mask=dims < HEAD_DIM)

    query = _load_query(saved, token, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_M)
    pointers = _query_pointers(saved, token, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_M)
    dq = tl.zeros((BLOCK_D, BLOCK_M), tl.float32)  # transposed, since the warps divide a product by its rows
    if settings is not None:  # the squared norm of a sum of outer products needs only their factors' Gram matrices
        q_gram, dout_gram = tl.zeros((BLOCK_M, BLOCK_M), tl.float32), tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
        for dim in range(0, HEAD_DIM, SLICE):
            q, dout = _query_slice(pointers, dim, HEAD_DIM, SLICE)
            q_gram, dout_gram = q_gram + dot(q, tl.trans(q), True), dout_gram + dot(dout, tl.trans(dout), True)
    square = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    window_start, end = tl.maximum(position - window + 1, 0), position - draft_index
    for first in range(window_start // BLOCK_N * BLOCK_N, end, BLOCK_N):
        table = block_tables + row * max_blocks
        offsets = kv_offsets(
            table, kv_head, first, window_start, end, BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, BLOCK_N, SLICE
        )
        tile = keys, values, offsets, first + columns < end
        visible = (first + columns >= window_start) & (first + columns < end)
        probs, dqk = _probs_and_grads(query, pointers, tile, visible, scale, HEAD_DIM, BLOCK_SIZE, IEEE, SOFTCAP)
        whole = kv_offsets(
            table, kv_head, first, window_start, end, BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, BLOCK_N, BLOCK_D
        )
        dq += dot(_load_kv(keys, values, whole, first + columns < end)[0], tl.trans(dqk), IEEE)
        if settings is not None:
            update_mask = _update_mask(settings + token * NUM_SETTINGS, first + columns)[None, :]
            unmasked = dqk * dot(q_gram, dqk, IEEE) + probs * dot(dout_gram, probs, IEEE)
            square += unmasked * update_mask * update_mask
    query = _load_query(saved, token, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_M)  # again, to free registers
    dq = tl.trans(dq)
    for earlier in range(tl.minimum(draft_index + 1, window)):
        key_ptr = saved[0] + start - earlier * (GROUP_SIZE + 2) * stride
        prob, draft_dqk, key = _draft_key_grads(query, key_ptr, stride, scale, HEAD_DIM, SOFTCAP)
        dq += draft_dqk * key
    dq_starts = (token * (GROUP_SIZE + 2) * KV_HEADS + kv_head * GROUP_SIZE + lanes) * HEAD_DIM
    store_rows(grads, dq_starts, lanes < GROUP_SIZE, dq, HEAD_DIM)
    if settings is not None:
        tl.store(squares + token * (KV_HEADS + 1) + kv_head, tl.maximum(tl.sum(square), 0.0))
        if kv_head == 0:  # copied now, since the update overwrites `norms` while its other programs run
            keeps_max_norm = tl.load(settings + token * NUM_SETTINGS + 2)  # 1 if the norm may not fall, else 0
            floor = tl.load(norms + row) * keeps_max_norm
            tl.store(squares + token * (KV_HEADS + 1) + KV_HEADS, floor)


@triton.jit(**NOT_SPECIALISED)
def cache_update_kernel(
    saved: tl.tuple,
    keys: tensor,
    values: tensor,
    block_tables: tensor,
    max_blocks: tensor,
    rows: tensor,
    positions: tensor,
    scale: tensor,
    window: tensor,
    settings: tensor,  # [T, 6]: step size, gamma, whether the norm is a running maximum, mask start, length and ramp
    norms: tensor,  # receives each row's gradient norm
    squares: tensor,  # from the backward kernel: each head's part of the squared norm, and then the norm's floor
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,  # elements from one cache block to the next
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IEEE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_H: tl.constexpr,  # KV_HEADS, rounded up to a power of two
) -> None:
    """Recomputes one KV head's cache gradient tile by tile, and subtracts it, masked and normalised, from the cache."""
    SLICE: tl.constexpr = min(BLOCK_D, MAX_SLICE)
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    heads = tl.arange(0, BLOCK_H)
    columns = tl.arange(0, BLOCK_N)
    row, end, params = tl.load(rows + token), tl.load(positions + token).to(tl.int32), settings + token * NUM_SETTINGS
    squares += token * (KV_HEADS + 1)
    norm = tl.sqrt(tl.sum(tl.load(squares + heads, mask=heads < KV_HEADS, other=0))) + NORM_EPS
    norm = tl.maximum(norm, tl.load(squares + KV_HEADS))
    if kv_head == 0:
        tl.store(norms + row, norm)
    # step_size / norm ** gamma, kept finite so that a gradient of zero moves nothing.
    step = tl.minimum(tl.load(params) * tl.exp2(-tl.load(params + 1) * tl.log2(norm)), FLOAT_MAX)

    query = _load_query(saved, token, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_M)
    pointers = _query_pointers(saved, token, GROUP_SIZE, KV_HEADS, HEAD_DIM, BLOCK_M)
    window_start = tl.maximum(end - window + 1, 0)
    mask_start = tl.load(params + 3).to(tl.int32)
    last = tl.minimum(mask_start + tl.load(params + 4).to(tl.int32), end)
    for start in range(tl.maximum(mask_start, window_start) // BLOCK_N * BLOCK_N, last, BLOCK_N):
        table = block_tables + row * max_blocks
        offsets = kv_offsets(
            table, kv_head, start, window_start, end, BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, BLOCK_N, SLICE
        )
        tile = keys, values, offsets, start + columns < end
        visible = (start + columns >= window_start) & (start + columns < end)
        probs, dqk = _probs_and_grads(query, pointers, tile, visible, scale, HEAD_DIM, BLOCK_SIZE, IEEE, SOFTCAP)
        update_mask = _update_mask(params, start + columns)[None, :]
        for dim in range(0, HEAD_DIM, SLICE):
            q, dout = _query_slice(pointers, dim, HEAD_DIM, SLICE)
            part = _slice_offsets(offsets, dim, HEAD_DIM, BLOCK_SIZE)
            k, v = _load_kv(keys, values, part, tile[3])
            tl.store(keys + part[0], k - step * dot(tl.trans(q), dqk * update_mask, IEEE), mask=part[1])
            tl.store(values + part[2], v - step * dot(tl.trans(probs * update_mask), dout, IEEE), mask=part[3])


@triton.jit
def _query_pointers(
    saved: tl.tuple,
    token: tensor,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Returns where each query head's q and output gradient start, and which heads are not padding: [BLOCK_M, 1]."""
    lanes = tl.arange(0, BLOCK_M)[:, None]
    starts, width = (tl.program_id(1) * GROUP_SIZE + lanes) * HEAD_DIM, token * (KV_HEADS * HEAD_DIM)
    return saved[0] + width * (GROUP_SIZE + 2) + starts, saved[3] + width * GROUP_SIZE + starts, lanes < GROUP_SIZE


@triton.jit
def _query_slice(pointers: tl.tuple, dim: tensor, HEAD_DIM: tl.constexpr, SLICE: tl.constexpr) -> tuple[tensor, tensor]:
    """Loads q and the output's gradient, from `dim` on."""
    dims = dim + tl.arange(0, SLICE)[None, :]
    mask = pointers[2] & (dims < HEAD_DIM)
    return load_f32(pointers[0] + dims, mask), load_f32(pointers[1] + dims, mask)


@triton.jit
def _slice_offsets(
    offsets: tl.tuple, dim: tensor, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Moves the `kv_offsets` of a head's first slice to the slice that starts at `dim`."""
    inside = dim + tl.arange(0, offsets[0].shape[0]) < HEAD_DIM
    return offsets[0] + dim * BLOCK_SIZE, offsets[1] & inside[:, None], offsets[2] + dim, offsets[3] & inside[None, :]


@triton.jit
def _load_query(
    saved: tl.tuple,
    token: tensor,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns q, the output's gradient, the log-sum-exp and delta = dout . out for each query head. Padding is 0."""
    qkv, out, lse, grad = saved
    heads, mask = tl.program_id(1) * GROUP_SIZE + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < GROUP_SIZE
    out_rows = token * (GROUP_SIZE * KV_HEADS) + heads
    q_rows = token * ((GROUP_SIZE + 2) * KV_HEADS) + heads
    q = load_rows(qkv, q_rows * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(tl.float32)
    dout = load_rows(grad, out_rows * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(tl.float32)
    delta = tl.sum(dout * load_rows(out, out_rows * HEAD_DIM, mask, HEAD_DIM, BLOCK_D).to(tl.float32), 1)
    return q, dout, tl.load(lse + out_rows, mask=mask, other=0), delta


@triton.jit
def _draft_key_grads(
    query: tl.tuple, key_ptr: tensor, stride: tensor, scale: tensor, HEAD_DIM: tl.constexpr, SOFTCAP: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """Returns the attention probability, the gradient of q . k, and k, for one uncached key. v is `stride` after k."""
    q, dout, row_lse, delta = query
    dims = tl.arange(0, q.shape[1])[None, :]
    k, v = load_f32(key_ptr + dims, dims < HEAD_DIM), load_f32(key_ptr + stride + dims, dims < HEAD_DIM)
    score, derivative = log2_scores(tl.sum(q * k, 1), scale, SOFTCAP)
    prob = tl.exp2(score - row_lse)
    return prob[:, None], (prob * (tl.sum(dout * v, 1) - delta) * derivative)[:, None], k


@triton.jit
def _load_kv(keys: tensor, values: tensor, offsets: tl.tuple, valid: tensor) -> tuple[tensor, tensor]:
    """Loads a tile of cached keys and values in float32, from the result of `kv_offsets`. Invalid keys are 0."""
    k = tl.load(keys + offsets[0], mask=offsets[1], other=0).to(tl.float32)
    return tl.where(valid[None, :], k, 0.0), tl.load(values + offsets[2], mask=offsets[3], other=0).to(tl.float32)


@triton.jit
def _probs_and_grads(
    query: tl.tuple,
    pointers: tl.tuple,
    tile: tl.tuple,  # the arguments of `_load_kv`, for a head's first slice
    visible: tensor,
    scale: tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    IEEE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tensor, tensor]:
    """Returns the attention probabilities and the gradient of q . k, each [BLOCK_M, BLOCK_N]."""
    row_lse, delta = query[2], query[3]
    keys, values, offsets, valid = tile
    SLICE: tl.constexpr = offsets[0].shape[0]
    qk, dprobs = tl.zeros((delta.shape[0], BLOCK_N), tl.float32), tl.zeros((delta.shape[0], BLOCK_N), tl.float32)
    for dim in range(0, HEAD_DIM, SLICE):
        q, dout = _query_slice(pointers, dim, HEAD_DIM, SLICE)
        k, v = _load_kv(keys, values, _slice_offsets(offsets, dim, HEAD_DIM, BLOCK_SIZE), valid)
        qk, dprobs = qk + dot(q, k, IEEE), dprobs + dot(dout, tl.trans(v), IEEE)
    scores, derivative = log2_scores(qk, scale, SOFTCAP)
    probs = tl.where(visible[None, :], tl.exp2(scores - row_lse[:, None]), 0.0)
    return probs, probs * (dprobs - delta[:, None]) * derivative


@triton.jit
def _update_mask(settings: tensor, positions: tensor) -> tensor:
    """Returns PPLM's gradient mask: 0 outside a window, else 1 or a ramp. `settings[3:6]` is (start, length, ramps)."""
    ranks, length = positions.to(tl.float32) + 1 - tl.load(settings + 3), tl.load(settings + 4)
    weights = tl.where(tl.load(settings + 5) > 0, ranks / tl.maximum(length, 1.0), 1.0)
    return tl.where((ranks > 0) & (ranks <= length), weights, 0.0)
