"""Each sample's verdicts: whether it has the attribute, answers its question and loops. A file can list them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltlm.evaluation.diversity import is_looping
from tiltlm.evaluation.relevance import Answer
from tiltlm.evaluation.samples import Sample
from tiltlm.spreadsheets import escape_formula, write_csv
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import atomic_write, check_output

if TYPE_CHECKING:
    from tiltlm.evaluation.report import Scores

SEPARATORS = {".csv": ",", ".tsv": "\t"}
FIRST_BYTES = b'{"set": ', b'\xef\xbb\xbf"set"'  # of the files that `write_verdicts` writes
Verdict = dict[str, Any]


def verdict_scores(
    samples: Sequence[Sample], accuracy: Sequence[float] | None, answers: Sequence[Answer | None]
) -> dict[str, list[float]]:
    """Returns each measure's 0 or 1 for each sample, or NaN where it does not apply.

    Success needs a verdict on the attribute, so that it means the same in every set. A sample with no question can
    succeed without answering one.
    """
    scores: dict[str, list[float]] = {"accuracy": list(accuracy or [math.nan] * len(samples))}
    scores["answering"] = [math.nan if answer is None else answer.fault is None for answer in answers]
    scores["looping"] = [is_looping(sample.tokens) for sample in samples]
    return scores | {"success": successes(scores)}


def successes(scores: "Scores") -> list[float]:
    verdicts = zip(scores["accuracy"], scores["answering"], scores["looping"], strict=True)
    return [attribute * (answering != 0 and not looping) for attribute, answering, looping in verdicts]


def list_verdicts(samples: Sequence[Sample], scores: "Scores", answers: Sequence[Answer | None]) -> list[Verdict]:
    """Returns a record for each sample. A verdict that does not apply is None."""
    names = {"attribute": "accuracy", "answering": "answering", "looping": "looping", "success": "success"}
    return [
        {"id": sample.key[0], "index": sample.key[1], "label": sample.label}
        | {name: None if math.isnan(scores[key][i]) else bool(scores[key][i]) for name, key in names.items()}
        | {"fault": answer and answer.fault, "similarity": answer and round(answer.similarity, 4)}
        | {"question": sample.question, "prompt": sample.prompt, "text": sample.text}
        for i, (sample, answer) in enumerate(zip(samples, answers, strict=True))
    ]


def check_verdicts_file(path: Path) -> None:
    """Raises unless verdicts can be written to `path`, and would replace nothing but verdicts."""
    if path.suffix.lower() not in (".jsonl", *SEPARATORS):
        raise TiltError(f"verdicts need a .jsonl, .csv or .tsv file, not {path}")
    check_output(path, "a file of verdicts", _holds_verdicts)


def write_verdicts(path: Path, verdicts: Sequence[Verdict]) -> None:
    with atomic_write(path) as temp_path:
        if separator := SEPARATORS.get(path.suffix.lower()):
            write_csv(temp_path, [verdicts[0], *(map(_cell, verdict.values()) for verdict in verdicts)], separator)
        else:
            temp_path.write_text("".join(json.dumps(verdict) + "\n" for verdict in verdicts), encoding="utf-8")


def _cell(value: Any) -> str:
    return escape_formula(value) if isinstance(value, str) else "" if value is None else json.dumps(value)


def _holds_verdicts(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.readline(1 << 16)
    return start.startswith(FIRST_BYTES) and b'"answering"' in start
