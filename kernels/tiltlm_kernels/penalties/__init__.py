"""The repetition, presence and frequency penalties, computed from each sequence's token counts."""

from torch import Tensor

from tiltlm_kernels.backends import load_backend

IN_PROMPT, IN_OUTPUT = 1, 2  # a count is IN_OUTPUT for each occurrence in the output, plus IN_PROMPT if in the prompt
NO_PENALTIES = 1.0, 0.0, 0.0


def penalise_(
    logits: Tensor, rows: Tensor, counts: Tensor, penalties: Tensor, slots: Tensor, backend: str | None
) -> None:
    """Penalises `rows` of the float32 logits [B, V], each by its slot's int32 counts [S, V] and penalties [S, 3].

    Repetition counts prompt and output, as in transformers; presence and frequency the output, as in OpenAI.
    """
    load_backend(backend, logits.device, "penalties").penalise_(logits, rows, counts, penalties, slots)
