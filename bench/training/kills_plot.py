"""Draws the curves that kills.py saved: `kills_plot.py CURVES.json PLOT.svg`."""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"muster": "#0072b2", "torchft": "#d55e00", "torchrun": "#009e73"}


def main() -> None:
    runs = json.loads(Path(sys.argv[1]).read_text())
    # Text stays text, and equal figures give an equal file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muster", "font.size": 9})
    rcParams["path.simplify_threshold"] = 0.3
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for number, kill in enumerate(runs[0]["kills"]):
        axes.axvline(kill, color="#bbbbbb", linewidth=1, label=None if number else "SIGKILL")
    for run in runs:
        times, samples = zip(*run["progress"], strict=True)
        thousands = [(each - samples[0]) / 1000 for each in (*samples, samples[-1])]
        kind, _, tuned = run["name"].partition("-")
        label = "Muster" if kind == "muster" else f"{kind}, {tuned or 'default'}"
        style = {"color": COLOURS[kind], "linestyle": "--" if tuned else "-", "label": label}
        axes.plot([*times, run["seconds"]], thousands, **style)
    axes.set(
        xlabel="Seconds", ylabel="Committed samples, in thousands", xlim=(0, runs[0]["seconds"])
    )
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
