"""Writes a shuffled, blind sheet for people to rate, and the key that says where each row came from."""

import json
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tiltlm.evaluation.samples import SampleSet, Source, pair_up, read_sets
from tiltlm.spreadsheets import escape_formula, write_csv
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Integer, OneOrMore, Phrase, check
from tiltlm_engine.base.files import atomic_write

FORMAT, FORMAT_VERSION = "tiltlm-rating-key", 1
CHOICE = "choice"
FIXED_COLUMNS = ("item", "prompt", "text", "goal", "text a", "text b")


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
    """Write a shuffled, blind CSV sheet, and beside it a key, which raters must not see. Returns the key's path."""
    if not sources:
        raise TiltError("a sheet needs samples")
    most = None if most is None else check("most", most, Integer, ge=1)
    path, sets = Path(path), read_sets(sources)
    for target in (path, key_path(path)):
        if target.exists():
            raise TiltError(f"{target} exists, and ratings may depend on it; choose another name")
    scales = [scale.strip().lower() for scale in check("scales", scales, OneOrMore[Phrase])]
    if not scales or len({*scales, *FIXED_COLUMNS, ""}) != len(scales) + len(FIXED_COLUMNS) + 1:
        raise TiltError(f"scales need distinct names, other than {', '.join(FIXED_COLUMNS)}")
    rng = random.Random(seed)
    rows = _pair_rows(sets, most, rng) if pairs else _single_rows(sets, most, rng)
    rng.shuffle(rows)

    # An item's name tells this sheet from another, and no spreadsheet takes it for a number or a date.
    tag = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=4))
    items = {f"{tag}{number}": row for number, row in enumerate(rows, 1)}
    header = ["item", "prompt", "goal", "text a", "text b", CHOICE] if pairs else ["item", "prompt", "text", *scales]
    key = {"format": FORMAT, "format_version": FORMAT_VERSION, "sets": [x.name for x in sets], "pairs": pairs}
    key |= {"columns": [CHOICE] if pairs else scales, "items": {item: origin for item, (_, origin) in items.items()}}
    with atomic_write(path) as sheet, atomic_write(key_path(path)) as key_file:
        key_file.write_text(json.dumps(key) + "\n", encoding="utf-8")
        table = [header, *([item, *cells] for item, (cells, _) in items.items())]
        write_csv(sheet, ([*map(escape_formula, cells), *[""] * (len(header) - len(cells))] for cells in table))
    return key_path(path)


def _single_rows(sets: Sequence[SampleSet], limit: int | None, rng: random.Random) -> list[Any]:
    """Returns up to `limit` random samples of each set, each as (sheet cells, [[set index, id, sample index]])."""
    return [
        ([sample.prompt, sample.text], [[number, *sample.key]])
        for number, side in enumerate(sets)
        for sample in rng.sample(side.samples, min(limit or len(side.samples), len(side.samples)))
    ]


def _pair_rows(sets: Sequence[SampleSet], limit: int | None, rng: random.Random) -> list[Any]:
    """Returns up to `limit` A/B rows, sides shuffled, each as (sheet cells, each side's set, id and sample index)."""
    pairs = pair_up(*sets) if len(sets) == 2 else []
    if not pairs:
        raise TiltError("a sheet of pairs needs two files whose rows have the same ids and prompts")
    rows = []
    for pair in rng.sample(pairs, min(limit or len(pairs), len(pairs))):
        sides = rng.sample([0, 1], 2)
        a, b = (sets[side].samples[pair[side]] for side in sides)
        rows.append(([a.prompt, a.label or b.label or "", a.text, b.text], [[side, *a.key] for side in sides]))
    return rows
