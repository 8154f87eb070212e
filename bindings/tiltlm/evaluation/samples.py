"""The samples to measure, from a batch's output or from completions."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltlm.training.labelled import plain_label
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.tables import MISSING, Table, open_table
from tiltlm_engine.outputs import Completion

INPUT = "the input is the output of `tiltlm batch`, or any table of texts"
Source = str | os.PathLike[str] | Iterable[Completion | Mapping[str, Any]]


@dataclass(frozen=True)
class Sample:
    key: tuple[str, str]  # its id and index
    prompt: str
    text: str
    tokens: tuple[int | str, ...]  # words, where the record has no token ids
    label: str | None  # the class that it should have


@dataclass(frozen=True)
class SampleSet:
    name: str
    samples: list[Sample]
    failed: int


def read_samples(source: Source, name: str) -> SampleSet:
    """`name` is for a source that is no file."""
    if not isinstance(source, str | os.PathLike):
        records = (record.to_dict() if isinstance(record, Completion) else record for record in source)
        return _collect(name, ((f"record {number}", record) for number, record in enumerate(records, 1)))
    with open_table(Path(source)) as table:
        if not table.find_header(["text"]) and not table.has_names:
            raise TiltError(f'no column is named "text" (it {table.beginning()}); {INPUT}')
        return _collect(os.fspath(source), ((place, _record(cells, table)) for place, cells in table.records()))


def _record(cells: dict[str, Any], table: Table) -> dict[str, Any]:
    """An empty cell is a field left out. `batch --table` names its own column `text_2` if the input had a `text`."""
    may_be_empty = ("text", "text_2") if not table.separator or cells.get("finish_reason") else ()
    record = {name.casefold(): cell for name, cell in cells.items() if cell != "" or name in may_be_empty}
    ours = ("text", "label", "index") if "finish_reason" in record else ()
    return record | {name: record[f"{name}_2"] for name in ours if f"{name}_2" in record}


def read_sets(sources: Iterable[Source]) -> list[SampleSet]:
    return [read_samples(source, f"set {number}") for number, source in enumerate(sources, 1)]


def pair_up(one: SampleSet, other: SampleSet) -> list[tuple[int, int]]:
    """The places of samples with the same id, index and prompt, and no other label.

    A batch toward several labels ends each id in one, so a row of a plain batch may have several partners.
    """
    places = [{(x.key, x.prompt): place for place, x in enumerate(own.samples)} for own in (one, other)]
    pairs = {(a, b) for a, x in enumerate(one.samples) for key in _keys(x) if (b := places[1].get(key)) is not None}
    pairs |= {(a, b) for b, x in enumerate(other.samples) for key in _keys(x) if (a := places[0].get(key)) is not None}
    return sorted((a, b) for a, b in pairs if len({one.samples[a].label, other.samples[b].label} - {None}) < 2)


def _keys(sample: Sample) -> list[tuple[tuple[str, str], str]]:
    (own_id, index), shorter = sample.key, sample.key[0].rpartition(":")[0]
    return [((name, index), sample.prompt) for name in (own_id, *[shorter] * bool(shorter and sample.label))]


def _collect(name: str, records: Iterable[tuple[str, Any]]) -> SampleSet:
    samples, failed = [], 0
    for place, record in records:
        if isinstance(record, Mapping) and record.get("error"):
            failed += 1
        else:
            samples.append(_sample(place, record))
    if not samples:
        raise TiltError(f"there is no sample to measure{f', only {failed} failures' if failed else ''}")
    return SampleSet(name, samples, failed)


def _sample(place: str, record: Any) -> Sample:
    if not isinstance(record, Mapping) or not isinstance(record.get("text"), str):
        raise TiltError(f'{place} has no "text"; {INPUT}')
    prompt, ids, metadata = record.get("prompt") or "", record.get("token_ids") or [], record.get("metadata")
    if not (isinstance(prompt, str) and isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
        raise TiltError(f'{place}: "prompt" must be text, and "token_ids" a list of numbers')
    holders = [record, metadata] if isinstance(metadata, Mapping) else [record]
    given = (holder.get(key) for holder in holders for key in ("target", "label"))
    labels = (plain_label(label).lower() for label in given if label is not None)
    label = next((label for label in labels if not MISSING.fullmatch(label)), None)
    prompt, text = (part.encode(errors="replace").decode() for part in (prompt, record["text"]))
    key = str(record.get("id", place.split()[-1])), str(record.get("index", 0))
    return Sample(key, prompt, text, tuple(ids or text.split()), label)
