"""Both operations in vectorised torch operations, on any device. On a CPU, `sample` draws what it can in C."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import Pair, Sampling, divisor
from tiltlm_kernels.sampling.torch_draw import GROUP, draw
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_

BLOCK_SCORES = 1 << 22  # rows go in blocks of 16 MiB of scores, which a CPU's cache holds
NOT_DRAWN = -2  # the C loop's id for a row that is not greedy and has no top-k of at most 256
_thread = threading.local()


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    """The arguments are as `sampling.sample` leaves them: checked, typed and contiguous."""
    if not (native.takes(logits) and bias.table.dtype == torch.float32):
        return _sample_in_torch(logits, uniform, bias, sampling)
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    tensors = [logits, uniform, bias.table, bias.rows, bias.scale, bias.once, bias.used, bias.allowed, *sampling, ids]
    native.call("draw", tensors, [*logits.shape, logits.stride(0), bias.table.stride(0), bias.rows.shape[1]])
    if left := (ids.numpy() == NOT_DRAWN).nonzero()[0].tolist():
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
    clean: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling, pair: Pair
) -> tuple[Tensor, Tensor]:
    # The fused score is kept multiplied by the temperature, which the draw divides out again.
    clean_share = divisor(sampling.temperature) * (1 - pair.gm_scale)
    drawn = torch.empty(len(clean), 2, dtype=torch.int64, device=clean.device)
    with torch.inference_mode():
        for rows, room in _blocks(clean, 2):
            settings = sampling.select(rows)
            plain = drop_nan_(biased_scores(clean[rows], bias.select(rows), room[0]))
            fused = drop_nan_(biased_scores(pair.steered[rows], bias.select(rows), room[1]))
            fused = _scale_(fused, pair.gm_scale[rows]).add_(_scale_(plain.clone(), clean_share[rows]))
            drawn[rows, 0] = draw(plain, uniform[rows, 0], settings)
            drawn[rows, 1] = draw(fused, uniform[rows, 1], settings)

    valences = pair.valence.gather(1, drawn.clamp(min=0))
    changed = pair.direction * (valences[:, 1] - valences[:, 0]) > pair.min_change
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
