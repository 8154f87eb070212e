"""The reports of `tiltlm eval` as tables."""

from typing import Any

MEASURES = {
    "accuracy": ("accuracy", ".1%"),
    "perplexity": ("perplexity", ".2f"),
    "dist_1": ("dist-1", ".3f"),
    "dist_2": ("dist-2", ".3f"),
    "dist_3": ("dist-3", ".3f"),
    "ent_2": ("ent-2", ".2f"),
    "looping": ("looping", ".1%"),
}


def evaluation_lines(report: dict[str, Any]) -> list[str]:
    sets, tests = report["sets"], report.get("comparison", {})
    rows = [["", *(own["name"] for own in sets), "p" if tests else ""]]
    rows += [[name, *(f"{own[name]:,}" for own in sets), ""] for name in ("samples", "failed")]
    for key, (title, style) in MEASURES.items():
        if any(key in own for own in sets):
            p = _number(tests[key]["p"], ".2g") if key in tests else ""
            rows.append([title, *(_estimate(own.get(key), style) for own in sets), p])
    notes = ["95% intervals are in brackets."]
    notes += [
        f"{name.replace('_', ' ')}: {report[name]}" for name in ("classifier", "perplexity_model") if report[name]
    ]
    if tests:
        paired = f"Wilcoxon's signed-rank test on {tests['pairs']:,} pairs"
        notes.append(f"p: {paired if tests['pairs'] else 'the Mann-Whitney test, since the rows do not pair'}")
    return [*aligned(rows), "", *notes]


def rating_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['raters']} raters; 95% intervals are in brackets."]
    for scale, scored in report["scales"].items():
        kappas = ", ".join(f"{name} {_number(kappa, '.2f')}" for name, kappa in scored["kappa"].items())
        lines += ["", f"{scale}: {scored['rated']:,} of {report['items']:,} items rated; weighted kappa: {kappas}"]
        if "ties" in scored:
            rows = [
                [x["name"], _estimate(x["preferred"], ".1%"), f"binomial p {x['binomial_p']:.2g}"]
                for x in scored["sets"]
            ]
            lines += aligned([*rows, ["ties", str(scored["ties"]), ""]])
            continue
        lines += aligned([[own["name"], _estimate(own["mean"], ".2f")] for own in scored["sets"]])
        for test in scored["tests"]:
            ranks, means = (_number(test[name], ".2g") for name in ("mann_whitney_p", "t_test_p"))
            lines.append(f"{' against '.join(test['sets'])}: Mann-Whitney p {ranks}, t-test p {means}")
    return lines


def tuning_lines(report: dict[str, Any]) -> list[str]:
    rows, effect = report["rows"], report["effect"]
    names = [", ".join(f"{strength:g}" for strength in row["strengths"]) for row in rows]
    table = [[", ".join(report["tuned"]), effect["kind"], "perplexity", "", "dist-2", "looping"]]
    for name, row in zip(names, rows, strict=True):
        table.append([name + " *" * (row["scale"] == report["recommended"])])
        table[-1] += [_estimate(row["effect"], ".0%" if effect["kind"] == "accuracy" else ".3f")]
        table[-1] += [_estimate(row["perplexity"], ".1f"), f"{row['perplexity_ratio']:.2f}x"]
        table[-1] += [_estimate(row["dist_2"], ".2f"), _number(row["looping"]["value"], ".0%")]
    samples = [[name, " ".join("".join(row["sample"].values()).split())] for name, row in zip(names, rows, strict=True)]
    notes = [
        f"{report['samples']:,} samples a strength; 95% intervals are in brackets.",
        f"{effect['kind'].capitalize()}: {effect['meaning']}.",
        f"Perplexity: {report['perplexity_model'] or 'the unsteered model'}'s.",
    ]
    sound = f"keep the perplexity under {report['bound']:g} times unsteered and do not loop"
    advice = f"None is recommended: of those that {sound}, none has a clear effect. Try other --scales, or a larger -n."
    for name, row in zip(names, rows, strict=True):
        if row["scale"] == report["recommended"]:
            advice = f"Recommended: {name}. It is the weakest that is about as good as the best of those that {sound}."
            advice += " It is also the strongest that was tried, so try larger --scales." * (row is rows[-1])
    return [*aligned(table), "", *aligned(samples), "", *notes, "", advice]


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _estimate(estimate: dict[str, Any] | None, style: str) -> str:
    value, low, high = (_number((estimate or {}).get(name), style) for name in ("value", "low", "high"))
    return value if low == "-" else f"{value} [{low}, {high}]"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
