"""Trains a head for a running model."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tiltlm_engine.assets.heads.features import mean_states
from tiltlm_engine.assets.heads.fitting import VALIDATION_SHARE, fit, folds, set_aside
from tiltlm_engine.assets.heads.head import Head
from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

MAX_LABELS, MAX_TEXT_TOKENS = 256, 1024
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
    decoder: Decoder,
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

    features = mean_states(decoder, list(places), advance)[[places[text] for text in texts]]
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


def _accuracy(pairs: Tensor, labels: int) -> dict[str, object]:
    """From true classes above guessed ones. The interval is Wilson's, at 95%."""
    confusion, count = (pairs[0] * labels + pairs[1]).bincount(minlength=labels**2).view(labels, -1), pairs.shape[1]
    right, square = int(confusion.trace()), 1.959964**2
    reach = math.sqrt(square * (right * (count - right) / count + square / 4))
    interval = [(right + square / 2 + side * reach) / (count + square) for side in (-1, 1)]
    return {"held_out": count, "accuracy": right / count, "interval": interval, "confusion": confusion.tolist()}
