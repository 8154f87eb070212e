"""Repetition, presence and frequency penalties without Triton: in C where that is supported, else in torch."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.penalties import IN_OUTPUT


def penalise_(logits: Tensor, rows: Tensor, counts: Tensor, penalties: Tensor, slots: Tensor) -> None:
    if native.supports(logits):
        sizes = [len(rows), logits.shape[1], logits.stride(0)]
        return native.call("penalise", [logits, rows, counts, penalties, slots], sizes)
    scores, token_counts = logits[rows], counts[slots]
    repetition, presence, frequency = penalties[slots].T[:, :, None]
    repeats = token_counts // IN_OUTPUT  # occurrences in the output; the remainder flags the prompt
    scaled = torch.where(scores < 0, scores * repetition, scores / repetition)
    logits[rows] = (scaled - (presence * (repeats > 0) + frequency * repeats)).where(token_counts > 0, scores)
