"""Draws the figures that compare.py saved: `plot.py FIGURES.json PLOT.svg`.

Times span six orders of magnitude, so each is shown relative to the fastest peer's.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cases import TRANSPORTS, human_size
from contenders import (
    BARE,
    BARE_SHARED,
    INTEL_MPI,
    INTEL_SHARED,
    OPEN_MPI,
    OURS,
    OURS_SHARED,
    PEERS,
)
from report import DEFAULT, Row

# Marker, colour and fill. The shapes differ, so that colour is not needed to tell them apart.
STYLES = {
    OURS: ("o", "#0072b2", "full"),
    OURS_SHARED: ("o", "#0072b2", "none"),
    INTEL_MPI: ("v", "#e69f00", "full"),
    INTEL_SHARED: ("v", "#e69f00", "none"),
    OPEN_MPI: ("s", "#d55e00", "full"),
    DEFAULT: ("s", "#d55e00", "none"),
    "MPICH": ("^", "#009e73", "full"),
    "Gloo": ("D", "#cc79a7", "full"),
    BARE: ("x", "#555555", "full"),
    BARE_SHARED: ("+", "#555555", "full"),
}
SLOWEST = 1 / 8  # Anything slower is drawn here.


def speeds_of(row: Row) -> dict[str, float]:
    times = row.microseconds
    fastest = min([times[each] for each in PEERS if each in times] or times.values())
    return {library: max(fastest / time, SLOWEST) for library, time in times.items()}


def marks(library: str, x: Sequence[float], y: Sequence[int]) -> Line2D:
    marker, colour, fill = STYLES[library]
    size, layer = (8, 4) if library in (OURS, OURS_SHARED) else (5.5, 3)
    return Line2D(
        x,
        y,
        ls="",
        marker=marker,
        color=colour,
        fillstyle=fill,
        ms=size,
        zorder=layer,
        label=library,
    )


def draw(axes: Axes, rows: Sequence[Row], fastest: float) -> None:
    speeds = [speeds_of(row) for row in rows]
    for library in STYLES:
        lines = [line for line, each in enumerate(speeds) if library in each]
        axes.add_line(marks(library, [speeds[line][library] for line in lines], lines))
    axes.axvline(1, color="#888888", linewidth=1)
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = [2.0**power for power in range(-3, 12)]
    axes.set_xticks(ticks, ["≤⅛", "¼", "½", *(f"{tick:g}" for tick in ticks[3:])])
    axes.set_xlim(SLOWEST / 1.25, fastest * 1.25)
    axes.set_yticks(range(len(rows)), [f"{row.operation}, {human_size(row.size)}" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="#e6e6e6")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    crowded = " (more than cores)" * rows[0].crowded
    axes.set_title(f"{TRANSPORTS[rows[0].transport]}, {rows[0].ranks} ranks{crowded}", size=11)


def main() -> None:
    rows = [Row(**fields) for fields in json.loads(Path(sys.argv[1]).read_text())]
    rows = [row for row in rows if not row.shared]  # Each has the times of both kinds of array.
    ranks = list(dict.fromkeys(row.ranks for row in rows))
    transports = list(dict.fromkeys(row.transport for row in rows))
    lines = len({(row.operation, row.size) for row in rows})
    fastest = max(4, *(speed for row in rows for speed in speeds_of(row).values()))

    # Text stays text, and equal figures give an equal file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muster", "font.size": 9})
    figure = Figure((10, 0.8 + len(ranks) * (0.6 + 0.24 * lines)), layout="constrained")
    grid = figure.subplots(len(ranks), len(transports), squeeze=False)
    for count, panels in zip(ranks, grid, strict=True):
        for transport, axes in zip(transports, panels, strict=True):
            if own := [row for row in rows if (row.ranks, row.transport) == (count, transport)]:
                draw(axes, own, fastest)
            else:
                axes.set_axis_off()
    shown = [marks(each, [], []) for each in STYLES if any(each in r.microseconds for r in rows)]
    figure.legend(handles=shown, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("Speed relative to the fastest peer (further right is faster)", size=10)
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
