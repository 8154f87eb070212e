"""Plots the reports of `tiltlm bench` and `tiltlm tune` with matplotlib."""

import itertools
import math
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter

from tiltlm.cli.tuning_table import is_recommended, merit_name, strengths_label
from tiltlm.figures import escape_unprintable, save_figure

PANELS = {
    "tokens_per_second": "Tokens a second",
    "between_tokens_p50_ms": "Between tokens, median (ms)",
    "first_token_ms": "To the first token (ms)",
}
LOAD_PANELS = {"ttft": "To the first token (ms)", "tpot": "For each later token (ms)", "e2el": "The whole request (ms)"}
MAX_TICKS = 32


def _new_figure(title: str, panels: int) -> Figure:
    figure = Figure(figsize=(11, 3.8) if panels > 1 else (7, 4.2), layout="constrained")
    figure.suptitle(escape_unprintable(title), parse_math=False)
    for axes in figure.subplots(1, panels, squeeze=False)[0]:
        axes.grid(alpha=0.3)
    return figure


def plot_batches(report: dict[str, Any], path: Path) -> None:
    """Plots throughput and latency against batch size, with a colour for each prompt and output length."""
    hardware = report["hardware"]
    figure = _new_figure(f"{report['model']}, {report['dtype']}, {hardware['gpu'] or hardware['cpu']}", len(PANELS))
    panels = dict(zip(PANELS, figure.axes, strict=True))
    results = sorted(report["results"], key=itemgetter("prompt_tokens", "new_tokens", "rows"))
    for number, (lengths, group) in enumerate(itertools.groupby(results, itemgetter("prompt_tokens", "new_tokens"))):
        series = list(group)
        rows, suffix, colour = [result["rows"] for result in series], ", {} + {} tokens".format(*lengths), f"C{number}"
        for metric, axes in panels.items():
            for name, style in (("tiltlm", "o-"), ("transformers", "s--")):
                if series[0][name]:
                    axes.plot(rows, [result[name][metric] for result in series], style, c=colour, label=name + suffix)
        limits = [result["limit"]["products_ms"] for result in series]
        panels["between_tokens_p50_ms"].plot(rows, limits, ".:", color=colour, label="matmuls alone" + suffix)
    ticks = sorted({result["rows"] for result in results})
    for metric, axes in panels.items():
        axes.set(xscale="log", yscale="log", xlabel="Rows", title=PANELS[metric])
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 0.5)))
    panels["between_tokens_p50_ms"].legend(fontsize=8)
    save_figure(figure, path)


def plot_load(report: dict[str, Any], path: Path) -> None:
    """Plots latency against throughput, with a point for each request rate."""
    figure, results = _new_figure(str(report["model"]), len(LOAD_PANELS)), report["results"]
    throughputs = [result["output_throughput"] for result in results]
    for (name, title), axes in zip(LOAD_PANELS.items(), figure.axes, strict=True):
        for statistic, style in (("median", "o-"), ("p99", "s--")):
            axes.plot(
                throughputs,
                [result[f"{statistic}_{name}_ms"] or math.nan for result in results],
                style,
                label=statistic,
            )
        for throughput, result in zip(throughputs, results, strict=True):
            point, rate = (throughput, result[f"median_{name}_ms"] or math.nan), float(result["request_rate"])
            axes.annotate(f"{rate:g}/s", point, xytext=(4, -11), textcoords="offset points", fontsize=8)
        if goal := report["goodput"].get(name):
            axes.axhline(goal, color="grey", linestyle=":", label="goal")
        axes.set(yscale="log", xlabel="Output tokens a second", title=title)
        axes.legend(fontsize=8)
    save_figure(figure, path)


def plot_tuning(report: dict[str, Any], path: Path) -> None:
    """Plots the success, or the effect, against perplexity, with a point for each strength."""
    figure, rows = _new_figure(", ".join(report["tuned"]), 1), report["rows"]
    merit = merit_name(report)
    axes, x, y = figure.gca(), [row["perplexity_ratio"] for row in rows], [row[merit]["value"] for row in rows]
    axes.plot(x, y, marker="o")
    for row, point in zip(rows, zip(x, y, strict=True), strict=True):
        if row[merit]["low"] is not None:
            axes.vlines(point[0], row[merit]["low"], row[merit]["high"], linewidth=0.7)
        axes.annotate(strengths_label(row), point, xytext=(5, -12), textcoords="offset points", fontsize=8)
        if is_recommended(report, row):
            axes.plot(*point, "*", markersize=16, label="recommended")
    axes.axvline(report["bound"], color="grey", linestyle="--", label="the bound on perplexity")
    axes.set_xlabel("Perplexity against unsteered text")
    axes.set_ylabel(f"{_merit_title(report)}, with 95% interval")
    axes.legend(loc="lower right")
    save_figure(figure, path)


def plot_tuning_grid(report: dict[str, Any], path: Path) -> None:
    """Plots a heat map of the success or the effect. Below it is the perplexity, or each strength's curve."""
    unsteered, *rows = report["rows"]
    by_scale = [list(group) for _, group in itertools.groupby(rows, itemgetter("scale"))]
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True)
    effects = np.array([[row[merit_name(report)]["value"] for row in line] for line in by_scale], float)
    if "questions" in report:
        title = f"Change in the wanted answer's probability, in points from {unsteered['probability']:.1%}"
        _heat_map(top, report, by_scale, 100 * effects, 0, title)
        for line, values in zip(by_scale, 100 * effects, strict=True):
            rank = sum(0 < other[0]["scale"] <= abs(line[0]["scale"]) for other in by_scale) / (len(by_scale) / 2)
            colour = colormaps["RdBu_r"](0.5 + math.copysign(0.1 + 0.35 * rank, line[0]["scale"]))
            bottom.plot(values, ".-", color=colour, label=strengths_label(line[0]))
        bottom.set(ylabel=f"Points, over {report['questions']:,} questions")
        bottom.grid(alpha=0.3)
        bottom.legend(title="Strength", fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    else:
        centre = unsteered[merit_name(report)]["value"]
        _heat_map(top, report, by_scale, effects, centre, f"{_merit_title(report)}; unsteered is white")
        ratios = np.log2([[row["perplexity_ratio"] for row in line] for line in by_scale])
        bar = _heat_map(bottom, report, by_scale, ratios, 0, "Perplexity against unsteered text")
        bar.formatter = FuncFormatter(lambda value, _: f"{2**value:.3g}x")
    names = ["the vector's own" if row["layer"] is None else str(row["layer"]) for row in by_scale[0]]
    step = math.ceil(len(names) / MAX_TICKS)
    bottom.set_xticks(range(0, len(names), step), names[::step], fontsize=8)
    bottom.set_xlabel("Block (★ recommended, × not sound)")
    save_figure(figure, path)


def _merit_title(report: dict[str, Any]) -> str:
    return "Share of successes" if merit_name(report) == "success" else f"Effect ({report['effect']['kind']})"


def _heat_map(
    axes: Axes, report: dict[str, Any], by_scale: list[list[Any]], values: Any, centre: float, title: str
) -> Any:
    """Draws `values` [scales, blocks], in white at `centre`, with marks on the cells. Returns the colour bar."""
    image = axes.imshow(values, cmap="RdBu_r", norm=CenteredNorm(centre), aspect="auto", origin="lower")
    axes.set_yticks(range(len(by_scale)), [strengths_label(line[0]) for line in by_scale])
    axes.set(ylabel="Strength", title=title)
    for y, line in enumerate(by_scale):
        for x, row in enumerate(line):
            if is_recommended(report, row):
                axes.plot(x, y, "*", markersize=13, color="gold", markeredgecolor="black")
            elif not row["sound"]:
                axes.plot(x, y, "X", markersize=7, color="black", markeredgecolor="white", markeredgewidth=0.5)
    return axes.figure.colorbar(image, cax=axes.inset_axes((1.015, 0, 0.02, 1)))
