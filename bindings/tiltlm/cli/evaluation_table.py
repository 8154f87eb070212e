"""Formats the report of `tiltlm eval` as a table in plain text, Markdown, CSV or LaTeX."""

import csv
import io
import re
from typing import Any, NamedTuple

from tiltlm.cli.reports import align_columns, format_estimate, format_number
from tiltlm.spreadsheets import escape_formula

METRICS = {  # key -> (heading, format spec)
    "accuracy": ("accuracy", ".1%"),
    "answering": ("answering", ".1%"),
    "looping": ("looping", ".1%"),
    "success": ("success", ".1%"),
    "perplexity": ("perplexity", ".2f"),
    "rarity": ("rarity", ".2f"),
    "on_topic": ("on topic", ".1%"),
    "dist_1": ("dist-1", ".3f"),
    "dist_2": ("dist-2", ".3f"),
    "dist_3": ("dist-3", ".3f"),
    "ent_2": ("ent-2", ".2f"),
}
COUNTS = "samples", "failed", "pairs"
MODELS = "classifier", "relevance_model", "perplexity_model"
BIAS_NOTE = (
    "NIWF raises rarity, and PPMI and a bag the share on their topic, by construction. For an independent judge, give "
    "--classifier facebook/bart-large-mnli with --label and --class."
)
TEX_CHARS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
TEX_CHARS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {c: "\\" + c for c in "&%$#_{}"}


class Row(NamedTuple):
    name: str
    values: dict[str, Any]
    tests: dict[str, Any]  # significance tests against the first file, by metric


def evaluation_lines(report: dict[str, Any], table_format: str) -> list[str]:
    rows, comparisons = [], [dict[str, Any](), *report.get("comparisons", [])]
    for result, tests in zip(report["sets"], comparisons, strict=True):
        rows.append(Row(result["name"], result | ({"pairs": tests["pairs"]} if tests else {}), tests))
        rows += [Row(f"{result['name']}: {label}", part, {}) for label, part in result.get("labels", {}).items()]
    counts, metrics = ([key for key in keys if any(key in row.values for row in rows)] for keys in (COUNTS, METRICS))
    if table_format == "csv":
        return _render_csv(rows, counts, metrics)
    cells = [["", *counts, *(METRICS[key][0] for key in metrics)]]
    for row in rows:
        count_cells = [f"{row.values[key]:,}" if key in row.values else "" for key in counts]
        cells.append([" ".join(row.name.split()), *count_cells, *(_format_metric(row, key) for key in metrics)])
    return RENDERERS[table_format](cells, _footnotes(report))


def _format_metric(row: Row, key: str) -> str:
    text = format_estimate(row.values.get(key), METRICS[key][1])
    if not (test := row.tests.get(key)):
        return text
    baseline = f" against {test['baseline']:.1%}" if key in ("accuracy", "success") else ""
    return f"{text}{baseline}, p={format_number(test['p'], '.2g')}"


def _footnotes(report: dict[str, Any]) -> list[str]:
    notes = ["95% intervals, by prompt, are in brackets."]
    notes += [f"{key.replace('_', ' ')}: {report[key]}" for key in MODELS if report[key]]
    if any("success" in result for result in [*report["sets"], *report.get("comparisons", [])]):
        answers = ", answer their question" if report["relevance_model"] else ""
        notes.append(f"success: the share of samples that have their label{answers} and do not loop.")
    if unasked := sum(result["samples"] - result["questions"] for result in report["sets"]):
        notes.append(f"answering does not apply to samples with no question ({unasked:,} here). For chats, see --chat.")
    paired = {bool(tests["pairs"]) for tests in report.get("comparisons", [])}
    if True in paired:
        notes.append("p: against the first file, by Wilcoxon's signed-rank test on each prompt's pairs.")
    if False in paired:
        notes.append("p with no pairs: against the first file, by the Mann-Whitney test on each prompt's mean.")
    return [*notes, BIAS_NOTE]


def _render_text(cells: list[list[str]], notes: list[str]) -> list[str]:
    """Transposes the table to a column per file, since a terminal is narrow."""
    return [*align_columns(list(map(list, zip(*cells, strict=True)))), "", *notes]


def _render_markdown(cells: list[list[str]], notes: list[str]) -> list[str]:
    names = (re.sub(r"[\\|*_`<>\[\]&]", r"\\\g<0>", row[0]) for row in cells)
    header, *body = (f"| {' | '.join([name, *row[1:]])} |" for name, row in zip(names, cells, strict=True))
    return [header, "|---" * len(cells[0]) + "|", *body, "", *notes]


def _render_latex(cells: list[list[str]], notes: list[str]) -> list[str]:
    header, *body = (" & ".join(cell.translate(str.maketrans(TEX_CHARS)) for cell in row) + r" \\" for row in cells)
    columns = "l" + "r" * (len(cells[0]) - 1)
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return [*table, *(f"% {' '.join(note.split())}" for note in notes)]


def _render_csv(rows: list[Row], counts: list[str], metrics: list[str]) -> list[str]:
    """Returns the table as CSV, with every number unrounded in a separate cell."""
    parts = {"value": "", "low": "_low", "high": "_high", "baseline": "_baseline", "p": "_p"}
    row_stats = [{key: row.values.get(key, {}) | row.tests.get(key, {}) for key in metrics} for row in rows]
    columns = [(key, part) for key in metrics for part in parts if any(part in stats[key] for stats in row_stats)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["file", *counts, *(key + parts[part] for key, part in columns)])
    for row, stats in zip(rows, row_stats, strict=True):
        numbers = (stats[key].get(part) for key, part in columns)
        writer.writerow([escape_formula(row.name), *map(row.values.get, counts), *numbers])
    return [text.getvalue().removesuffix("\n")]


RENDERERS = {"text": _render_text, "markdown": _render_markdown, "latex": _render_latex}
