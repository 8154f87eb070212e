"""Both operations in vectorised torch operations: the CPU's form, which also runs on any other device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tiltlm_kernels.bias import BiasRows
from tiltlm_kernels.settings import MAX_TEMPERATURE, MIN_TEMPERATURE, Sampling, Threshold
from tiltlm_kernels.torch_draw import draw
from tiltlm_kernels.torch_scores import biased_scores, drop_nan_

BLOCK_SCORES = 1 << 22  # rows go in blocks of 16 MiB of scores, which a CPU's cache holds and its allocator reuses


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for rows in _blocks(logits):
        scores = biased_scores(logits[rows], bias.select(rows))
        ids[rows] = draw(scores, uniform[rows], Sampling(*(x[rows] for x in sampling)))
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
    temperature = sampling.temperature.clamp(MIN_TEMPERATURE, MAX_TEMPERATURE).where(sampling.temperature != 0, 1)
    clean_share = temperature * (1 - gm_scale)
    drawn = torch.empty(len(clean), 2, dtype=torch.int64, device=clean.device)
    for rows in _blocks(clean):
        settings = Sampling(*(x[rows] for x in sampling))
        plain, fused = (drop_nan_(biased_scores(x[rows], bias.select(rows))) for x in (clean, steered))
        fused = _scaled(fused, gm_scale[rows]).add_(_scaled(plain, clean_share[rows]))
        drawn[rows, 0] = draw(plain, uniform[rows, 0], settings)
        drawn[rows, 1] = draw(fused, uniform[rows, 1], settings)

    valences = threshold.valence.gather(1, drawn.clamp(min=0))
    changed = threshold.direction * (valences[:, 1] - valences[:, 0]) > threshold.min_change
    ids = torch.where(changed, drawn[:, 1], drawn[:, 0])
    return ids.masked_fill_((drawn < 0).any(1), -1), drawn


def _scaled(scores: Tensor, share: Tensor) -> Tensor:
    """A share of 0 drops the scores altogether, -inf included."""
    scaled = scores * share[:, None]
    scaled[share == 0] = 0
    return scaled


def _blocks(logits: Tensor) -> Iterator[slice]:
    size = max(1, BLOCK_SCORES // logits.shape[1])
    return (slice(start, start + size) for start in range(0, len(logits), size))
