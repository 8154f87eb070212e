"""`sample` and `sample_pair` in torch operations, on any device. On a CPU, `sample` uses C where it can."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import PairArgs, SamplingTensors, temperature_divisor
from tiltlm_kernels.sampling.torch_sample import GROUP, sample_scores
from tiltlm_kernels.sampling.torch_scores import biased_scores, replace_nan_

CHUNK_SCORES = 1 << 22  # rows go in chunks of 16 MiB of scores, which a CPU's cache holds
_thread_local = threading.local()


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: SamplingTensors) -> Tensor:
    """Samples one token a row. The arguments are already validated, typed and contiguous."""
    if not (native.supports(logits) and bias.table.dtype == torch.float32):
        return _sample_in_torch(logits, uniform, bias, sampling)
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    tensors = [logits, uniform, bias.table, bias.rows, bias.scale, bias.once, bias.used, bias.allowed, *sampling, ids]
    native.call("sample", tensors, [*logits.shape, logits.stride(0), bias.table.stride(0), bias.rows.shape[1]])
    return ids


def _sample_in_torch(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: SamplingTensors) -> Tensor:
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    with torch.inference_mode():
        for rows, (buffer,) in _row_chunks(logits, 1):
            scores = biased_scores(logits[rows], bias.select(rows), buffer)
            ids[rows] = sample_scores(scores, uniform[rows], sampling.select(rows))
    return ids


def sample_pair(
    clean: Tensor, uniform: Tensor, bias: BiasRows, sampling: SamplingTensors, pair: PairArgs
) -> tuple[Tensor, Tensor]:
    """Samples one candidate from the clean logits and one from PPLM's geometric mean of the clean and steered ones.

    The second wins if it moves the valence (sentiment) by over `min_change`. Returns ids [B] and candidates [B, 2].
    """
    # The fused score is kept multiplied by the temperature, which sampling divides out again.
    clean_weight = temperature_divisor(sampling.temperature) * (1 - pair.gm_scale)
    candidates = torch.empty(len(clean), 2, dtype=torch.int64, device=clean.device)
    with torch.inference_mode():
        for rows, buffer in _row_chunks(clean, 2):
            settings = sampling.select(rows)
            plain = replace_nan_(biased_scores(clean[rows], bias.select(rows), buffer[0]))
            fused = replace_nan_(biased_scores(pair.steered[rows], bias.select(rows), buffer[1]))
            fused = _scale_(fused, pair.gm_scale[rows]).add_(_scale_(plain.clone(), clean_weight[rows]))
            candidates[rows, 0] = sample_scores(plain, uniform[rows, 0], settings)
            candidates[rows, 1] = sample_scores(fused, uniform[rows, 1], settings)

    valences = pair.valence.gather(1, candidates.clamp(min=0))
    changed = pair.direction * (valences[:, 1] - valences[:, 0]) > pair.min_change
    ids = torch.where(changed, candidates[:, 1], candidates[:, 0])
    return ids.masked_fill_((candidates < 0).any(1), -1), candidates


def _scale_(scores: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each row by its weight. A weight of 0 gives 0, even for -inf."""
    return scores.mul_(weight[:, None]).index_fill_(0, (weight == 0).nonzero()[:, 0], 0)


def _row_chunks(logits: Tensor, copies: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk of rows, with a buffer for its scores: [copies, rows, V padded to whole groups]."""
    batch, width = len(logits), logits.shape[1] + -logits.shape[1] % GROUP
    if logits.is_cpu:
        # Kept between calls: page faults on fresh memory cost several times the add that fills it.
        if not hasattr(_thread_local, "buffer"):
            _thread_local.buffer = logits.new_empty(CHUNK_SCORES, dtype=torch.float32)
        buffer = _thread_local.buffer
    else:
        buffer = logits.new_empty(CHUNK_SCORES, dtype=torch.float32)
    size = CHUNK_SCORES // (copies * width)
    for start in range(0, batch, size):
        rows = min(size, batch - start)
        yield slice(start, start + rows), buffer[: copies * rows * width].view(copies, rows, width)
