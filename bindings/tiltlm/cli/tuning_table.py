"""Formats the report of `tiltlm tune` as lines of text."""

from typing import Any

from tiltlm.cli.reports import align_columns, format_estimate, format_number

Report = dict[str, Any]
Row = dict[str, Any]
EFFECT_FORMATS = {"accuracy": ".0%", "own measure": ".3f", "change in probability": "+.1%"}


def tuning_lines(report: Report) -> list[str]:
    """Formats each tried setting's effect and fluency, some samples, and then the recommended setting."""
    rows, effect = report["rows"], report["effect"]
    choice = next((row for row in rows if is_recommended(report, row)), None)
    has_layers = rows[-1]["layer"] is not None
    lines = align_columns(_grid(report) if has_layers else _table(report))
    notes = [f"{effect['kind'].capitalize()}: {effect['meaning']}."]
    if "questions" in report:
        unsteered = f"that share is {rows[0]['probability']:.1%}, and both answers have {rows[0]['answered']:.1%}"
        notes += [f"{report['questions']:,} questions. Unsteered, {unsteered} of all the probability."]
        rule, remedy = f"leave both answers at least 1/{report['bound']:g} of their probability", "more questions"
    else:
        shown = [rows[0], *filter(None, [choice])] if has_layers else rows
        lines += [
            "",
            *align_columns([[_name(row), " ".join("".join(row["sample"].values()).split())] for row in shown]),
        ]
        size = "a cell" if has_layers else "a strength"
        notes.insert(0, f"{report['samples']:,} samples {size}; 95% intervals are in brackets.")
        notes += [f"Perplexity: {report['perplexity_model'] or 'the unsteered model'}'s."]
        if rows[0]["answering"]:
            notes += [
                f"Answering: the share that are no refusal, and that {report['relevance_model']} finds on the subject."
            ]
        else:
            notes += ["Answering is not measured: it needs chat prompts and a relevance model."]
        if rows[0]["success"]:
            answer = ", answer their question" if rows[0]["answering"] else ""
            notes += [f"Success: the share that have the label{answer} and do not loop. The choice goes by it."]
        faults = "loops or non-answers" if rows[0]["answering"] else "loops"
        rule = f"keep the perplexity under {report['bound']:g} times unsteered and add few {faults}"
        remedy = "a larger -n"
        if has_layers:
            unsteered = _merit(report, rows[0])
            notes += [f"A cell has the {merit_name(report)} and the perplexity's ratio. Unsteered: {unsteered}."]
    notes += [f"Settings without a ! {rule}."] * (not all(row["sound"] for row in rows))
    advice = f"None is recommended: of those that {rule}, none has a clear effect. Try other --scales, or {remedy}."
    if choice:
        name = _name(choice) + f", with {_merit(report, choice)}" * has_layers
        advice = f"Recommended: {name}. It is the weakest that is about as good as the best of those that {rule}."
        if choice["scale"] == rows[-1]["scale"]:
            advice += " It is also the strongest that was tried, so try larger --scales."
    return [*lines, "", *notes, "", advice]


def is_recommended(report: Report, row: Row) -> bool:
    return (row["scale"], row["layer"]) == (report["recommended"], report["recommended_layer"])


def merit_name(report: Report) -> str:
    return "success" if report["rows"][0].get("success") else "effect"


def strengths_label(row: Row) -> str:
    return ", ".join(f"{strength:g}" for strength in row["strengths"])


def _name(row: Row) -> str:
    return strengths_label(row) + ("" if row["layer"] is None else f" at block {row['layer']}")


def _merit(report: Report, row: Row) -> str:
    return format_estimate(row[merit_name(report)], EFFECT_FORMATS[report["effect"]["kind"]])


def _marks(report: Report, row: Row) -> str:
    return " *" * is_recommended(report, row) + " !" * (not row["sound"])


def _table(report: Report) -> list[list[str]]:
    """A line for each strength."""
    shares = [name for name in ("answering", "looping", "success") if report["rows"][0].get(name)]
    columns = ["probability", "both answers"] if "questions" in report else [*shares, "perplexity", "", "dist-2"]
    table = [[", ".join(report["tuned"]), report["effect"]["kind"], *columns]]
    for row in sorted(report["rows"], key=lambda row: row["scale"]):
        effect = format_estimate(row["effect"], EFFECT_FORMATS[report["effect"]["kind"]])
        table.append([_name(row) + _marks(report, row), effect])
        if "questions" in report:
            table[-1] += [f"{row['probability']:.1%}", f"{row['answered']:.1%}"]
        else:
            table[-1] += [_merit(report, row) if x == "success" else f"{row[x]['value']:.0%}" for x in shares]
            table[-1] += [format_estimate(row["perplexity"], ".1f"), f"{row['perplexity_ratio']:.2f}x"]
            table[-1] += [format_estimate(row["dist_2"], ".2f")]
    return table


def _grid(report: Report) -> list[list[str]]:
    """A line for each block, and a column for each strength."""
    labels = {row["scale"]: strengths_label(row) for row in report["rows"][1:]}
    cells: dict[int, list[str]] = {}
    for row in report["rows"][1:]:
        text = format_number(row[merit_name(report)]["value"], EFFECT_FORMATS[report["effect"]["kind"]])
        text += f" {row['perplexity_ratio']:.2f}x" if "perplexity_ratio" in row else ""
        cells.setdefault(row["layer"], []).append(text + _marks(report, row))
    return [["block \\ strength", *labels.values()], *([str(layer), *line] for layer, line in cells.items())]
