"""Measuring generated text from Python. Reports are plain dictionaries, the same as the command's JSON."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tiltlm.evaluation.diversity import loops
from tiltlm.evaluation.judging import HYPOTHESIS, Judge
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.samples import SampleSet, Source, pair_up, read_sets
from tiltlm.evaluation.sheets import key_path, write_rating_sheet
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.config import choose_device
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import OneOrMore, Phrase, check

if TYPE_CHECKING:
    from tiltlm.evaluation.report import Scores

__all__ = ["evaluate", "score_ratings", "write_rating_sheet"]
PERPLEXITY_MODEL = "openai-community/gpt2-large"
Location = str | os.PathLike[str]
Phrases = OneOrMore[Phrase]


def evaluate(
    samples: Source,
    other: Source | None = None,
    *more: Source,
    classifier: Location | None = SENTIMENT_CLASSIFIER,
    perplexity_model: Location | None = PERPLEXITY_MODEL,
    label: str | None = None,
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = HYPOTHESIS,
    judge_prompt: bool = True,
    score_prompt: bool = False,
    corpus: Location | Corpus | None = None,
    context: str | Sequence[str] = (),
    bag: str | Sequence[str] = (),
    by_label: bool = False,
    device: str | torch.device | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> dict[str, Any]:
    """Measure a batch's output, or completions. Any further sets are each compared with the first.

    A model given as None or "none" leaves its measure out. A `corpus` with a `context`, or a `bag` of words, gives a
    topic. `progress` is told a stage, and what further share of it is done.
    """
    from tiltlm.evaluation import report, wording

    judged_by, scored_by = (
        None if str(x).lower() == "none" or not x else os.fspath(x) for x in (classifier, perplexity_model)
    )
    if (corpus is None) != (not context):
        raise TiltError("a corpus and a context go together")
    sets = [_labelled(own, label) for own in read_sets([samples, *([] if other is None else [other]), *more])]
    topic = wording.topic_words(corpus, check("context", context, Phrases), check("bag", bag, Phrases))
    everything, place = [sample for own in sets for sample in own.samples], choose_device(device)

    def advance(stage: str) -> Callable[[float], object]:
        return lambda count: progress and progress(stage, count / len(everything))

    labels = {sample.label for sample in everything if sample.label}
    if judged_by and not labels:
        logging.getLogger("tiltlm").info("accuracy is left out: no sample has a label, and none is given")
    judge = Judge(judged_by, place, rename, classes, hypothesis, judge_prompt, labels, advance("judging"))
    scores = [judge.accuracy(own.samples) for own in sets]
    scorer = Perplexity(scored_by, place) if scored_by else None
    for own, found in zip(sets, scores, strict=True):
        texts = [sample.text for sample in own.samples]
        if scorer:
            scored = [("", x.prompt + x.text) if score_prompt else (x.prompt, x.text) for x in own.samples]
            found["perplexity"] = scorer.of(scored, advance("perplexity"))
        found["rarity"], found["looping"] = wording.rarities(texts), [loops(sample.tokens) for sample in own.samples]
        found |= {"on_topic": wording.topic_shares(texts, topic)} if corpus is not None or bag else {}

    summaries = [
        {"name": own.name, "failed": own.failed, **report.summary(own.samples, found)}
        | ({"labels": report.by_label(own.samples, found)} if by_label else {})
        for own, found in zip(sets, scores, strict=True)
    ]
    tests = [_compared(sets[0], own, scores[0], found, judge) for own, found in zip(sets[1:], scores[1:], strict=True)]
    made = {"classifier": judged_by if judge.given else None, "perplexity_model": scored_by, "sets": summaries}
    return made | ({"comparisons": tests} if tests else {}) | ({"comparison": tests[0]} if len(tests) == 1 else {})


def score_ratings(*sheets: Location, key: Location | None = None) -> dict[str, Any]:
    """Means, agreement and tests from filled sheets, one for each rater. By default the key lies beside one."""
    from tiltlm.evaluation.ratings import score_sheets

    paths = [Path(sheet) for sheet in sheets]
    found = Path(key) if key else next(filter(Path.exists, map(key_path, paths)), None)
    if not found:
        raise TiltError("no key lies beside these sheets; give the one written with the sheet as --key")
    return score_sheets(paths, found)


def _labelled(own: SampleSet, label: str | None) -> SampleSet:
    return replace(own, samples=[replace(sample, label=label.lower()) for sample in own.samples]) if label else own


def _compared(one: SampleSet, other: SampleSet, first: "Scores", second: "Scores", judge: Judge) -> dict[str, Any]:
    """Within a pair, a sample with no label, as an unsteered one is, is judged by its partner's."""
    from tiltlm.evaluation.report import comparison, picked

    if not (pairs := pair_up(one, other)):
        return comparison(one.samples, other.samples, first, second, False)
    labels, sides, scores = [one.samples[a].label or other.samples[b].label for a, b in pairs], [], []
    for own, found, places in zip((one, other), (first, second), zip(*pairs, strict=True), strict=True):
        sides.append([replace(own.samples[at], label=label) for at, label in zip(places, labels, strict=True)])
        scores.append(picked(found, places))
        if any(label and not own.samples[at].label for at, label in zip(places, labels, strict=True)):
            scores[-1] |= judge.accuracy(sides[-1])
    return comparison(sides[0], sides[1], scores[0], scores[1], True)
