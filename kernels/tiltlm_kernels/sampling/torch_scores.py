"""Adds logit biases (terms: scaled rows of a shared table) and the allowed-token mask to logits, in torch."""

import math

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.sampling.bias import MASK_BITS, BiasRows


def biased_scores(logits: Tensor, bias: BiasRows, scores: Tensor) -> Tensor:
    """Writes logits plus bias into float32 `scores`, and -inf into its padding columns."""
    vocab = logits.shape[1]
    scores[:, vocab:].fill_(-math.inf)
    (add_terms_on_cpu_ if logits.is_cpu else add_terms_without_sync_)(scores[:, :vocab].copy_(logits), logits, bias)
    if bias.allowed is not None:
        scores[:, :vocab].masked_fill_(_unpack_bits(~bias.allowed, vocab), -math.inf)
    return scores


def _unpack_bits(mask: Tensor, vocab: int) -> Tensor:
    if mask.is_cpu:  # many times faster
        return torch.from_numpy(np.unpackbits(mask.numpy().view(np.uint8), 1, vocab, "little").view(bool))
    bits = torch.arange(MASK_BITS, dtype=torch.int32, device=mask.device)
    return (mask[:, :, None] >> bits & 1).flatten(1)[:, :vocab].bool()


def add_terms_on_cpu_(scores: Tensor, logits: Tensor, bias: BiasRows) -> None:
    """Adds the bias terms one at a time to `scores`, a copy of `logits`, so that no large temporary is needed."""
    is_active = (bias.rows >= 0) & (bias.scale != 0)  # [B, terms]
    for rows, scales in zip(bias.rows.where(is_active, -1).T.tolist(), bias.scale.T.tolist(), strict=True):
        terms = list(zip(rows, scales, strict=True))
        for target, (row, scale) in [(scores, terms[0])] if len(set(terms)) == 1 else zip(scores, terms, strict=True):
            if row >= 0:
                target.add_(bias.table[row], alpha=scale)
    if (bias.once & is_active).any():  # a `once` term does not boost tokens that have already been generated
        _rescore_used(scores, logits, bias, is_active)


def add_terms_without_sync_(scores: Tensor, logits: Tensor, bias: BiasRows) -> None:
    """Adds the bias terms without reading a tensor on the host, which would synchronise a GPU."""
    used = _unpack_bits(bias.used, scores.shape[1])
    for rows, scale, once in zip(bias.rows.T, bias.scale.T[:, :, None], bias.once.T[:, :, None], strict=True):
        term = scale * bias.table[rows.clamp(min=0)]
        # A `once` bias does not boost tokens that have already been generated (`used`).
        scores += term.masked_fill_((rows[:, None] < 0) | (scale == 0) | (once & used & (term > 0)), 0)


def _rescore_used(scores: Tensor, logits: Tensor, bias: BiasRows, is_active: Tensor) -> None:
    """Recomputes the few already generated (`used`) tokens' scores, without the boost of biases marked `once`."""
    row, word = bias.used.nonzero(as_tuple=True)
    bits = torch.arange(MASK_BITS, dtype=torch.int32, device=row.device)
    entry, bit = (bias.used[row, word, None] >> bits & 1).nonzero(as_tuple=True)
    row, token = row[entry], (word[entry] * MASK_BITS + bit)
    in_vocab = token < logits.shape[1]
    row, token = row[in_vocab], token[in_vocab]
    terms = bias.scale[row] * bias.table[bias.rows[row].clamp(min=0), token[:, None]]  # [used tokens, terms]
    terms = torch.where(bias.once[row], terms.clamp(max=0), terms).where(is_active[row], 0)
    scores[row, token] = logits[row, token] + terms.sum(1)


def replace_nan_(scores: Tensor) -> Tensor:
    """Replaces NaN with -inf, and +inf with the largest float."""
    return scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)
