"""Scores filled rating sheets, one for each rater."""

import itertools
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tiltlm.evaluation import inference
from tiltlm.evaluation.sheets import FORMAT, FORMAT_VERSION
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import refuse_lfs_pointer
from tiltlm_engine.base.tables import cell_text, open_table

CHOICES = {"a": -1.0, "b": 1.0, "tie": 0.0, "both": 0.0, "neither": 0.0}
Ratings = dict[str, float]  # by item; one left blank is absent


def score_sheets(sheets: Sequence[Path], key_file: Path) -> dict[str, Any]:
    key = _read_key(key_file)
    raters = [_read_sheet(sheet, key) for sheet in sheets]
    report: dict[str, Any] = {"raters": len(raters), "items": len(key["items"]), "scales": {}}
    for column in key["columns"]:
        if any(ratings := [rater[column] for rater in raters]):
            by_item = {item: [own[item] for own in ratings if item in own] for item in key["items"]}
            means = {item: statistics.fmean(given) for item, given in by_item.items() if given}
            scored = _preferences(means, key) if key["pairs"] else _means(means, key)
            report["scales"][column] = {"rated": len(means), **scored, "kappa": _agreement(ratings)}
    if not report["scales"]:
        raise TiltError("the sheets hold no ratings")
    return report


def _means(means: Ratings, key: dict[str, Any]) -> dict[str, Any]:
    """An item counts once, with its raters' mean."""
    names = key["sets"]
    sides = [[mean for item, mean in means.items() if key["items"][item][0][0] == at] for at in range(len(names))]
    sets = [{"name": name, "mean": inference.mean(side)} for name, side in zip(names, sides, strict=True)]
    tests = [
        {"sets": [names[a], names[b]], "mann_whitney_p": inference.rank_test(one, other, paired=False)["p"]}
        | {"t_test_p": inference.t_test(one, other)}
        for (a, one), (b, other) in itertools.combinations(enumerate(sides), 2)
        if one and other
    ]
    return {"sets": sets, "tests": tests}


def _preferences(means: Ratings, key: dict[str, Any]) -> dict[str, Any]:
    """An item goes to the text that more of its raters chose."""
    winners = [key["items"][item][mean > 0][0] if mean else None for item, mean in means.items()]
    sets = [
        {"name": name, "preferred": inference.share([winner == at for winner in winners])}
        | {"binomial_p": inference.sign_test(winners.count(at), winners.count(1 - at))}
        for at, name in enumerate(key["sets"])
    ]
    return {"sets": sets, "ties": winners.count(None)}


def _agreement(ratings: list[Ratings]) -> dict[str, float | None]:
    """The mean over pairs of raters, on the items that both rated."""
    both = [[(one[x], other[x]) for x in one if x in other] for one, other in itertools.combinations(ratings, 2)]
    report = {}
    for name, power in (("linear", 1), ("quadratic", 2)):
        kappas = [inference.weighted_kappa([a for a, _ in x], [b for _, b in x], power) for x in both if x]
        known = [kappa for kappa in kappas if kappa is not None]
        report[name] = statistics.fmean(known) if known else None
    return report


def _read_key(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        key = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TiltError(f"cannot read the key {path} ({error}); give the one written with the sheet as --key") from None
    if not isinstance(key, dict) or key.get("format") != FORMAT:
        raise TiltError(f"{path} is not the key of a rating sheet")
    if key.get("format_version") != FORMAT_VERSION:
        raise TiltError(f"{path} has format version {key.get('format_version')}; upgrade tiltlm to read it")
    return key


def _read_sheet(path: Path, key: dict[str, Any]) -> dict[str, Ratings]:
    ratings: dict[str, Ratings] = {column: {} for column in key["columns"]}
    with open_table(path) as table:
        if not table.find_header(*([name] for name in ("item", *ratings))):
            raise TiltError(f"no header names the columns item, {', '.join(ratings)}")
        seen = set()
        for place, cells in table.select("item", *ratings):
            item, *given = (cell_text(cell).strip().lower() for cell in cells)
            if item not in key["items"] or item in seen:
                raise TiltError(f"{place}: the item {item!r} is {'repeated' if item in seen else 'not in the key'}")
            seen.add(item)
            for column, cell in zip(ratings, given, strict=True):
                if cell:
                    ratings[column][item] = _rating(cell, key["pairs"], f"{place}: {column}")
    return ratings


def _rating(cell: str, pairs: bool, where: str) -> float:
    if pairs and cell in CHOICES:
        return CHOICES[cell]
    if not pairs and re.fullmatch(r"-?\d{1,6}([.,]\d+)?", cell):
        return float(cell.replace(",", "."))
    raise TiltError(f"{where} must be {'a, b or tie' if pairs else 'a number'}, not {cell!r}")
