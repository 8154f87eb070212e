"""Scores the sheets in which people rated sets of texts blind. A key file says which set each item came from."""

import itertools
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tiltlm.evaluation import uncertainty
from tiltlm.evaluation.sheets import FORMAT, FORMAT_VERSION
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import refuse_lfs_pointer
from tiltlm_engine.base.tables import cell_text, open_table

CHOICES = {"a": -1.0, "b": 1.0, "tie": 0.0, "both": 0.0, "neither": 0.0}
Ratings = dict[str, float]  # by item; one left blank is absent


def score_sheets(sheets: Sequence[Path], key_file: Path) -> dict[str, Any]:
    """Returns each scale's means or preferences by set, its significance tests, and the raters' agreement."""
    key = _read_key(key_file)
    raters = [_read_sheet(sheet, key) for sheet in sheets]
    report: dict[str, Any] = {"raters": len(raters), "items": len(key["items"]), "scales": {}}
    for column in key["columns"]:
        if any(ratings := [rater[column] for rater in raters]):
            by_item = {item: [rater[item] for rater in ratings if item in rater] for item in key["items"]}
            means = {item: statistics.fmean(values) for item, values in by_item.items() if values}
            scored = _compare_preferences(means, key) if key["pairs"] else _compare_means(means, key)
            report["scales"][column] = {"rated": len(means), **scored, "kappa": _agreement(ratings)}
    if not report["scales"]:
        raise TiltError("the sheets hold no ratings")
    return report


def _compare_means(means: Ratings, key: dict[str, Any]) -> dict[str, Any]:
    """Returns each set's mean rating, and tests between the sets. An item counts once, with its raters' mean."""
    names = key["sets"]  # below, `key["items"][item][0][0]` is the index of the set that the item came from
    sides = [[mean for item, mean in means.items() if key["items"][item][0][0] == i] for i in range(len(names))]
    sets = [{"name": name, "mean": uncertainty.mean(side)} for name, side in zip(names, sides, strict=True)]
    tests = [
        {"sets": [names[a], names[b]], "mann_whitney_p": uncertainty.rank_test(one, other, paired=False)["p"]}
        | {"t_test_p": uncertainty.t_test(one, other)}
        for (a, one), (b, other) in itertools.combinations(enumerate(sides), 2)
        if one and other
    ]
    return {"sets": sets, "tests": tests}


def _compare_preferences(means: Ratings, key: dict[str, Any]) -> dict[str, Any]:
    """Returns how often each set was preferred, with a sign test. An item goes to the text that more raters chose."""
    # A vote is -1 for text a and +1 for text b. The key gives each text's origin, which starts with its set's index.
    winners = [key["items"][item][mean > 0][0] if mean else None for item, mean in means.items()]
    sets = [
        {"name": name, "preferred": uncertainty.proportion([winner == i for winner in winners])}
        | {"binomial_p": uncertainty.sign_test(winners.count(i), winners.count(1 - i))}
        for i, name in enumerate(key["sets"])
    ]
    return {"sets": sets, "ties": winners.count(None)}


def _agreement(ratings: list[Ratings]) -> dict[str, float | None]:
    """Returns Cohen's linear and quadratic kappa, averaged over pairs of raters on the items that both rated."""
    both = [[(one[x], other[x]) for x in one if x in other] for one, other in itertools.combinations(ratings, 2)]
    report = {}
    for name, power in (("linear", 1), ("quadratic", 2)):
        kappas = [uncertainty.weighted_kappa([a for a, _ in x], [b for _, b in x], power) for x in both if x]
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
    """Returns one rater's ratings, by column and then by item."""
    ratings: dict[str, Ratings] = {column: {} for column in key["columns"]}
    with open_table(path) as table:
        if not table.find_header(*([name] for name in ("item", *ratings))):
            raise TiltError(f"no header names the columns item, {', '.join(ratings)}")
        seen = set()
        for location, cells in table.select("item", *ratings):
            item, *answers = (cell_text(cell).strip().lower() for cell in cells)
            if item not in key["items"] or item in seen:
                raise TiltError(f"{location}: the item {item!r} is {'repeated' if item in seen else 'not in the key'}")
            seen.add(item)
            for column, cell in zip(ratings, answers, strict=True):
                if cell:
                    ratings[column][item] = _parse_rating(cell, key["pairs"], f"{location}: {column}")
    return ratings


def _parse_rating(cell: str, is_pairwise: bool, location: str) -> float:
    if is_pairwise and cell in CHOICES:
        return CHOICES[cell]
    if not is_pairwise and re.fullmatch(r"-?\d{1,6}([.,]\d+)?", cell):
        return float(cell.replace(",", "."))
    raise TiltError(f"{location} must be {'a, b or tie' if is_pairwise else 'a number'}, not {cell!r}")
