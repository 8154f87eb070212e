"""Times prefill attention with each of several tile sizes, so that `prefill_config` can be tuned for a card."""

import functools
import itertools
from unittest import mock

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from tiltlm.bench.lower_bounds import as_cuda_graph
from tiltlm.bench.timing import median_seconds
from tiltlm_engine.base.config import choose_dtype
from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, LayerCache, in_triton
from tiltlm_kernels.attention.triton_tiles import KernelConfig, prefill_config
from tiltlm_kernels.backends import cdiv, flatten_ranges, gpu_limits, launch

GROUP_SIZE = 4
CONFIGS = [KernelConfig(m, n, m // 16, stages) for m, n, stages in itertools.product((128, 64), (64, 32, 128), (3, 5))]
MAX_ERROR = 0.02  # against the default's output, relative to its norm


class TooLarge(Exception):
    """Raised in place of `OutOfResources`, which attention would answer by taking a smaller tile."""


def strict_launch(*arguments, **options):
    try:
        launch(*arguments, **options)
    except OutOfResources as error:
        raise TooLarge from error


def attention_call(rows, context, query_len, kv_heads, dim, dtype, device):
    """Returns a function that attends the last `query_len` tokens of each row's context, in shuffled blocks."""
    random, width = functools.partial(torch.randn, dtype=dtype, device=device), cdiv(context, BLOCK_SIZE)
    cache = LayerCache(random(rows * width, kv_heads, dim, BLOCK_SIZE), random(rows * width, kv_heads, BLOCK_SIZE, dim))
    qkv = random(rows * query_len, (GROUP_SIZE + 2) * kv_heads, dim).split([GROUP_SIZE * kv_heads, *[kv_heads] * 2], 1)
    slots, offsets = flatten_ranges(query_lens := np.full(rows, query_len))
    arrays = slots, offsets + context - query_len, in_triton.query_tiles(query_lens, 0, GROUP_SIZE, dim, dtype)
    slots, positions, tiles = (torch.from_numpy(x).to(device) for x in arrays)
    tables = torch.randperm(rows * width, device=device).view(rows, width)
    attention = in_triton.PagedAttention(AttentionMetadata(tables, slots, positions, None, 0, tiles))
    return functools.partial(attention.forward, *qkv, cache, AttentionParams(dim**-0.5), None)


@torch.inference_mode()
def sweep(sizes, device, log):
    """Times a whole prompt, the last chunk of a long one, and short queries as in speculation. The default is first."""
    dtype, (prompt, long_prompt) = choose_dtype(None, device), sizes.long_prompts
    shapes = {"prompt": (1, prompt, prompt), "chunk": (1, long_prompt, prompt), "short": (sizes.rows[1], prompt, 5)}
    for kv_heads, dim in sizes.tile_heads:
        calls = {name: attention_call(*shape, kv_heads, dim, dtype, device) for name, shape in shapes.items()}
        default = prefill_config(GROUP_SIZE, dim, dtype, gpu_limits(device), drafts=False)
        expected = calls["chunk"]().float()
        for config in dict.fromkeys([default, *CONFIGS[: sizes.tile_configs]]):
            result = {"dim": dim, **config._asdict(), "is_default": config == default}
            with mock.patch.multiple(in_triton, prefill_config=mock.Mock(return_value=config), launch=strict_launch):
                try:
                    error = float((calls["chunk"]() - expected).norm() / expected.norm())
                except TooLarge:
                    log.write(too_large=[result])
                    continue
                for name, call in calls.items():
                    result[f"{name}_ms"] = 1e3 * median_seconds(as_cuda_graph(call, device), device, rounds=3, calls=2)
            log.write(tiles=[result], failed=[] if error <= MAX_ERROR else [result | {"error": error}])
