"""Draws the curves that plots.py saved: `kills_plot.py samples|goodput CURVES.json PLOT.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {"muster": "#0072b2", "torchft": "#d55e00", "torchrun": "#009e73"}


def style_of(run: dict[str, Any]) -> dict[str, Any]:
    kind, _, tuned = run["name"].partition("-")
    label = "Muster" if kind == "muster" else f"{kind}, {tuned or 'default'}"
    return {"color": COLOURS[kind], "linestyle": "--" if tuned else "-", "label": label}


def draw_kills(axes: Axes, run: dict[str, Any], label: str) -> None:
    for number, kill in enumerate(run["kills"]):
        axes.axvline(kill, color="#bbbbbb", linewidth=1, label=None if number else "SIGKILL")
    axes.set(xlabel="Seconds", ylabel=label, xlim=(0, run["seconds"]))
    axes.spines[["top", "right"]].set_visible(False)


def draw_samples(figure: Figure, runs: list[dict[str, Any]]) -> None:
    axes = figure.subplots()
    draw_kills(axes, runs[0], "Committed samples, in thousands")
    for run in runs:
        times, samples = zip(*run["progress"], strict=True)
        thousands = [(each - samples[0]) / 1000 for each in (*samples, samples[-1])]
        axes.plot([*times, run["seconds"]], thousands, **style_of(run))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="upper left")


def draw_goodput(figure: Figure, runs: list[dict[str, Any]]) -> None:
    left, right = figure.subplots(1, 2, width_ratios=(3, 1))
    draw_kills(left, runs[0], "Seconds lost so far")
    for run in runs:
        style = style_of(run)
        left.plot(*zip(*run["curve"], strict=True), **style)
        bars = right.bar(style["label"], 100 * run["goodput"], color=style["color"], width=0.6)
        right.bar_label(bars, fmt="%.1f%%")
    left.set_ylim(bottom=0)
    left.legend(frameon=False, loc="upper left")
    right.set(ylabel="Goodput, in % of what the live workers could do", ylim=(0, 105))
    right.spines[["top", "right"]].set_visible(False)


def main() -> None:
    kind, curves, file = sys.argv[1:]
    # Text stays text, and equal figures give an equal file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muster", "font.size": 9})
    rcParams["path.simplify_threshold"] = 0.3
    figure = Figure((8, 4), layout="constrained")
    draw = {"samples": draw_samples, "goodput": draw_goodput}[kind]
    draw(figure, json.loads(Path(curves).read_text()))
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    main()
