"""The Python API for evaluating generated text. Reports are plain dictionaries, the same as the command's JSON."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tiltlm.evaluation.judge import Judge
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.relevance import MIN_SIMILARITY, RELEVANCE_MODEL, Relevance
from tiltlm.evaluation.samples import SampleSet, Source, pair_up, read_sets, with_prompts_as_questions
from tiltlm.evaluation.sheets import key_path, write_rating_sheet
from tiltlm.evaluation.verdicts import (
    Verdict,
    check_verdicts_file,
    list_verdicts,
    successes,
    verdict_scores,
    write_verdicts,
)
from tiltlm_engine.assets.classifier import HYPOTHESIS
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.config import choose_device
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Number, OneOrMore, Phrase, check

if TYPE_CHECKING:
    from tiltlm.evaluation.report import Scores

__all__ = ["evaluate", "judge_samples", "score_ratings", "write_rating_sheet"]
PERPLEXITY_MODEL = "openai-community/gpt2-large"
Location = str | os.PathLike[str]
Phrases = OneOrMore[Phrase]


def evaluate(
    samples: Source,
    other: Source | None = None,
    *more: Source,
    classifier: Location | None = SENTIMENT_CLASSIFIER,
    perplexity_model: Location | None = PERPLEXITY_MODEL,
    relevance_model: Location | None = RELEVANCE_MODEL,
    min_similarity: float = MIN_SIMILARITY,
    chat: bool = False,
    label: str | None = None,
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = HYPOTHESIS,
    judge_prompt: bool | None = None,
    score_prompt: bool = False,
    corpus: Location | Corpus | None = None,
    context: str | Sequence[str] = (),
    bag: str | Sequence[str] = (),
    by_label: bool = False,
    verdicts: Location | bool = False,
    device: str | torch.device | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> dict[str, Any]:
    """Measure a batch's output, or completions. Any further sets are each compared with the first.

    A model given as None or "none" leaves its measure out. A `corpus` with a `context`, or a `bag` of words, gives a
    topic. Each sample's `verdicts` go to that file, or with True into its set's report. `progress` is called with a
    stage's name, and the further fraction of it that is done.
    """
    from tiltlm.evaluation import report, word_metrics

    judge_name, scorer_name, relevance_name = map(model_name, (classifier, perplexity_model, relevance_model))
    min_similarity = check("min_similarity", min_similarity, Number, ge=-1, le=1)
    if (corpus is None) != (not context):
        raise TiltError("a corpus and a context go together")
    if verdicts_file := None if isinstance(verdicts, bool) or not verdicts else Path(verdicts):
        check_verdicts_file(verdicts_file)
    sets = read_sets([samples, *([] if other is None else [other]), *more])
    if label:
        sets = [replace(x, samples=[replace(sample, label=label.lower()) for sample in x.samples]) for x in sets]
    if chat:
        sets = list(map(with_prompts_as_questions, sets))
    topic = word_metrics.topic_words(corpus, check("context", context, Phrases), check("bag", bag, Phrases))
    pooled = [sample for sample_set in sets for sample in sample_set.samples]
    device = choose_device(device)

    def advance(stage: str) -> Callable[[float], object]:
        return lambda count: progress and progress(stage, count / len(pooled))

    labels = {sample.label for sample in pooled if sample.label}
    if judge_name and not labels:
        logging.getLogger("tiltlm").info("accuracy is left out: no sample has a label, and none is given")
    has_questions = any(sample.question for sample in pooled)
    relevance = Relevance(relevance_name, device, min_similarity) if relevance_name and has_questions else None
    judge = Judge(judge_name, device, rename, classes, hypothesis, judge_prompt, labels, advance("judging"))
    accuracies = [judge.accuracy(sample_set.samples).get("accuracy") for sample_set in sets]
    scorer = Perplexity(scorer_name, device) if scorer_name else None
    summaries, set_scores, listed = [], [], list[Verdict]()
    for sample_set, accuracy in zip(sets, accuracies, strict=True):
        texts = [sample.text for sample in sample_set.samples]
        answers = relevance.answers(sample_set.samples, advance("relevance")) if relevance else [None] * len(texts)
        set_scores.append(scores := verdict_scores(sample_set.samples, accuracy, answers))
        if scorer:
            pairs = [("", x.prompt + x.text) if score_prompt else (x.prompt, x.text) for x in sample_set.samples]
            scores["perplexity"] = scorer.score(pairs, advance("perplexity"))
        scores["rarity"] = word_metrics.rarities(texts)
        if corpus is not None or bag:
            scores["on_topic"] = word_metrics.topic_fractions(texts, topic)
        summary = {"name": sample_set.name, "failed": sample_set.failed, **report.summarise(sample_set.samples, scores)}
        summary["questions"] = sum(sample.question is not None for sample in sample_set.samples)
        if by_label:
            summary["labels"] = report.summarise_by_label(sample_set.samples, scores)
        if verdicts_file:
            listed += [{"set": sample_set.name} | x for x in list_verdicts(sample_set.samples, scores, answers)]
        elif verdicts:
            summary["verdicts"] = list_verdicts(sample_set.samples, scores, answers)
        summaries.append(summary)
    if verdicts_file:
        write_verdicts(verdicts_file, listed)

    tests = [_compare_sets(sets[0], sets[i], set_scores[0], set_scores[i], judge) for i in range(1, len(sets))]
    result = {
        "classifier": judge_name if judge.predictions else None,
        "perplexity_model": scorer_name,
        "relevance_model": relevance_name if relevance else None,
        "sets": summaries,
    }
    return result | ({"comparisons": tests} if tests else {}) | ({"comparison": tests[0]} if len(tests) == 1 else {})


def judge_samples(samples: Source, **options: Any) -> list[Verdict]:
    """Returns each sample's verdicts, in order, without the failed requests. It takes the keywords of `evaluate`."""
    return evaluate(samples, perplexity_model=None, verdicts=True, **options)["sets"][0]["verdicts"]


def model_name(model: Location | None) -> str | None:
    """Returns None for a model that is turned off."""
    return None if not model or str(model).lower() == "none" else os.fspath(model)


def score_ratings(*sheets: Location, key: Location | None = None) -> dict[str, Any]:
    """Returns mean ratings, raters' agreement and significance tests from filled rating sheets, one for each rater.

    `key` is the file that says which set each blinded text came from. By default it is looked for beside the sheets.
    """
    from tiltlm.evaluation.ratings import score_sheets

    paths = [Path(sheet) for sheet in sheets]
    key_file = Path(key) if key else next(filter(Path.exists, map(key_path, paths)), None)
    if not key_file:
        raise TiltError("no key lies beside these sheets; give the one written with the sheet as --key")
    return score_sheets(paths, key_file)


def _compare_sets(one: SampleSet, other: SampleSet, first: "Scores", second: "Scores", judge: Judge) -> dict[str, Any]:
    """Compares two sets, pairwise if their samples pair up. An unlabelled sample is judged by its partner's label."""
    from tiltlm.evaluation.report import compare_scores, select_scores

    if not (pairs := pair_up(one, other)):
        return compare_scores(one.samples, other.samples, first, second, paired=False)
    labels = [one.samples[a].label or other.samples[b].label for a, b in pairs]
    sides, side_scores = [], []
    for sample_set, scores, indices in zip((one, other), (first, second), zip(*pairs, strict=True), strict=True):
        sides.append([replace(sample_set.samples[i], label=label) for i, label in zip(indices, labels, strict=True)])
        side_scores.append(select_scores(scores, indices))
        if any(label and not sample_set.samples[i].label for i, label in zip(indices, labels, strict=True)):
            side_scores[-1] |= judge.accuracy(sides[-1])
            side_scores[-1]["success"] = successes(side_scores[-1])
    return compare_scores(sides[0], sides[1], side_scores[0], side_scores[1], paired=True)
