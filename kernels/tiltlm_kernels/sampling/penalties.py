"""The repetition, presence and frequency penalties, from each row's counts of its tokens."""

import torch
from torch import Tensor

from tiltlm_kernels import native

IN_PROMPT, IN_OUTPUT = 1, 2  # a count is IN_OUTPUT for each use in the output, plus IN_PROMPT if the prompt has it


def penalise_(logits: Tensor, rows: Tensor, counts: Tensor, penalties: Tensor, slots: Tensor) -> None:
    """Change these `rows` of the float32 logits [B, V], each by its slot's int32 counts [S, V] and penalties [S, 3].

    Repetition counts prompt and output, as in transformers; presence and frequency the output, as in OpenAI.
    """
    if native.takes(logits):
        sizes = [len(rows), logits.shape[1], logits.stride(0)]
        return native.call("penalise", [logits, rows, counts, penalties, slots], sizes)
    own, seen, (repetition, presence, frequency) = logits[rows], counts[slots], penalties[slots].T[:, :, None]
    uses = seen // IN_OUTPUT
    changed = torch.where(own < 0, own * repetition, own / repetition) - (presence * (uses > 0) + frequency * uses)
    logits[rows] = changed.where(seen > 0, own)
