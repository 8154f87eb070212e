"""Measuring generated text from Python. Reports are plain dictionaries, the same as the command's JSON."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.diversity import loops
from tiltlm.evaluation.judging import HYPOTHESIS, SENTIMENTS, verdicts
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.samples import SampleSet, Source, pair_up, read_sets
from tiltlm.evaluation.sheets import key_path, write_sheet
from tiltlm_engine.assets.heads.sentiment import SENTIMENT_CLASSIFIER
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loading import choose_device

PERPLEXITY_MODEL = "openai-community/gpt2-large"
Location = str | os.PathLike[str]


def evaluate(
    samples: Source,
    other: Source | None = None,
    *,
    classifier: Location | None = SENTIMENT_CLASSIFIER,
    perplexity_model: Location | None = PERPLEXITY_MODEL,
    label: str | None = None,
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = HYPOTHESIS,
    judge_prompt: bool = True,
    score_prompt: bool = False,
    device: str | torch.device | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> dict[str, Any]:
    """Accuracy, perplexity and diversity of a batch's output or of completions; with `other`, tests between them.

    A model given as None or "none" leaves its measure out. `progress` is told a stage, and what further share of it
    is done.
    """
    from tiltlm.evaluation.report import comparison, summary

    classifier, perplexity_model = (None if str(x).lower() == "none" else x for x in (classifier, perplexity_model))
    sets = _labelled(read_sets([samples] if other is None else [samples, other]), label)
    everything, place = [sample for own in sets for sample in own.samples], choose_device(device)

    def advance(stage: str) -> Callable[[float], object]:
        return lambda count: progress and progress(stage, count / len(everything))

    scores: dict[str, list[float]] = {}
    wanted = {sample.label for sample in everything if sample.label}
    if classifier and (not wanted or (classifier == SENTIMENT_CLASSIFIER and not rename and wanted - {*SENTIMENTS})):
        reason = "it needs a --classifier for these labels" if wanted else "no sample has a label, and none is given"
        logging.getLogger("tiltlm").info("accuracy is left out: %s", reason)
        classifier = None
    if classifier:
        texts = [sample.prompt * judge_prompt + sample.text for sample in everything]
        judge = Classifier(os.fspath(classifier), place)
        given = verdicts(judge, texts, wanted, advance("judging"), rename, classes, hypothesis)
        scores["accuracy"] = [x.label == y if x.label else math.nan for x, y in zip(everything, given, strict=True)]
    if perplexity_model:
        scored = [("", x.prompt + x.text) if score_prompt else (x.prompt, x.text) for x in everything]
        scores["perplexity"] = Perplexity(os.fspath(perplexity_model), place).of(scored, advance("perplexity"))
    scores["looping"] = [loops(sample.tokens) for sample in everything]

    cut = len(sets[0].samples)
    parts = [{name: values[part] for name, values in scores.items()} for part in (slice(cut), slice(cut, None))]
    report = {
        "classifier": classifier and os.fspath(classifier),
        "perplexity_model": perplexity_model and os.fspath(perplexity_model),
        "sets": [summary(own, part) for own, part in zip(sets, parts, strict=False)],
    }
    return report | ({"comparison": comparison(sets[0], sets[1], parts[0], parts[1])} if len(sets) == 2 else {})


def write_rating_sheet(
    path: Location,
    *sources: Source,
    scales: Sequence[str] = ("fluency",),
    pairs: bool = False,
    most: int | None = None,
    seed: int | None = None,
) -> Path:
    """Write a shuffled, blind CSV sheet, and beside it the key, which raters must not see. Gives the key's path."""
    if not sources:
        raise TiltError("a sheet needs samples")
    most = None if most is None else checks.integer("most", most, 1)
    return write_sheet(Path(path), read_sets(sources), checks.texts("scales", scales), pairs, most, seed)


def score_ratings(*sheets: Location, key: Location | None = None) -> dict[str, Any]:
    """Means, agreement and tests from filled sheets, one for each rater. By default the key lies beside one."""
    from tiltlm.evaluation.ratings import score_sheets

    paths = [Path(sheet) for sheet in sheets]
    found = Path(key) if key else next(filter(Path.exists, map(key_path, paths)), None)
    if not found:
        raise TiltError("no key lies beside these sheets; give the one written with the sheet as --key")
    return score_sheets(paths, found)


def _labelled(sets: list[SampleSet], label: str | None) -> list[SampleSet]:
    """A given label holds for all. Otherwise a sample without one, as an unsteered one is, takes its partner's."""
    labels = [[label.lower() if label else sample.label for sample in own.samples] for own in sets]
    for a, b in pair_up(*sets) if len(sets) == 2 else ():
        labels[0][a] = labels[1][b] = labels[0][a] or labels[1][b]
    return [
        dataclasses.replace(
            own, samples=[dataclasses.replace(x, label=y) for x, y in zip(own.samples, given, strict=True)]
        )
        for own, given in zip(sets, labels, strict=True)
    ]
