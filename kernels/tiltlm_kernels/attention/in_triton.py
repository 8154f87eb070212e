"""Decode attention in Triton: a program for each row and head. Its launch does not depend on the rows' lengths."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import attention
from tiltlm_kernels.backends import launching_on
from tiltlm_kernels.sampling.bias import dense_rows
from tiltlm_kernels.sampling.triton_scores import NEG_INF
from tiltlm_kernels.transfer import upload

PAGE = tl.constexpr(attention.PAGE)
PAGES_AT_ONCE = tl.constexpr(4)
NO_WINDOW = 1 << 30


class Attention:
    def __init__(self, table: Tensor, positions: Tensor, keys: Tensor, heads: int) -> None:
        self._table, self._positions = (upload(part, keys.device).contiguous() for part in (table, positions))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        (rows, heads, head_dim), out = q.shape, torch.empty(q.shape, dtype=q.dtype, device=q.device)
        newest = tuple(dense_rows(part.flatten(1)) for part in (q, k, v))
        with launching_on(q.device):
            attention_kernel[rows, heads](
                newest,
                tuple(part.stride(0) for part in newest),
                (keys, values, self._table, self._positions),
                out,
                self._table.shape[1],
                scale,
                window or NO_WINDOW,
                SHARING=heads // k.shape[1],
                DIM=head_dim,
                DIMS=triton.next_power_of_2(head_dim),
            )
        return out


@triton.jit(do_not_specialize=["width", "window"])
def attention_kernel(
    newest: tl.tuple,  # q, k and v
    strides: tl.tuple,  # of their rows
    cache: tl.tuple,
    out: tensor,
    width: tensor,
    scale: tensor,
    window: tensor,
    SHARING: tl.constexpr,  # query heads to a key head
    DIM: tl.constexpr,
    DIMS: tl.constexpr,  # DIM, rounded up to a power of two
) -> None:
    keys, values, table, positions = cache
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    kv_head, kv_heads, position = head // SHARING, heads // SHARING, tl.load(positions + row)
    dims, slots = tl.arange(0, DIMS), tl.arange(0, PAGE)
    real = dims < DIM
    query = tl.load(newest[0] + row * strides[0] + head * DIM + dims, mask=real, other=0).to(tl.float32) * scale
    key = tl.load(newest[1] + row * strides[1] + kv_head * DIM + dims, mask=real, other=0)
    value = tl.load(newest[2] + row * strides[2] + kv_head * DIM + dims, mask=real, other=0)

    # The softmax runs on from the token's own score, so no program needs what another stores.
    peak, mass, total = tl.sum(query * key.to(tl.float32)), tl.full((), 1, tl.float32), value.to(tl.float32)
    first = tl.maximum(position - window + 1, 0) // PAGE
    while first * PAGE < position:
        places = first + tl.arange(0, PAGES_AT_ONCE)
        held = places * PAGE < position
        blocks = (tl.load(table + row * width + places, mask=held, other=0) * kv_heads + kv_head) * (DIM * PAGE)
        blocks, held = blocks[:, None, None], held[:, None, None]
        at = blocks + dims[None, :, None] * PAGE + slots[None, None, :]
        cached = tl.load(keys + at, mask=held & real[None, :, None], other=0).to(tl.float32)
        distances = position - places[:, None] * PAGE - slots[None, :]
        scores = tl.where((distances > 0) & (distances < window), tl.sum(cached * query[None, :, None], 1), NEG_INF)
        higher = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        at = blocks + slots[None, :, None] * DIM + dims[None, None, :]
        cached = tl.load(values + at, mask=held & real[None, None, :], other=0).to(tl.float32)
        total = total * fade + tl.sum(tl.sum(cached * weights[:, :, None], 1), 0)
        peak, mass, first = higher, mass * fade + tl.sum(weights), first + PAGES_AT_ONCE
    tl.store(out + (row * heads + head) * DIM + dims, total / mass, mask=real)

    if (position >= 0) & (head % SHARING == 0):
        block = (tl.load(table + row * width + position // PAGE) * kv_heads + kv_head) * (DIM * PAGE)
        tl.store(keys + block + dims * PAGE + position % PAGE, key, mask=real)
        tl.store(values + block + position % PAGE * DIM + dims, value, mask=real)
