"""The reports of ratings and of `tiltlm tune` as tables."""

from typing import Any


def rating_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['raters']} raters; 95% intervals are in brackets."]
    for scale, scored in report["scales"].items():
        kappas = ", ".join(f"{name} {number(kappa, '.2f')}" for name, kappa in scored["kappa"].items())
        lines += ["", f"{scale}: {scored['rated']:,} of {report['items']:,} items rated; weighted kappa: {kappas}"]
        if "ties" in scored:
            rows = [
                [x["name"], with_interval(x["preferred"], ".1%"), f"binomial p {x['binomial_p']:.2g}"]
                for x in scored["sets"]
            ]
            lines += aligned([*rows, ["ties", str(scored["ties"]), ""]])
            continue
        lines += aligned([[own["name"], with_interval(own["mean"], ".2f")] for own in scored["sets"]])
        for test in scored["tests"]:
            ranks, means = (number(test[name], ".2g") for name in ("mann_whitney_p", "t_test_p"))
            lines.append(f"{' against '.join(test['sets'])}: Mann-Whitney p {ranks}, t-test p {means}")
    return lines


def tuning_lines(report: dict[str, Any]) -> list[str]:
    rows, effect = report["rows"], report["effect"]
    names = [", ".join(f"{strength:g}" for strength in row["strengths"]) for row in rows]
    table = [[", ".join(report["tuned"]), effect["kind"], "perplexity", "", "dist-2", "looping"]]
    for name, row in zip(names, rows, strict=True):
        table.append([name + " *" * (row["scale"] == report["recommended"])])
        table[-1] += [with_interval(row["effect"], ".0%" if effect["kind"] == "accuracy" else ".3f")]
        table[-1] += [with_interval(row["perplexity"], ".1f"), f"{row['perplexity_ratio']:.2f}x"]
        table[-1] += [with_interval(row["dist_2"], ".2f"), number(row["looping"]["value"], ".0%")]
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


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def with_interval(estimate: dict[str, Any] | None, style: str) -> str:
    value, low, high = (number((estimate or {}).get(name), style) for name in ("value", "low", "high"))
    return value if low == "-" else f"{value} [{low}, {high}]"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
