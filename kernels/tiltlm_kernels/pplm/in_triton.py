"""PPLM's attention and its step in Triton, on pages where they lie. Both the steered and the clean cache are paged."""

from collections.abc import Callable

import torch
from torch import Tensor

from tiltlm_kernels.attention import SMALLEST_DOT, Scoring, Tokens
from tiltlm_kernels.attention.in_triton import NO_WINDOW, attend, sizes
from tiltlm_kernels.backends import launch, power_of_two
from tiltlm_kernels.pplm import PagedStep
from tiltlm_kernels.pplm.triton_back import attention_back_kernel, step_kernel


def traced_attention(
    q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, scoring: Scoring, step: PagedStep | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`attend` for tried tokens. The way back gives the gradients of q, k and v side by side, and takes the step."""
    assert tokens.tried
    out, masses = attend(q, keys, values, tokens, scoring)
    (count, heads, dim), kv_heads = q.shape, keys.shape[1]
    grid, queries = (count, kv_heads), max(power_of_two(heads // kv_heads), SMALLEST_DOT)
    shape = sizes(q, keys) | {
        "QUERIES": queries,
        "EXACT": q.dtype == torch.float32,
        "CAP": scoring.cap,
        "num_warps": 8,
        "num_stages": 1,
        "maxnreg": 255,
    }
    pages = keys, values, tokens.table, tokens.table.stride(0), tokens.rows, tokens.positions
    reach = float(scoring.scale), scoring.window or NO_WINDOW

    def back(grad: Tensor) -> Tensor:
        forward, grads = (q, out, masses, grad), grad.new_empty(count, heads + 2 * kv_heads, dim)
        stepping = (*step, step.norms.new_empty(count, kv_heads + 1)) if step else (None, None, None)
        launch(attention_back_kernel, grid, q, forward, *pages, tokens.tried, *reach, grads, *stepping, **shape)
        if step:
            launch(step_kernel, grid, q, forward, *pages, *reach, *stepping, **shape, PARTS=power_of_two(kv_heads))
        return grads

    return out, back
