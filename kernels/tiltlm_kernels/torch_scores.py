"""Logits plus bias, in torch operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.bias import MASK_BITS, BiasRows


def biased_scores(logits: Tensor, bias: BiasRows) -> Tensor:
    """A new float32 [B, V] tensor of logits plus bias."""
    filled = (bias.rows >= 0) & (bias.scale != 0)  # [B, S]
    if not filled.any():
        return logits.to(torch.float32, copy=True)

    rows, scale = bias.rows[filled], bias.scale[filled]
    per_row = filled.sum(1, dtype=torch.int32)
    if (per_row == 1).all() and (rows == rows[0]).all() and (scale == scale[0]).all():
        scores = logits + scale[0] * bias.table[rows[0]].float()
    else:
        table = bias.table
        if table.dtype != torch.float32:
            needed, rows = rows.unique(return_inverse=True)
            table = table[needed].float()
        # One pass gathers, scales and sums each row's table rows.
        starts = (per_row.cumsum(0) - per_row).to(rows.dtype)
        scores = F.embedding_bag(rows, table.detach(), starts, mode="sum", per_sample_weights=scale).add_(logits)
    if (bias.once & filled).any():
        _rescore_used(scores, logits, bias, filled)
    return scores


def _rescore_used(scores: Tensor, logits: Tensor, bias: BiasRows, filled: Tensor) -> None:
    """Apply the once rule. Few tokens are used, so they are scored again instead of masking the whole row."""
    row, word = bias.used.nonzero(as_tuple=True)
    bits = torch.arange(MASK_BITS, dtype=torch.int32, device=row.device)
    entry, bit = (bias.used[row, word, None] >> bits & 1).nonzero(as_tuple=True)
    row, token = row[entry], (word[entry] * MASK_BITS + bit)
    inside = token < logits.shape[1]
    row, token = row[inside], token[inside]
    terms = bias.scale[row] * bias.table[bias.rows[row].clamp(min=0), token[:, None]]  # [used tokens, S]
    terms = torch.where(bias.once[row], terms.clamp(max=0), terms).where(filled[row], 0)
    scores[row, token] = logits[row, token] + terms.sum(1)


def drop_nan_(scores: Tensor) -> Tensor:
    """NaN becomes -inf, and +inf the largest float."""
    return scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)
