"""The penalties in C where that takes them, and otherwise in torch operations."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.penalties import IN_OUTPUT


def penalise_(logits: Tensor, rows: Tensor, counts: Tensor, penalties: Tensor, slots: Tensor) -> None:
    if native.takes(logits):
        sizes = [len(rows), logits.shape[1], logits.stride(0)]
        return native.call("penalise", [logits, rows, counts, penalties, slots], sizes)
    own, seen, (repetition, presence, frequency) = logits[rows], counts[slots], penalties[slots].T[:, :, None]
    uses = seen // IN_OUTPUT
    changed = torch.where(own < 0, own * repetition, own / repetition) - (presence * (uses > 0) + frequency * uses)
    logits[rows] = changed.where(seen > 0, own)
