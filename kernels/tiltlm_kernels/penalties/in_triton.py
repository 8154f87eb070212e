"""The penalties in Triton. A row with none is not read."""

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
    slot, ids = tl.load(slots + tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = penalties + 3 * slot
    repetition, presence, frequency = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        seen = tl.load(counts + slot * vocab + ids, mask=ids < vocab, other=0)
        at, uses = logits + tl.load(rows + tl.program_id(0)) * stride + ids, (seen >> 1).to(tl.float32)
        scores = tl.load(at, mask=seen > 0, other=0)
        scores = tl.where(scores < 0, scores * repetition, scores / repetition)
        tl.store(at, scores - (tl.where(uses > 0, presence, 0.0) + frequency * uses), mask=seen > 0)
