"""The SiLU or the tanh GELU, perhaps as a gate, forward or backward."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.layers import torch_blocks
from tiltlm_kernels.layers.triton_norm import load_wide

BLOCK = tl.constexpr(1024)
GELU_A, GELU_B = tl.constexpr(torch_blocks.GELU_A), tl.constexpr(torch_blocks.GELU_B)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    x: tensor,  # [rows, WIDTH], or twice as wide if it is gated
    grad: tensor,  # None on the way forward
    out: tensor,
    rows: tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, at, up = places < rows.to(tl.int64) * WIDTH, places, 1.0
    if GATED:
        at = places // WIDTH * (2 * WIDTH) + places % WIDTH
        up = load_wide(x + at + WIDTH, inside)
    inner = load_wide(x + at, inside)
    # Either activation is its input times a sigmoid. `slope` is that of the sigmoid's argument.
    if GELU:
        gate, slope = tl.sigmoid(inner * (GELU_A + GELU_B * inner * inner)), GELU_A + 3 * GELU_B * inner * inner
    else:
        gate, slope = tl.sigmoid(inner), 1.0
    if grad is None:
        tl.store(out + places, inner * gate * up, mask=inside)
    else:
        given = load_wide(grad + places, inside)
        tl.store(out + at, given * up * gate * (1 + (1 - gate) * inner * slope), mask=inside)
        if GATED:
            tl.store(out + at + WIDTH, given * inner * gate, mask=inside)
