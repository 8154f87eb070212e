"""The repetition, presence and frequency penalties in Triton. A row without penalties is not read."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels.backends import cdiv, launch

BLOCK = tl.constexpr(4096)


def penalise_(logits: Tensor, rows: Tensor, counts: Tensor, penalties: Tensor, slots: Tensor) -> None:
    vocab, grid = logits.shape[1], (len(rows), cdiv(logits.shape[1], BLOCK.value))
    launch(penalty_kernel, grid, logits, logits, logits.stride(0), vocab, rows, counts, penalties, slots, num_warps=8)


@triton.jit(do_not_specialize_on_alignment=["rows", "slots"])
def penalty_kernel(
    logits: tensor, stride: tensor, vocab: tensor, rows: tensor, counts: tensor, penalties: tensor, slots: tensor
) -> None:
    """Penalises one block of one row's logits in place. `packed` is twice the repeats in the output, plus IN_PROMPT."""
    slot, ids = tl.load(slots + tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    params = penalties + 3 * slot
    repetition, presence, frequency = tl.load(params), tl.load(params + 1), tl.load(params + 2)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        packed = tl.load(counts + slot * vocab + ids, mask=ids < vocab, other=0)
        pointers, repeats = logits + tl.load(rows + tl.program_id(0)) * stride + ids, (packed >> 1).to(tl.float32)
        scores = tl.load(pointers, mask=packed > 0, other=0)
        scores = tl.where(scores < 0, scores * repetition, scores / repetition)
        tl.store(pointers, scores - (tl.where(repeats > 0, presence, 0.0) + frequency * repeats), mask=packed > 0)
