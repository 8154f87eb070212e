"""Trains a head: logistic regression on a model's features, with its penalty chosen by validation."""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.assets.heads.head import Head
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
MAX_LABELS, MAX_TEXT_TOKENS = 256, 1024
PENALTIES = (0.5, 0.15, 0.05, 0.015, 0.005, 0.0015)  # strongest first, so that each fit starts from the last
# Steering seeks out a head's mistakes, and a stronger penalty leaves it fewer. That is worth this much accuracy.
SLACK = 0.02
VALIDATION_SHARE, FOLDS = 0.15, 5
FEW_HELD_OUT = 50  # examples say too little, so cross-validation measures the fit on all
Progress = Callable[[int, int], object]  # tokens run, of how many


def one_spelling(labels: Sequence[str]) -> list[str]:
    """Labels that differ only in letter case are one, spelled as it is most often."""
    usual = {label.casefold(): label for label, _ in reversed(Counter(labels).most_common())}
    return [usual[label.casefold()] for label in labels]


def check_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """The distinct labels in order, numbers by their value, if a head can be fitted to them."""
    counts = Counter(labels)
    if not 2 <= len(counts) <= MAX_LABELS:
        found = ", ".join(map(repr, list(counts)[:3])) or "none"
        raise TiltError(f"a head needs from 2 to {MAX_LABELS} labels, and the data has {len(counts)}: {found}")
    if lone := [label for label, count in counts.items() if count == 1]:
        raise TiltError(
            f"the label {lone[0]!r} has only one example; if that line is a header, "
            "name its columns with --text-column and --label-column"
        )
    return tuple(sorted(counts, key=lambda label: (label.zfill(20) if label.isdecimal() else label, label)))


def tokenise(texts: Sequence[str], vocabulary: Vocabulary, positions: int) -> list[tuple[int, ...]]:
    """As a steered prompt would be: after BOS."""
    limit = min(positions, MAX_TEXT_TOKENS)
    starts = [text[: limit * LONGEST_TOKEN] for text in texts]
    rows = [vocabulary.after_bos(vocabulary.encode_prompt(text)) for text in starts]
    if not all(rows):
        raise TiltError("a text is empty, and the model has no BOS token to stand for it")
    if cut := sum(len(ids) > limit for ids in rows):
        logging.getLogger("tiltlm").warning("%d texts are cut to their first %d tokens", cut, limit)
    return [tuple(ids[:limit]) for ids in rows]


def train(
    causal_lm: CausalLM,
    model: ModelIdentity,
    texts: Sequence[tuple[int, ...]],
    labels: Sequence[str],
    held_out: Sequence[bool] | float,
    progress: Progress,
) -> Head:
    """`held_out` marks the examples that only measure the head, or is the share of them to choose."""
    labels = one_spelling(labels)
    flags = [False] * len(labels) if isinstance(held_out, float) else held_out
    names = check_labels([label for label, out in zip(labels, flags, strict=True) if not out])
    if unseen := set(labels) - set(names):
        raise TiltError(f"the held-out label {min(unseen)!r} is not among those to train on: {', '.join(names)}")
    classes = torch.tensor([names.index(label) for label in labels])
    aside = set_aside(texts, classes, held_out) if isinstance(held_out, float) else torch.tensor(held_out)

    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    done, total = 0, sum(map(len, places))

    def advance(tokens: int) -> None:
        nonlocal done
        progress(done := done + tokens, total)

    features = mean_states(causal_lm, list(places), advance)[[places[text] for text in texts]]
    if not features.isfinite().all():
        raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")

    def fitted(left_out: Tensor) -> tuple[Tensor, Tensor, float]:
        kept = [text for text, out in zip(texts, left_out.tolist(), strict=True) if not out]
        validation = set_aside(kept, classes[~left_out], VALIDATION_SHARE)
        return fit(features[~left_out], classes[~left_out], len(names), validation)

    def guessed(layer: tuple[Tensor, Tensor, float], rows: Tensor) -> Tensor:
        return torch.stack([classes[rows], torch.addmm(layer[1], features[rows], layer[0].T).argmax(1)])

    weight, bias, penalty = layer = fitted(aside)
    report: dict[str, object] = {"examples": int((~aside).sum()), "held_out": int(aside.sum()), "penalty": penalty}
    if isinstance(held_out, float) and 0 < aside.sum() < FEW_HELD_OUT:
        parts = [part for part in folds(texts, classes) if part.any() and not part.all()]
        pairs = torch.cat([guessed(fitted(part), part) for part in parts], 1)
        report |= {"folds": len(parts), **_accuracy(pairs, len(names))}
    elif aside.any():
        report |= _accuracy(guessed(layer, aside), len(names))
    return Head(weight, bias, names, report, model)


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


@torch.inference_mode()
def mean_states(model: CausalLM, texts: Sequence[Sequence[int]], advance: Callable[[int], object]) -> Tensor:
    """Each text's mean final hidden state, as float32 [texts, H] on the CPU. `advance` gets each batch's tokens."""
    device, means = model.embed_tokens.device, torch.empty(len(texts), model.embed_tokens.shape[1])
    remaining = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
    while remaining:
        size = max(BATCH_TOKENS[device.type] // len(texts[remaining[0]]), 1)
        batch, lengths, remaining = remaining[:size], [len(texts[i]) for i in remaining[:size]], remaining[size:]
        hidden_states = model.forward(ForwardBatch.without_cache([texts[i] for i in batch], device)).float()
        means[batch] = torch.stack([states.mean(0) for states in hidden_states.split(lengths)]).cpu()
        advance(len(hidden_states))
    return means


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


def _accuracy(pairs: Tensor, labels: int) -> dict[str, object]:
    """From true classes above guessed ones. The interval is Wilson's, at 95%."""
    confusion, count = (pairs[0] * labels + pairs[1]).bincount(minlength=labels**2).view(labels, -1), pairs.shape[1]
    right, square = int(confusion.trace()), 1.959964**2
    reach = math.sqrt(square * (right * (count - right) / count + square / 4))
    interval = [(right + square / 2 + side * reach) / (count + square) for side in (-1, 1)]
    return {"held_out": count, "accuracy": right / count, "interval": interval, "confusion": confusion.tolist()}
