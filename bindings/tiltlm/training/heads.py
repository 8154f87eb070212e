"""Trains a classifier head: logistic regression on mean hidden states, with its L2 penalty chosen by validation."""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm.engine import Engine, core_of
from tiltlm.training.data import normalise_labels
from tiltlm.training.frozen_model import FrozenModel, frozen_model
from tiltlm_engine.assets.heads import Head
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Flag, Items, Number, Text, check
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
MAX_LABELS, MAX_TEXT_TOKENS = 256, 1024
PENALTIES = (0.5, 0.15, 0.05, 0.015, 0.005, 0.0015)  # strongest first, so that each fit starts from the last
# Steering exploits a head's mistakes, and a stronger penalty leaves it fewer. That is worth this much accuracy.
ACCURACY_SLACK = 0.02
VALIDATION_FRACTION, NUM_FOLDS = 0.15, 5
MIN_HELD_OUT = 50  # with fewer examples, accuracy is measured by cross-validation instead
Progress = Callable[[int, int], object]  # the tokens processed, and their total


def train_head(
    engine: Engine,
    texts: Iterable[str],
    labels: Iterable[str | int],
    *,
    held_out: float | Sequence[bool] = 0.1,
    progress: Progress | None = None,
) -> Head:
    """Fit a head for the engine's model. Its `training["accuracy"]` is measured on examples that the fit never saw.

    `held_out` is their fraction, or a flag for each example. `progress` gets the tokens processed and their total.
    """
    core = core_of(engine)
    texts, labels = [check("texts", text, Text) for text in texts], list(labels)
    strings = {label for label in labels if isinstance(label, str)}  # a string is never taken for a missing value
    names = normalise_labels([(f"the text at index {i}", label) for i, label in enumerate(labels)], strings)
    if isinstance(held_out, Sequence):
        held_out = list(check("held_out", held_out, Items[Flag]))
    else:
        held_out = check("held_out", held_out, Number, ge=0, le=0.9)
    if len(texts) != len(names) or (isinstance(held_out, list) and len(held_out) != len(texts)):
        raise TiltError(f"{len(texts):,} texts need as many labels, and as many flags if held_out is a list")
    ids, identity = tokenise(texts, core.vocabulary, core.positions), core.assets.identity
    return _fit_head(frozen_model(engine), identity, ids, names, held_out, progress or (lambda done, total: None))


def unify_label_case(labels: Sequence[str]) -> list[str]:
    """Replaces labels that differ only in letter case with their commonest spelling."""
    commonest = {label.casefold(): label for label, _ in reversed(Counter(labels).most_common())}
    return [commonest[label.casefold()] for label in labels]


def check_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """Returns the distinct labels, sorted with numbers by value. Raises if a head cannot be fitted to them."""
    counts = Counter(labels)
    if not 2 <= len(counts) <= MAX_LABELS:
        shown = ", ".join(map(repr, list(counts)[:3])) or "none"
        raise TiltError(f"a head needs from 2 to {MAX_LABELS} labels, and the data has {len(counts)}: {shown}")
    if lone := [label for label, count in counts.items() if count == 1]:
        raise TiltError(
            f"the label {lone[0]!r} has only one example; if that line is a header, "
            "name its columns with --text-column and --label-column"
        )
    return tuple(sorted(counts, key=lambda label: (label.zfill(20) if label.isdecimal() else label, label)))


def tokenise(texts: Sequence[str], vocabulary: Vocabulary, max_positions: int) -> list[tuple[int, ...]]:
    """Returns each text's token ids, starting with BOS as at inference, and truncated to the model's context."""
    limit = min(max_positions, MAX_TEXT_TOKENS)
    prefixes = [text[: limit * LONGEST_TOKEN] for text in texts]
    rows = [vocabulary.with_bos(vocabulary.encode_prompt(text)) for text in prefixes]
    if not all(rows):
        raise TiltError("a text is empty, and the model has no BOS token to stand for it")
    if num_cut := sum(len(ids) > limit for ids in rows):
        logging.getLogger("tiltlm").warning("%d texts are cut to their first %d tokens", num_cut, limit)
    return [tuple(ids[:limit]) for ids in rows]


def _fit_head(
    model: FrozenModel,
    identity: ModelIdentity | None,
    texts: Sequence[tuple[int, ...]],
    labels: Sequence[str],
    held_out: Sequence[bool] | float,
    progress: Progress,
) -> Head:
    """Fits and evaluates a head. `held_out` flags the examples kept for evaluation, or is their fraction."""
    labels = unify_label_case(labels)
    flags = [False] * len(labels) if isinstance(held_out, float) else held_out
    names = check_labels([label for label, flag in zip(labels, flags, strict=True) if not flag])
    if unseen := set(labels) - set(names):
        raise TiltError(f"the held-out label {min(unseen)!r} is not among those to train on: {', '.join(names)}")
    classes = torch.tensor([names.index(label) for label in labels])
    is_held_out = (
        stratified_holdout(texts, classes, held_out) if isinstance(held_out, float) else torch.tensor(held_out)
    )

    row_of = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    done, total = 0, sum(map(len, row_of))

    def advance(tokens: int) -> None:
        nonlocal done
        progress(done := done + tokens, total)

    features = mean_hidden_states(model, list(row_of), advance)[[row_of[text] for text in texts]]
    if not features.isfinite().all():
        raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")

    def fit_without(left_out: Tensor) -> tuple[Tensor, Tensor, float]:
        kept = [text for text, flag in zip(texts, left_out.tolist(), strict=True) if not flag]
        validation = stratified_holdout(kept, classes[~left_out], VALIDATION_FRACTION)
        return fit_logistic(features[~left_out], classes[~left_out], len(names), validation)

    def true_and_predicted(layer: tuple[Tensor, Tensor, float], rows: Tensor) -> Tensor:
        return torch.stack([classes[rows], torch.addmm(layer[1], features[rows], layer[0].T).argmax(1)])

    weight, bias, penalty = layer = fit_without(is_held_out)
    num_held_out = int(is_held_out.sum())
    report: dict[str, object] = {"examples": len(texts) - num_held_out, "held_out": num_held_out, "penalty": penalty}
    if isinstance(held_out, float) and 0 < num_held_out < MIN_HELD_OUT:
        parts = [part for part in _stratified_folds(texts, classes) if part.any() and not part.all()]
        pairs = torch.cat([true_and_predicted(fit_without(part), part) for part in parts], 1)
        report |= {"folds": len(parts), **_accuracy(pairs, len(names))}
    elif num_held_out:
        report |= _accuracy(true_and_predicted(layer, is_held_out), len(names))
    # A model such as OPT-350m projects its final hidden states to another width than its blocks have.
    return Head(weight, bias, names, report, identity and replace(identity, width=weight.shape[1]))


def stratified_holdout(texts: Sequence[Sequence[int]], classes: Tensor, fraction: float) -> Tensor:
    """Returns a mask [examples] that holds out about `fraction` of each class, by hash, with duplicates together."""
    hashes, mask = _hashes(texts), torch.zeros(len(texts), dtype=torch.bool)
    for label in classes.unique():
        distinct = hashes[classes == label].unique()
        count = min(max(round(fraction * len(distinct)), fraction > 0), len(distinct) - 1)
        mask |= (classes == label) & torch.isin(hashes, distinct[:count])
    return mask


def _stratified_folds(texts: Sequence[Sequence[int]], classes: Tensor) -> list[Tensor]:
    """Returns a mask [examples] for each cross-validation fold, balanced by class. Equal texts stay together."""
    hashes, fold = _hashes(texts), torch.zeros(len(texts), dtype=torch.int64)
    for label in classes.unique():
        fold[classes == label] = hashes[classes == label].unique(return_inverse=True)[1] % NUM_FOLDS
    return [fold == number for number in range(NUM_FOLDS)]


def _hashes(texts: Sequence[Sequence[int]]) -> Tensor:
    """Returns a checksum of each text's token ids, so that data splits are repeatable and keep duplicates together."""
    return torch.tensor([zlib.crc32(repr(tuple(ids)).encode()) for ids in texts])


@torch.inference_mode()
def mean_hidden_states(model: FrozenModel, texts: Sequence[Sequence[int]], advance: Callable[[int], object]) -> Tensor:
    """Returns each text's mean final hidden state: float32 [texts, H] on the CPU. `advance` gets token counts."""
    means, remaining = dict[int, Tensor](), sorted(range(len(texts)), key=lambda i: -len(texts[i]))
    while remaining:
        size = max(BATCH_TOKENS[model.device.type] // len(texts[remaining[0]]), 1)
        batch, remaining = remaining[:size], remaining[size:]
        hidden_states = model.hidden_states([texts[i] for i in batch])
        means.update(zip(batch, torch.stack([states.float().mean(0) for states in hidden_states]).cpu(), strict=True))
        advance(sum(map(len, hidden_states)))
    return torch.stack([means[i] for i in range(len(texts))])


def fit_logistic(
    features: Tensor, classes: Tensor, num_labels: int, validation: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Fits logistic regression. Returns weight, bias, and the largest L2 penalty nearly best on `validation`."""
    with torch.inference_mode(False), torch.enable_grad():
        # A few hidden units are a hundred times the size of the rest, so the penalty needs them standardised.
        mean, std = features.mean(0), features.std(0).clamp(min=1e-6)
        inputs, classes, validation = (features - mean) / std, classes.clone(), validation.clone()
        layer = torch.zeros(num_labels, inputs.shape[1] + 1)
        trials = []
        for penalty in PENALTIES if validation.any() else PENALTIES[:1]:
            layer = _minimise(inputs[~validation], classes[~validation], layer, penalty)
            num_correct = int((_logits(inputs[validation], layer).argmax(1) == classes[validation]).sum())
            trials.append((num_correct, penalty, layer))
        threshold = max(num_correct for num_correct, _, _ in trials) - ACCURACY_SLACK * int(validation.sum())
        _, penalty, layer = next(trial for trial in trials if trial[0] >= threshold)
        layer = _minimise(inputs, classes, layer, penalty)
        weight = layer[:, :-1] / std
        return weight, layer[:, -1] - weight @ mean, penalty


def _logits(inputs: Tensor, layer: Tensor) -> Tensor:
    """Applies a linear layer [labels, H + 1], whose last column is the bias."""
    return F.linear(inputs, layer[:, :-1], layer[:, -1])


def _minimise(inputs: Tensor, classes: Tensor, start: Tensor, penalty: float) -> Tensor:
    """Returns the layer that minimises the cross-entropy plus an L2 penalty, by L-BFGS from `start`."""
    layer = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [layer], max_iter=200, history_size=20, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(_logits(inputs, layer), classes) + penalty / 2 * layer[:, :-1].square().sum()
        loss.backward()
        return loss

    optimiser.step(objective)
    return layer.detach()


def _accuracy(pairs: Tensor, num_labels: int) -> dict[str, object]:
    """Returns accuracy, its 95% Wilson interval and the confusion matrix. `pairs` [2, N] is (true, predicted)."""
    confusion = (pairs[0] * num_labels + pairs[1]).bincount(minlength=num_labels**2).view(num_labels, -1)
    count, correct, z_squared = pairs.shape[1], int(confusion.trace()), 1.959964**2
    margin = math.sqrt(z_squared * (correct * (count - correct) / count + z_squared / 4))
    interval = [(correct + z_squared / 2 + side * margin) / (count + z_squared) for side in (-1, 1)]
    return {"held_out": count, "accuracy": correct / count, "interval": interval, "confusion": confusion.tolist()}
