"""Writes a shuffled, blind sheet for people to rate, and the key that says where each row came from."""

import json
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tiltlm.evaluation.samples import SampleSet, Source, pair_up, read_sets
from tiltlm.spreadsheets import as_text, write_rows
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Integer, OneOrMore, Phrase, check
from tiltlm_engine.base.files import replacing

FORMAT, FORMAT_VERSION = "tiltlm-rating-key", 1
CHOICE = "choice"
SHOWN = ("item", "prompt", "text", "goal", "text a", "text b")


def key_path(sheet: Path) -> Path:
    return sheet.with_name(sheet.name + ".key.json")


def write_rating_sheet(
    path: str | os.PathLike[str],
    *sources: Source,
    scales: Sequence[str] = ("fluency",),
    pairs: bool = False,
    most: int | None = None,
    seed: int | None = None,
) -> Path:
    """Write a shuffled, blind CSV sheet, and beside it the key, which raters must not see. Gives the key's path."""
    if not sources:
        raise TiltError("a sheet needs samples")
    most = None if most is None else check("most", most, Integer, ge=1)
    path, sets = Path(path), read_sets(sources)
    for taken in (path, key_path(path)):
        if taken.exists():
            raise TiltError(f"{taken} exists, and ratings may depend on it; choose another name")
    scales = [scale.strip().lower() for scale in check("scales", scales, OneOrMore[Phrase])]
    if not scales or len({*scales, *SHOWN, ""}) != len(scales) + len(SHOWN) + 1:
        raise TiltError(f"scales need distinct names, other than {', '.join(SHOWN)}")
    shuffler = random.Random(seed)
    rows = _pair_rows(sets, most, shuffler) if pairs else _single_rows(sets, most, shuffler)
    shuffler.shuffle(rows)

    # An item's name tells this sheet from another, and no spreadsheet takes it for a number or a date.
    tag = "".join(shuffler.choices("bcdfghjklmnpqrstvwxz", k=4))
    items = {f"{tag}{number}": row for number, row in enumerate(rows, 1)}
    header = ["item", "prompt", "goal", "text a", "text b", CHOICE] if pairs else ["item", "prompt", "text", *scales]
    key = {"format": FORMAT, "format_version": FORMAT_VERSION, "sets": [own.name for own in sets], "pairs": pairs}
    key |= {"columns": [CHOICE] if pairs else scales, "items": {item: origin for item, (_, origin) in items.items()}}
    with replacing(path) as sheet, replacing(key_path(path)) as secret:
        secret.write_text(json.dumps(key) + "\n", encoding="utf-8")
        table = [header, *([item, *cells] for item, (cells, _) in items.items())]
        write_rows(sheet, ([*map(as_text, cells), *[""] * (len(header) - len(cells))] for cells in table))
    return key_path(path)


def _single_rows(sets: Sequence[SampleSet], most: int | None, shuffler: random.Random) -> list[Any]:
    return [
        ([sample.prompt, sample.text], [[number, *sample.key]])
        for number, own in enumerate(sets)
        for sample in shuffler.sample(own.samples, min(most or len(own.samples), len(own.samples)))
    ]


def _pair_rows(sets: Sequence[SampleSet], most: int | None, shuffler: random.Random) -> list[Any]:
    pairs = pair_up(*sets) if len(sets) == 2 else []
    if not pairs:
        raise TiltError("a sheet of pairs needs two files whose rows have the same ids and prompts")
    rows = []
    for places in shuffler.sample(pairs, min(most or len(pairs), len(pairs))):
        sides = shuffler.sample([0, 1], 2)
        a, b = (sets[side].samples[places[side]] for side in sides)
        rows.append(([a.prompt, a.label or b.label or "", a.text, b.text], [[side, *a.key] for side in sides]))
    return rows
