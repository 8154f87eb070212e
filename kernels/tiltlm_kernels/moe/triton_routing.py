"""Triton kernels that choose each token's experts, and sort the rows by expert."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.layers.triton_norm import load_f32


@triton.jit(do_not_specialize=["num_tokens"])
def route_kernel(
    logits: tensor,
    scales: tensor,  # or None
    weights: tensor,
    experts: tensor,
    num_tokens: tensor,
    STRIDE: tl.constexpr,  # of the logits' rows
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens of a program
    BLOCK_E: tl.constexpr,  # EXPERTS, rounded up to a power of two
) -> None:
    """Stores each token's top k experts, and their softmax weights."""
    token = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    mask = (token < num_tokens) & (expert < EXPERTS)
    scores = tl.where(expert < EXPERTS, load_f32(logits + token * STRIDE + expert, mask), -float("inf"))
    keys = tl.where(scores == scores, scores, -float("inf"))  # with no NaN, each round finds an expert
    rank = tl.full((BLOCK_M, BLOCK_E), TOP_K, tl.int32)  # TOP_K until it is chosen
    for k in range(TOP_K):
        best = tl.max(tl.where(rank == TOP_K, keys, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where((rank == TOP_K) & (keys == best), expert, BLOCK_E), 1, keep_dims=True)
        rank = tl.where(expert == first, k, rank)
    probs = tl.exp(scores - tl.max(keys, 1, keep_dims=True))
    probs /= tl.sum(probs, 1, keep_dims=True)
    if RENORMALISE:
        probs /= tl.sum(tl.where(rank < TOP_K, probs, 0.0), 1, keep_dims=True)
    if scales is not None:
        probs *= load_f32(scales + expert, expert < EXPERTS)
    tl.store(weights + token * TOP_K + rank, probs, mask=mask & (rank < TOP_K))
    tl.store(experts + token * TOP_K + rank, expert, mask=mask & (rank < TOP_K))


@triton.jit(do_not_specialize=["num_rows"])
def sort_rows_kernel(
    experts: tensor,
    rows: tensor,
    tokens: tensor,
    starts: tensor,
    num_rows: tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Places one expert's rows. It counts those of the lower experts itself, so that no program waits for another."""
    expert, lower = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_rows, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        lower += (tl.load(experts + choice, mask=choice < num_rows, other=expert) < expert).to(tl.int32)
    end = tl.sum(lower)
    if expert == 0:
        tl.store(starts, 0)
    for first in range(0, num_rows, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        matches = tl.load(experts + choice, mask=choice < num_rows, other=-1) == expert
        row = end + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(rows + choice, row, mask=matches)
        tl.store(tokens + row, choice // TOP_K, mask=matches)
        end += tl.sum(matches.to(tl.int32))
    tl.store(starts + expert + 1, end)
