"""The reports of `tiltlm bench` and `tiltlm tune` as images."""

import itertools
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from tiltlm.figures import legible, save_figure

PANELS = {
    "tokens_per_second": "Tokens a second",
    "between_tokens_p50_ms": "Between tokens, median (ms)",
    "first_token_ms": "To the first token (ms)",
}
LOAD_PANELS = {"ttft": "To the first token (ms)", "tpot": "For each later token (ms)", "e2el": "The whole request (ms)"}


def _figure(title: str, panels: int) -> Figure:
    figure = Figure(figsize=(11, 3.8) if panels > 1 else (7, 4.2), layout="constrained")
    figure.suptitle(legible(title), parse_math=False)
    for axes in figure.subplots(1, panels, squeeze=False)[0]:
        axes.grid(alpha=0.3)
    return figure


def plot_batches(report: dict[str, Any], path: Path) -> None:
    hardware = report["hardware"]
    figure = _figure(f"{report['model']}, {report['dtype']}, {hardware['gpu'] or hardware['cpu']}", len(PANELS))
    panels = dict(zip(PANELS, figure.axes, strict=True))
    results = sorted(report["results"], key=lambda result: (_lengths(result), result["rows"]))
    for number, (lengths, group) in enumerate(itertools.groupby(results, _lengths)):
        own = list(group)
        rows, suffix, colour = [x["rows"] for x in own], ", {} + {} tokens".format(*lengths), f"C{number}"
        for (measure, axes), (name, style) in itertools.product(
            panels.items(), [("tiltlm", "o-"), ("transformers", "s--")]
        ):
            if own[0][name]:
                axes.plot(rows, [x[name][measure] for x in own], style, color=colour, label=name + suffix)
        limits = [x["limit"]["products_ms"] for x in own]
        panels["between_tokens_p50_ms"].plot(rows, limits, ".:", color=colour, label="products alone" + suffix)
    ticks = sorted({result["rows"] for result in results})
    for measure, axes in panels.items():
        axes.set(xscale="log", yscale="log", xlabel="Rows", title=PANELS[measure])
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 0.5)))
    panels["between_tokens_p50_ms"].legend(fontsize=8)
    save_figure(figure, path)


def _lengths(result: dict[str, Any]) -> tuple[int, int]:
    return result["prompt_tokens"], result["new_tokens"]


def plot_load(report: dict[str, Any], path: Path) -> None:
    """Latency against throughput, with a point for each rate."""
    figure, results = _figure(str(report["model"]), len(LOAD_PANELS)), report["results"]
    speeds = [result["output_throughput"] for result in results]
    for (name, title), axes in zip(LOAD_PANELS.items(), figure.axes, strict=True):
        for rank, style in (("median", "o-"), ("p99", "s--")):
            axes.plot(speeds, [result[f"{rank}_{name}_ms"] or math.nan for result in results], style, label=rank)
        for speed, result in zip(speeds, results, strict=True):
            place, rate = (speed, result[f"median_{name}_ms"] or math.nan), float(result["request_rate"])
            axes.annotate(f"{rate:g}/s", place, xytext=(4, -11), textcoords="offset points", fontsize=8)
        if goal := report["goodput"].get(name):
            axes.axhline(goal, color="grey", linestyle=":", label="goal")
        axes.set(yscale="log", xlabel="Output tokens a second", title=title)
        axes.legend(fontsize=8)
    save_figure(figure, path)


def plot_tuning(report: dict[str, Any], path: Path) -> None:
    """Effect against perplexity."""
    figure, rows = _figure(", ".join(report["tuned"]), 1), report["rows"]
    axes, x, y = figure.gca(), [row["perplexity_ratio"] for row in rows], [row["effect"]["value"] for row in rows]
    axes.plot(x, y, marker="o")
    for row, place in zip(rows, zip(x, y, strict=True), strict=True):
        if row["effect"]["low"] is not None:
            axes.vlines(place[0], row["effect"]["low"], row["effect"]["high"], linewidth=0.7)
        name = ", ".join(f"{strength:g}" for strength in row["strengths"])
        axes.annotate(name, place, xytext=(5, -12), textcoords="offset points", fontsize=8)
        if row["scale"] == report["recommended"]:
            axes.plot(*place, "*", markersize=16, label="recommended")
    axes.axvline(report["bound"], color="grey", linestyle="--", label="the bound on perplexity")
    axes.set(
        xlabel="Perplexity against unsteered text", ylabel=f"Effect ({report['effect']['kind']}), with 95% interval"
    )
    axes.legend(loc="lower right")
    save_figure(figure, path)
