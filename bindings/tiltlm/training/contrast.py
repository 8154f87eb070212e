"""Finds each block's direction between two sets of hidden states, by mean difference or PCA, and cross-validates it."""

import logging
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm.engine import Engine, core_of
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Text, check, refuse
from tiltlm_engine.requests.prompt_states import Pool
from tiltlm_engine.requests.request import hidden_states_request

MAX_EXAMPLES = 2000  # on a side. Their pooled states are all held in memory, so a larger set is subsampled
TEXTS_PER_CALL = 32
ENDING_TOKENS = 3  # pairs that differ only in so many last tokens, such as " (A)" and " (B)", are read at the last
FOLDS = 5
WEAK_AUC = 0.7  # below it, the suggested probe comes with a warning
PCA_RANK, PCA_ITERATIONS = 16, 12
PROBE_POOLS = {"mean": "prompt", "last": "token"}  # `Probe`'s name for the same pooling of a prompt

TextOrChat = str | Sequence[Mapping[str, Any]]
Ids = tuple[int, ...]


def contrast_directions(
    engine: Engine,
    toward: Sequence[TextOrChat],
    away: Sequence[TextOrChat],
    method: Literal["mean", "pca"],
    pool: Pool,
    seed: int,
    counter: Callable[[str, int], Callable[[], object]],
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the directions, float32 [layers, H], and their report. Two sets of one size are pairs, in their order."""
    paired = len(toward) == len(away)
    if method == "pca" and not paired:
        sizes = f"toward has {len(toward):,} texts and away has {len(away):,}"
        raise TiltError(f"the method pca needs pairs, but {sizes}; the method mean takes any two sets")
    sides = [_tokenise(engine, name, texts, seed) for name, texts in (("toward", toward), ("away", away))]
    if sorted(sides[0]) == sorted(sides[1]):
        raise TiltError("toward and away hold the same texts")
    pool = pool or ("last" if paired and _differ_only_at_the_end(*sides) else "mean")
    advance = counter("reading", sum(map(len, sides)))
    states = [_pooled_states(engine, side, pool, advance) for side in sides]
    openings = [ids[:1] for side in sides for ids in side[:TEXTS_PER_CALL]]
    sinks = _pooled_states(engine, openings, "last", lambda: None).mean(0) if pool == "mean" else None
    folds = assign_folds(sides[0], sides[1], paired, seed)

    directions, scores, thresholds = [], [], []
    for layer in range(states[0].shape[1]):
        first, second = (x[:, layer].double() for x in states)
        if sinks is not None:
            first, second = (_project_out(x, sinks[layer].double()) for x in (first, second))
        direction, threshold = fit_direction(first, second, method)
        directions.append(direction.float())
        thresholds.append(threshold)
        if folds:
            scores.append(separation(*_held_out_margins(first, second, folds, method)))
    report: dict[str, Any] = {"method": method, "pool": pool, "examples": list(map(len, sides))}
    if not (usable := [layer for layer, direction in enumerate(directions) if direction.any()]):
        raise TiltError("the model's hidden states are the same for toward and away")
    if folds:
        # Many blocks may separate a small set perfectly, so the other scores settle a tie.
        best = max(usable, key=lambda layer: [scores[layer][name] for name in ("accuracy", "auc", "effect_size")])
        report["separation"] = [{"layer": i, **scores[i], "threshold": thresholds[i]} for i in usable]
        report["probe"] = {"layer": best, "pool": PROBE_POOLS[pool], "above": thresholds[best]}
        if scores[best]["auc"] < WEAK_AUC:
            message = "the best block hardly tells the sets apart (AUC %.2f), so the vector may not carry the attribute"
            logging.getLogger("tiltlm").warning(message, scores[best]["auc"])
    else:
        message = "there are too few distinct examples to hold any out, so the report suggests no probe; it needs %d"
        logging.getLogger("tiltlm").warning(message, FOLDS)
    return torch.stack(directions), report


def _tokenise(engine: Engine, name: str, texts: Sequence[TextOrChat], seed: int) -> list[Ids]:
    """Returns the ids that each text has as a prompt. One seed takes the same rows from two sets of one size."""
    tokenised = []
    for i in sorted(random.Random(seed).sample(range(len(texts)), min(len(texts), MAX_EXAMPLES))):
        if not isinstance(text := texts[i], list | tuple):
            text = check(name, text, Text).strip()
        if not text:  # leaving it out would shift the pairs after it
            refuse(f"text {i + 1} of {name}", "a text or a chat's turns", text)
        try:
            tokenised.append(tuple(core_of(engine).prepare(hidden_states_request(text)).prompt_ids))
        except RequestError as error:
            raise TiltError(f"text {i + 1} of {name}: {error}") from None
    if not any(ids[1:] for ids in tokenised):
        raise TiltError(f"{name} has no text of two tokens or more; give whole sentences")
    return tokenised


def _differ_only_at_the_end(toward: Sequence[Ids], away: Sequence[Ids]) -> bool:
    """Returns whether most pairs do so."""
    ends = (max(len(a), len(b), ENDING_TOKENS + 1) - ENDING_TOKENS for a, b in zip(toward, away, strict=True))
    return sum(a[:end] == b[:end] for a, b, end in zip(toward, away, ends, strict=True)) > len(toward) / 2


def _pooled_states(engine: Engine, texts: Sequence[Ids], pool: Pool, advance: Callable[[], object]) -> Tensor:
    """Returns float32 [texts, layers, H]."""
    states = []
    for start in range(0, len(texts), TEXTS_PER_CALL):
        for state in engine.hidden_states(map(list, texts[start : start + TEXTS_PER_CALL]), pool=pool):
            if not state.isfinite().all():
                raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")
            states.append(state)
            advance()
    return torch.stack(states)


def _project_out(states: Tensor, sink: Tensor) -> Tensor:
    """Takes the first token's direction out of `states` [texts, H].

    That token is an attention sink, whose norm can be a hundred times the others'. Its share of a mean is 1 / length,
    so a direction with any part along it would measure the length of a text.
    """
    unit = F.normalize(sink, dim=0)
    return states - (states @ unit)[:, None] * unit


def fit_direction(toward: Tensor, away: Tensor, method: Literal["mean", "pca"]) -> tuple[Tensor, float]:
    """Returns the direction [H] from states [texts, H], and the reading halfway between the two sets' means."""
    means = toward.mean(0), away.mean(0)
    direction = means[0] - means[1]
    if method == "pca":  # with each pair centred on its own midpoint, the states are ± half of its difference
        component = _top_singular_vector(toward - away)
        direction = (direction @ component) * component
    return direction, float(F.normalize(direction, dim=0) @ (means[0] + means[1]) / 2)


def _top_singular_vector(rows: Tensor) -> Tensor:
    """Subspace iteration, since a full SVD for every block and fold would take longer than the model does."""
    basis = torch.randn(rows.shape[1], PCA_RANK, generator=torch.Generator().manual_seed(0), dtype=rows.dtype)
    for _ in range(PCA_ITERATIONS):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    return basis @ torch.linalg.svd(rows @ basis, full_matrices=False).Vh[0]


def assign_folds(toward: Sequence[Hashable], away: Sequence[Hashable], paired: bool, seed: int) -> list[Tensor]:
    """Returns each side's fold numbers, or nothing if a side cannot fill every fold.

    A text stays with its copies and its partners, so that a sentence with several rewrites is never on both sides of a
    split.
    """
    parents = {text: text for text in (*toward, *away)}

    def root(text: Hashable) -> Hashable:
        while parents[text] != text:
            parents[text] = parents[parents[text]]
            text = parents[text]
        return text

    for first, second in zip(toward, away, strict=True) if paired else ():
        parents[root(first)] = root(second)
    fold_of: dict[Hashable, int] = {}
    for side in (toward, away):
        for text in random.Random(seed).sample(side, len(side)):
            fold_of.setdefault(root(text), len(fold_of) % FOLDS)
    folds = [torch.tensor([fold_of[root(text)] for text in side]) for side in (toward, away)]
    return folds if all(len(side.unique()) == FOLDS for side in folds) else []


def _held_out_margins(
    toward: Tensor, away: Tensor, folds: Sequence[Tensor], method: Literal["mean", "pca"]
) -> list[Tensor]:
    """Returns each text's reading less the threshold, with the direction and the threshold of the other folds."""
    margins = [x.new_empty(len(x)) for x in (toward, away)]
    for fold in range(FOLDS):
        direction, threshold = fit_direction(toward[folds[0] != fold], away[folds[1] != fold], method)
        for margin, states, numbers in zip(margins, (toward, away), folds, strict=True):
            held_out = numbers == fold
            margin[held_out] = states[held_out] @ F.normalize(direction, dim=0) - threshold
    return margins


def separation(toward: Tensor, away: Tensor) -> dict[str, float]:
    """Returns the AUC, the balanced accuracy at a threshold of 0, and Cohen's d, of two sets of readings."""
    ordered = away.sort().values
    ranks = torch.searchsorted(ordered, toward) + torch.searchsorted(ordered, toward, right=True)  # a tie counts half
    scores = {
        "auc": ranks.double().mean() / (2 * len(away)),
        "accuracy": ((toward > 0).double().mean() + (away <= 0).double().mean()) / 2,
        "effect_size": (toward.mean() - away.mean()) / ((toward.var() + away.var()) / 2).sqrt().clamp(min=1e-12),
    }
    return {name: round(float(score), 4) for name, score in scores.items()}
