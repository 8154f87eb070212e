"""Fits a head to features: logistic regression, with its penalty chosen by validation."""

import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = (0.5, 0.15, 0.05, 0.015, 0.005, 0.0015)  # strongest first, so that each fit starts from the last
# Steering seeks out a head's mistakes, and a stronger penalty leaves it fewer. That is worth this much accuracy.
SLACK = 0.02
VALIDATION_SHARE, FOLDS = 0.15, 5


def set_aside(keys: Sequence[Sequence[int]], classes: Tensor, share: float) -> Tensor:
    """[examples] bool: about that share of each class. Equal texts fall together, whatever the file's order."""
    ranks, aside = _ranks(keys), torch.zeros(len(keys), dtype=torch.bool)
    for label in classes.unique():
        distinct = ranks[classes == label].unique()
        count = min(max(round(share * len(distinct)), share > 0), len(distinct) - 1)
        aside |= (classes == label) & torch.isin(ranks, distinct[:count])
    return aside


def folds(keys: Sequence[Sequence[int]], classes: Tensor) -> list[Tensor]:
    """Each is [examples] bool, with about as many of each class as the others. Equal texts fall together."""
    ranks, fold = _ranks(keys), torch.zeros(len(keys), dtype=torch.int64)
    for label in classes.unique():
        fold[classes == label] = ranks[classes == label].unique(return_inverse=True)[1] % FOLDS
    return [fold == number for number in range(FOLDS)]


def _ranks(keys: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([zlib.crc32(repr(tuple(key)).encode()) for key in keys])


def fit(features: Tensor, classes: Tensor, labels: int, validation: Tensor) -> tuple[Tensor, Tensor, float]:
    """The weight and bias for raw features, and the strongest penalty that did about best on `validation`."""
    with torch.inference_mode(False), torch.enable_grad():
        # A few hidden units are a hundred times the size of the rest, so the penalty needs them standardised.
        mean, spread = features.mean(0), features.std(0).clamp(min=1e-6)
        inputs, classes, validation = (features - mean) / spread, classes.clone(), validation.clone()
        layer = torch.zeros(labels, inputs.shape[1] + 1)
        trials = []
        for penalty in PENALTIES if validation.any() else PENALTIES[:1]:
            layer = _minimise(inputs[~validation], classes[~validation], layer, penalty)
            right = int((_logits(inputs[validation], layer).argmax(1) == classes[validation]).sum())
            trials.append((right, penalty, layer))
        enough = max(right for right, _, _ in trials) - SLACK * int(validation.sum())
        _, penalty, layer = next(trial for trial in trials if trial[0] >= enough)
        layer = _minimise(inputs, classes, layer, penalty)
        weight = layer[:, :-1] / spread
        return weight, layer[:, -1] - weight @ mean, penalty


def _logits(inputs: Tensor, layer: Tensor) -> Tensor:
    return F.linear(inputs, layer[:, :-1], layer[:, -1])


def _minimise(inputs: Tensor, classes: Tensor, start: Tensor, penalty: float) -> Tensor:
    layer = start.clone().requires_grad_()
    search = torch.optim.LBFGS(
        [layer], max_iter=200, history_size=20, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        search.zero_grad()
        loss = F.cross_entropy(_logits(inputs, layer), classes) + penalty / 2 * layer[:, :-1].square().sum()
        loss.backward()
        return loss

    search.step(objective)
    return layer.detach()
