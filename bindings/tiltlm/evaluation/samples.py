"""Reads the samples to evaluate, from a batch's output, any table of texts, or completions."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltlm.evaluation.questions import find_question
from tiltlm.training.data import normalise_label
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.tables import MISSING, Table, open_table
from tiltlm_engine.outputs import Completion

INPUT_HINT = "the input is the output of `tiltlm batch`, or any table of texts"
Source = str | os.PathLike[str] | Iterable[Completion | Mapping[str, Any]]


@dataclass(frozen=True)
class Sample:
    key: tuple[str, str]  # its id and index
    prompt: str
    text: str
    tokens: tuple[int | str, ...]  # without any reasoning. Words, where the record has no token ids
    label: str | None  # the class that it should have
    question: str | None  # that it replies to. None for a plain continuation
    calls_tool: bool


@dataclass(frozen=True)
class SampleSet:
    name: str
    samples: list[Sample]
    failed: int


def read_samples(source: Source, name: str) -> SampleSet:
    """Reads a set of samples from a file, which names it, or from records, which are given `name`."""
    if not isinstance(source, str | os.PathLike):
        records = (record.to_dict() if isinstance(record, Completion) else record for record in source)
        return _build_sample_set(name, ((f"record {number}", record) for number, record in enumerate(records, 1)))
    with open_table(Path(source)) as table:
        if not table.find_header(["text"]) and not table.has_column_names:
            raise TiltError(f'no column is named "text" (it {table.describe()}); {INPUT_HINT}')
        rows = ((location, _row_to_record(cells, table)) for location, cells in table.records())
        return _build_sample_set(os.fspath(source), rows)


def _row_to_record(cells: dict[str, Any], table: Table) -> dict[str, Any]:
    """Returns a table row as a dict with lower-case keys, without empty cells other than an empty generated text.

    A row with a `finish_reason` is `tiltlm batch` output, where `text_2` is the output if the input had a `text` too.
    """
    may_be_empty = ("text", "text_2") if not table.separator or cells.get("finish_reason") else ()
    record = {name.casefold(): cell for name, cell in cells.items() if cell != "" or name in may_be_empty}
    output_columns = ("text", "label", "index") if "finish_reason" in record else ()
    return record | {name: record[f"{name}_2"] for name in output_columns if f"{name}_2" in record}


def read_sets(sources: Iterable[Source]) -> list[SampleSet]:
    return [read_samples(source, f"set {number}") for number, source in enumerate(sources, 1)]


def with_prompts_as_questions(sample_set: SampleSet) -> SampleSet:
    """Takes a sample's whole prompt as its question, where it has no other."""
    samples = [replace(x, question=x.question or x.prompt.strip() or None) for x in sample_set.samples]
    if not any(sample.question for sample in samples):
        raise TiltError(f'--chat takes each prompt as a question, but {sample_set.name} has no "prompt" or "question"')
    return replace(sample_set, samples=samples)


def pair_up(one: SampleSet, other: SampleSet) -> list[tuple[int, int]]:
    """Returns the index pairs of samples with the same id, index and prompt, and no conflicting labels.

    A run steered toward several labels has ids such as `7:positive`, which all pair with an unsteered run's `7`.
    """
    in_one, in_other = ({(x.key, x.prompt): i for i, x in enumerate(side.samples)} for side in (one, other))
    pairs = {(a, in_other[key]) for a, x in enumerate(one.samples) for key in _pairing_keys(x) if key in in_other}
    pairs |= {(in_one[key], b) for b, x in enumerate(other.samples) for key in _pairing_keys(x) if key in in_one}
    return sorted((a, b) for a, b in pairs if len({one.samples[a].label, other.samples[b].label} - {None}) < 2)


def _pairing_keys(sample: Sample) -> list[tuple[tuple[str, str], str]]:
    """Returns the keys that find this sample's counterpart in another run, for a paired comparison of the two."""
    sample_id, index = sample.key
    stem = sample_id.rpartition(":")[0]  # a steered run's id "7:positive" also pairs with an unsteered run's "7"
    return [((name, index), sample.prompt) for name in ([sample_id, stem] if stem and sample.label else [sample_id])]


def _build_sample_set(name: str, records: Iterable[tuple[str, Any]]) -> SampleSet:
    samples, failed = [], 0
    for location, record in records:
        if isinstance(record, Mapping) and record.get("error"):
            failed += 1
        else:
            samples.append(_parse_sample(location, record))
    if not samples:
        raise TiltError(f"there is no sample to measure{f', only {failed} failures' if failed else ''}")
    return SampleSet(name, samples, failed)


def _parse_sample(location: str, record: Any) -> Sample:
    """Validates a record as a sample. The label it should have is a `target` or `label`, in it or its metadata."""
    if not isinstance(record, Mapping) or not isinstance(record.get("text"), str):
        raise TiltError(f'{location} has no "text"; {INPUT_HINT}')
    prompt, ids, metadata = record.get("prompt") or "", record.get("token_ids") or [], record.get("metadata")
    if not (isinstance(prompt, str) and isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
        raise TiltError(f'{location}: "prompt" must be text, and "token_ids" a list of numbers')
    holders = [record, metadata] if isinstance(metadata, Mapping) else [record]
    raw_labels = (holder.get(key) for holder in holders for key in ("target", "label"))
    labels = (normalise_label(label).lower() for label in raw_labels if label is not None)
    label = next((label for label in labels if not MISSING.fullmatch(label)), None)
    parts = prompt, record["text"], find_question(record) or ""
    prompt, text, question = (part.encode(errors="replace").decode() for part in parts)
    ids = ids[reasoning:] if isinstance(reasoning := record.get("reasoning_tokens"), int) else ids
    key = str(record.get("id", location.split()[-1])), str(record.get("index", 0))  # default id: the row number
    return Sample(
        key, prompt, text, tuple(ids or text.split()), label, question or None, bool(record.get("tool_calls"))
    )
