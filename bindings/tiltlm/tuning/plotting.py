"""Effect against perplexity, as an image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tiltlm.figures import legible, save_figure


def plot(report: Mapping[str, Any], path: Path) -> None:
    figure, rows = Figure(figsize=(7, 4.2), layout="constrained"), report["rows"]
    axes, x, y = figure.subplots(), [row["perplexity_ratio"] for row in rows], [row["effect"]["value"] for row in rows]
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
    axes.set_title(legible(", ".join(report["tuned"])), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(figure, path)
