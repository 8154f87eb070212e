"""The tables and the plot of the sentiment experiment."""

import math
import statistics

from tiltlm.evaluation import uncertainty
from tiltlm.evaluation.diversity import is_looping
from tiltlm.evaluation.report import summarise
from tiltlm.evaluation.samples import read_samples


def column(parts, measure):
    return [value for part in parts for value in part["scores"].get(measure, ())]


def summarise_parts(parts):
    sample_set = read_samples([record for part in parts for record in part["records"]], "")
    scores = {measure: column(parts, measure) for measure in ("accuracy", "second accuracy", "perplexity")}
    report = summarise(sample_set.samples, {"looping": [is_looping(sample.tokens) for sample in sample_set.samples]})
    for measure, values in scores.items():  # these intervals count each sample as independent
        if known := [value for value in values if not math.isnan(value)]:
            report[measure] = uncertainty.mean(known) if measure == "perplexity" else uncertainty.proportion(known)
    return report | {
        "paper perplexity": uncertainty.mean(column(parts, "paper perplexity")),
        "seconds": {"value": sum(part["seconds"] for part in parts)},
    }


def rows(parts):
    """Yields each condition's report, and its ratios to as many unsteered samples, as Dist-n falls with more."""
    unsteered = next(iter(parts.values()))
    for condition, runs in parts.items():
        report, plain = summarise_parts(runs), summarise_parts(unsteered[: len(runs)])
        ratios = {x: report[x]["value"] / plain[x]["value"] for x in ("perplexity", "dist_2", "seconds")}
        yield condition, report, ratios


def cell(report, measure, style, interval=False):
    estimate = report.get(measure)
    if not estimate or estimate["value"] is None:
        return "-"
    value, low, high = (format(estimate[name] or 0, style) for name in ("value", "low", "high"))
    return f"{value} ({low} to {high})" if interval else value


def markdown(header, body):
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in [header, ["---"] * len(header), *body])


def tables(parts):
    ours, papers, tests = [], [], []
    for condition, report, ratios in rows(parts):
        name = condition.method + (f", strength ×{condition.scale:g}" if condition.scale != 1 else "")
        accuracy = cell(report, "accuracy", ".1%", interval=True)
        perplexity = cell(report, "perplexity", ".2f", interval=True)
        ours.append([name, report["samples"], accuracy, cell(report, "second accuracy", ".1%"), perplexity])
        ours[-1] += [*(f"{ratio:.2f}×" for ratio in ratios.values()), cell(report, "looping", ".1%")]
        ours[-1] += [
            f"{statistics.fmean(column(parts[condition][side::2], 'accuracy') or [math.nan]):.0%}" for side in (0, 1)
        ]
        if condition.scale == 1:
            papers.append([name, accuracy, cell(report, "paper perplexity", ".2f", interval=True)])
            papers[-1] += [cell(report, f"dist_{n}", ".3f") for n in (1, 2, 3)]

    by_method = {condition.method: runs for condition, runs in parts.items() if condition.scale == 1}
    for method, runs in list(by_method.items())[1:]:
        for base in (x for x in ("unsteered", "pplm") if x in by_method and x != method):
            shared = min(len(runs), len(by_method[base]))
            tests.append([method, base])
            for measure in ("accuracy", "second accuracy", "perplexity", "paper perplexity"):
                sides = [list(map(float, column(side[:shared], measure))) for side in (runs, by_method[base])]
                tests[-1].append(f"{uncertainty.rank_test(*sides, paired=True)['p']:.2g}" if all(sides) else "-")

    relative = [f"{name} against unsteered" for name in ("Perplexity", "Dist-2", "Time")]
    last = ["Looping", "Toward positive", "Toward negative"]
    return "\n\n".join(
        [
            markdown(["Method", "Samples", "Accuracy", "Second judge", "Perplexity", *relative, *last], ours),
            markdown(["Method", "Accuracy", "The paper's perplexity", "Dist-1", "Dist-2", "Dist-3"], papers),
            markdown(["Wilcoxon's p", "Against", "Accuracy", "Second judge", "Perplexity", "The paper's"], tests),
        ]
    )


def plot(parts, path, title):
    from matplotlib.figure import Figure

    curves = {}
    for condition, report, ratios in rows(parts):
        curves.setdefault(condition.method, {})[condition.scale] = report["accuracy"], ratios
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        scales = sorted(points)
        x = [points[scale][1]["perplexity"] for scale in scales]
        y, low, high = ([100 * points[scale][0][name] for scale in scales] for name in ("value", "low", "high"))
        spread = [[max(a - b, 0) for a, b in zip(*ends, strict=True)] for ends in ((y, low), (high, y))]
        label = f"{method}, {points[1][1]['seconds']:.1f}× the time"
        axes.errorbar(x, y, spread, marker="o", capsize=3, elinewidth=0.7, label=label)
        for scale, point in zip(scales, zip(x, y, strict=True), strict=True):
            if len(scales) > 1:
                axes.annotate(f"×{scale:g}", point, xytext=(5, -12), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Perplexity against unsteered text", ylabel="Accuracy (%), with 95% interval", title=title)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
