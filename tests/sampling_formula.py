"""The sampling contract in float64 NumPy, one row at a time, with a full sort."""

import numpy as np
import torch

ROUNDING = 2e-5  # how near a boundary of the CDF a float32 sample may fall on the other side


def distribution(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Returns probabilities [V] after temperature and truncation; all 0 if nothing can be sampled."""
    scores = np.asarray(scores, dtype=np.float64)
    scores = np.where(np.isnan(scores), -np.inf, scores)
    probs = np.zeros(len(scores))
    if scores.max() == -np.inf:
        return probs
    if temperature == 0:
        temperature, top_k = 1.0, 1
    order = np.argsort(-scores, kind="stable")[: top_k or None]
    kept = np.exp((scores[order] - scores.max()) / temperature)
    kept /= kept.sum()
    if top_p < 1:
        kept = kept[: np.searchsorted(kept.cumsum(), top_p) + 1]
    kept = kept[kept >= min_p * kept[0]]
    probs[order[: len(kept)]] = kept / kept.sum()
    return probs


def assert_sampled(token, probs, uniform):
    """Asserts that `token` is the inverse CDF of `uniform`, up to rounding."""
    if not probs.any():
        assert token == -1
        return
    assert token >= 0 and probs[token] > 0, f"{token} did not survive"
    upper = probs[: token + 1].sum()
    assert upper - probs[token] - ROUNDING <= uniform <= upper + ROUNDING


def chi_square_p(observed, expected):
    """Returns the p-value of Pearson's chi-square test."""
    statistic = ((np.asarray(observed) - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(observed) - 1) / 2), torch.tensor(statistic / 2)))


def midpoints(probs, tokens):
    """Returns the uniform in the middle of each token's interval of the CDF."""
    return (probs.cumsum() - probs / 2)[tokens]


def dense_bias(table, rows, scale, once, used):
    """Returns the bias [B, V] from a table, [B, S] slots and a [B, V] boolean mask."""
    bias = np.zeros(used.shape)
    for b, s in np.ndindex(*rows.shape):
        if rows[b, s] >= 0 and scale[b, s] != 0:
            term = float(scale[b, s]) * table[rows[b, s]].astype(np.float64)
            bias[b] += np.where(once[b, s] & used[b] & (term > 0), 0, term)
    return bias
