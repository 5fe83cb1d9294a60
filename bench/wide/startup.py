#!/usr/bin/env python3
"""Times what comes before a program's first step."""

import functools

import suite
from programs import ROOT, output_of, run_together
from setting import ENVIRONMENT
from suite import OURS, Cell, Options


def import_seconds(python: str, module: str) -> float:
    timed = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(run_together([[python, "-c", timed]], ENVIRONMENT))


def measure(options: Options) -> None:
    python = output_of(ROOT / "scripts/python-env").strip()
    if options.wants(cell := Cell("import", "Python", "muster")):
        modules = {OURS: "muster", "NumPy": "numpy"}
        contenders = {
            name: functools.partial(import_seconds, python, each) for name, each in modules.items()
        }
        cell.report(options.interleave(contenders))


if __name__ == "__main__":
    suite.run(measure, __doc__)
