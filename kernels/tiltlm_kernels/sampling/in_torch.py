"""Both operations in vectorised torch operations: the CPU's form, which also runs on any other device."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from tiltlm_kernels.sampling import in_c
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import Sampling, Threshold, divisor
from tiltlm_kernels.sampling.torch_draw import GROUP, draw
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_

BLOCK_SCORES = 1 << 22  # rows go in blocks of 16 MiB of scores, which a CPU's cache holds
_thread = threading.local()


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    if not in_c.takes(logits, bias):
        return _sample_in_torch(logits, uniform, bias, sampling)
    ids = in_c.sample(logits, uniform, bias, sampling)
    if left := (ids.numpy() == in_c.NOT_DRAWN).nonzero()[0].tolist():
        at = left if len(left) < len(ids) else slice(None)
        ids[at] = _sample_in_torch(logits[at], uniform[at], bias.select(at), sampling.select(at))
    return ids


def _sample_in_torch(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    with torch.inference_mode():
        for rows, (room,) in _blocks(logits, 1):
            scores = biased_scores(logits[rows], bias.select(rows), room)
            ids[rows] = draw(scores, uniform[rows], sampling.select(rows))
    return ids


def sample_pair(
    clean: Tensor,
    steered: Tensor,
    uniform: Tensor,
    bias: BiasRows,
    sampling: Sampling,
    gm_scale: Tensor,
    threshold: Threshold,
) -> tuple[Tensor, Tensor]:
    # The fused score is kept multiplied by the temperature, which the draw divides out again.
    clean_share = divisor(sampling.temperature) * (1 - gm_scale)
    drawn = torch.empty(len(clean), 2, dtype=torch.int64, device=clean.device)
    with torch.inference_mode():
        for rows, room in _blocks(clean, 2):
            settings = sampling.select(rows)
            plain = drop_nan_(biased_scores(clean[rows], bias.select(rows), room[0]))
            fused = drop_nan_(biased_scores(steered[rows], bias.select(rows), room[1]))
            fused = _scale_(fused, gm_scale[rows]).add_(_scale_(plain.clone(), clean_share[rows]))
            drawn[rows, 0] = draw(plain, uniform[rows, 0], settings)
            drawn[rows, 1] = draw(fused, uniform[rows, 1], settings)

    valences = threshold.valence.gather(1, drawn.clamp(min=0))
    changed = threshold.direction * (valences[:, 1] - valences[:, 0]) > threshold.min_change
    ids = torch.where(changed, drawn[:, 1], drawn[:, 0])
    return ids.masked_fill_((drawn < 0).any(1), -1), drawn


def _scale_(scores: Tensor, share: Tensor) -> Tensor:
    """A share of 0 drops the scores altogether, -inf included."""
    return scores.mul_(share[:, None]).index_fill_(0, (share == 0).nonzero()[:, 0], 0)


def _blocks(logits: Tensor, copies: int) -> Iterator[tuple[slice, Tensor]]:
    """Each block of rows, with room for its scores: [copies, rows, whole groups of tokens]."""
    batch, width = len(logits), logits.shape[1] + -logits.shape[1] % GROUP
    if logits.is_cpu:
        # Kept between calls: faulting fresh pages in costs several times the add that fills them.
        if not hasattr(_thread, "room"):
            _thread.room = logits.new_empty(BLOCK_SCORES, dtype=torch.float32)
        room = _thread.room
    else:
        room = logits.new_empty(BLOCK_SCORES, dtype=torch.float32)
    size = BLOCK_SCORES // (copies * width)
    for start in range(0, batch, size):
        rows = min(size, batch - start)
        yield slice(start, start + rows), room[: copies * rows * width].view(copies, rows, width)
