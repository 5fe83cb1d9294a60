#!/usr/bin/env python3
"""Times an exact sum of eight terms, beside the same in NumPy and a bare loop."""

import functools

import suite
from interfaces import ENVIRONMENT, NATIVE, julia, python
from programs import run_together
from suite import OURS, Cell, Options

COUNTS = (100, 30_000, 3_000_000)
TERMS = 8


def seconds(way: str, count: int) -> float:
    if way == "Julia":
        worker = julia("exact_sum.jl")
    elif way in ("Python", "NumPy"):
        worker = python("exact_sum_worker.py")
    else:
        worker = [NATIVE / "exact_sum_native"]
    repeats = 2 + 4_000_000 // (count + 1000)
    flags = [f"--way={way}", f"--count={count}", f"--terms={TERMS}", f"--repeats={repeats}"]
    return float(run_together([[*worker, *flags]], ENVIRONMENT))


def measure(options: Options) -> None:
    for count in map(options.near, COUNTS):
        cells = [
            Cell("exact sum", interface, f"{count:,} elements", count)
            for interface in ("C++", "C", "Python", "Julia")
        ]
        if cells := list(filter(options.wants, cells)):
            ways = ["NumPy", "bare", *(cell.interface for cell in cells)]
            times = options.interleave(
                {way: functools.partial(seconds, way, count) for way in ways}
            )
            for cell in cells:
                own = times[cell.interface]
                cell.report({OURS: own, "NumPy": times["NumPy"], "bare loop": times["bare"]})


if __name__ == "__main__":
    suite.run(measure, __doc__)
