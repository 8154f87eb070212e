"""Attention over pages in Triton, for decoding, prefill and tried tokens alike. No launch depends on a row's length."""

from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tiltlm_kernels.attention import SMALLEST_DOT, Scoring, Tokens, queries_a_program
from tiltlm_kernels.attention.triton_attend import MOST_SPLITS, attention_kernel, join_kernel
from tiltlm_kernels.backends import launch, power_of_two

NO_WINDOW = 1 << 30
ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU


def attend(q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, scoring: Scoring) -> tuple[Tensor, Tensor | None]:
    """`q` [T, heads, D] is as `turned` gives it, with each token's k and v behind it. Gives q's shape.

    For tried tokens that are each taken alone, it also gives the log2 of each softmax's denominator.
    """
    (_, heads, dim), kv_heads, singles = q.shape, keys.shape[1], tokens.singles
    traced = tokens.tried and singles
    out, masses = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32) if traced else None
    shape = sizes(q, keys)

    def run(count: int, splits: int, tiles: Tensor | None, into: Tensor, logs: Tensor | None) -> None:
        queries = queries_a_program(heads // kv_heads, q.dtype, tiled=tiles is not None)
        # The sizes are the largest that spill no register on sm_80.
        heavy = keys.dtype == torch.float32 or dim > 128
        kernel = partial(
            launch,
            attention_kernel,
            (count, kv_heads, splits),
            q,
            *(q, keys, values, tokens.table, tokens.table.stride(0), tokens.rows, tokens.positions, tiles),
            *(tokens.tried, float(scoring.scale), scoring.window or NO_WINDOW, into, logs),
            **shape,
            CAP=scoring.cap,
            QUERIES=queries,
            num_warps=8 if heavy else 4,
            num_stages=2 if heavy else 5 if tiles is None else 3,  # reading the page table takes up half of them
            maxnreg=255,
        )
        try:
            kernel(COLUMNS=32 if heavy or (tiles is not None and dim > 64) else 64)
        except OutOfResources:  # raised before the launch, if the tile needs more shared memory than the card has
            kernel(COLUMNS=SMALLEST_DOT)

    if tokens.tiles is not None:
        run(len(tokens.tiles), 1, tokens.tiles, out, masses)
    splits = 1 if tokens.tried or not singles else min(ENOUGH_PROGRAMS // (singles * kv_heads), MOST_SPLITS.value)
    if splits > 1:
        parts, logs = (q.new_empty(singles * heads, splits, width, dtype=torch.float32) for width in (dim, 1))
        run(singles, splits, None, parts, logs)
        launch(join_kernel, (singles * heads,), q, parts, logs, splits, out, DIM=dim, DIMS=shape["DIMS"])
    elif singles:
        run(singles, 1, None, out, masses)
    return out, masses


def sizes(q: Tensor, keys: Tensor) -> dict[str, int]:
    (_, heads, dim), (_, kv_heads, _, page) = q.shape, keys.shape
    if q.stride() != ((heads + 2 * kv_heads) * dim, dim, 1) and len(q) > 1:
        raise ValueError("q must lie side by side with its k and v")
    dims = max(power_of_two(dim), SMALLEST_DOT)
    return {"GROUP": heads // kv_heads, "KV_HEADS": kv_heads, "DIM": dim, "PAGE": page, "DIMS": dims}
