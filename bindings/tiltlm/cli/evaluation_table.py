"""The report of `tiltlm eval` as one table: plain text, Markdown, CSV or LaTeX."""

import csv
import io
import re
from typing import Any, NamedTuple

from tiltlm.cli.reports import aligned, number, with_interval
from tiltlm.spreadsheets import as_text

MEASURES = {
    "accuracy": ("accuracy", ".1%"),
    "perplexity": ("perplexity", ".2f"),
    "rarity": ("rarity", ".2f"),
    "on_topic": ("on topic", ".1%"),
    "dist_1": ("dist-1", ".3f"),
    "dist_2": ("dist-2", ".3f"),
    "dist_3": ("dist-3", ".3f"),
    "ent_2": ("ent-2", ".2f"),
    "looping": ("looping", ".1%"),
}
COUNTS = "samples", "failed", "pairs"
BY_CONSTRUCTION = (
    "NIWF raises rarity, and PPMI and a bag the share on their topic, by construction. For an independent judge, give "
    "--classifier facebook/bart-large-mnli with --label and --class."
)
IN_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {x: "\\" + x for x in "&%$#_{}"}


class Row(NamedTuple):
    name: str
    figures: dict[str, Any]
    tests: dict[str, Any]


def evaluation_lines(report: dict[str, Any], form: str) -> list[str]:
    rows, compared = [], [dict[str, Any](), *report.get("comparisons", [])]
    for own, tests in zip(report["sets"], compared, strict=True):
        rows.append(Row(own["name"], own | ({"pairs": tests["pairs"]} if tests else {}), tests))
        rows += [Row(f"{own['name']}: {label}", part, {}) for label, part in own.get("labels", {}).items()]
    counts, measures = ([key for key in keys if any(key in row.figures for row in rows)] for keys in (COUNTS, MEASURES))
    if form == "csv":
        return _csv(rows, counts, measures)
    cells = [["", *counts, *(MEASURES[key][0] for key in measures)]]
    for row in rows:
        counted = [f"{row.figures[key]:,}" if key in row.figures else "" for key in counts]
        cells.append([" ".join(row.name.split()), *counted, *(_cell(row, key) for key in measures)])
    return FORMS[form](cells, _notes(report))


def _cell(row: Row, key: str) -> str:
    text = with_interval(row.figures.get(key), MEASURES[key][1])
    if not (test := row.tests.get(key)):
        return text
    baseline = f" against {test['baseline']:.1%}" if key == "accuracy" else ""
    return f"{text}{baseline}, p={number(test['p'], '.2g')}"


def _notes(report: dict[str, Any]) -> list[str]:
    notes = ["95% intervals, by prompt, are in brackets."]
    notes += [
        f"{name.replace('_', ' ')}: {report[name]}" for name in ("classifier", "perplexity_model") if report[name]
    ]
    paired = {bool(tests["pairs"]) for tests in report.get("comparisons", [])}
    if True in paired:
        notes.append("p: against the first file, by Wilcoxon's signed-rank test on each prompt's pairs.")
    if False in paired:
        notes.append("p with no pairs: against the first file, by the Mann-Whitney test on each prompt's mean.")
    return [*notes, BY_CONSTRUCTION]


def _text(cells: list[list[str]], notes: list[str]) -> list[str]:
    """A column for each file, since a terminal is narrow."""
    return [*aligned(list(map(list, zip(*cells, strict=True)))), "", *notes]


def _markdown(cells: list[list[str]], notes: list[str]) -> list[str]:
    names = (re.sub(r"[\\|*_`<>\[\]&]", r"\\\g<0>", row[0]) for row in cells)
    head, *rest = (f"| {' | '.join([name, *row[1:]])} |" for name, row in zip(names, cells, strict=True))
    return [head, "|---" * len(cells[0]) + "|", *rest, "", *notes]


def _latex(cells: list[list[str]], notes: list[str]) -> list[str]:
    head, *rest = (" & ".join(cell.translate(str.maketrans(IN_LATEX)) for cell in row) + r" \\" for row in cells)
    columns = "l" + "r" * (len(cells[0]) - 1)
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *rest, r"\hline", r"\end{tabular}"]
    return [*table, *(f"% {' '.join(note.split())}" for note in notes)]


def _csv(rows: list[Row], counts: list[str], measures: list[str]) -> list[str]:
    """Every number has a cell of its own, unrounded."""
    parts = {"value": "", "low": "_low", "high": "_high", "baseline": "_baseline", "p": "_p"}
    found = [{key: row.figures.get(key, {}) | row.tests.get(key, {}) for key in measures} for row in rows]
    columns = [(key, part) for key in measures for part in parts if any(part in own[key] for own in found)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["file", *counts, *(key + parts[part] for key, part in columns)])
    for row, own in zip(rows, found, strict=True):
        writer.writerow([as_text(row.name), *map(row.figures.get, counts), *(own[x].get(y) for x, y in columns)])
    return [text.getvalue().removesuffix("\n")]


FORMS = {"text": _text, "markdown": _markdown, "latex": _latex}
