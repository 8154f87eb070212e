"""Logits plus bias, in torch operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.bias import MASK_BITS, BiasRows


def biased_scores(logits: Tensor, bias: BiasRows, scores: Tensor) -> Tensor:
    """Write logits plus bias into float32 `scores`, and -inf into any columns that it has to spare."""
    vocab = logits.shape[1]
    filled = (bias.rows >= 0) & (bias.scale != 0)  # [B, S]
    scores[:, vocab:] = -math.inf
    torch.add(logits, _summed_bias(bias, filled), out=scores[:, :vocab])
    if (bias.once & filled).any():
        _rescore_used(scores, logits, bias, filled)
    return scores


def _summed_bias(bias: BiasRows, filled: Tensor) -> Tensor:
    """Float32: [V] if all rows have the same single term or none, else [B, V]."""
    table, rows, scale = bias.table, bias.rows[filled], bias.scale[filled]
    if not len(rows):
        return scale.new_zeros(table.shape[1])
    terms = filled.sum(1, dtype=torch.int32)
    if (terms == 1).all() and (rows == rows[0]).all() and (scale == scale[0]).all():
        return scale[0] * table[rows[0]].float()
    if table.dtype != torch.float32:
        needed, rows = rows.unique(return_inverse=True)
        table = table[needed].float()
    # One pass gathers, scales and sums each row's table rows.
    return F.embedding_bag(rows, table, (terms.cumsum(0) - terms).to(rows.dtype), mode="sum", per_sample_weights=scale)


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
