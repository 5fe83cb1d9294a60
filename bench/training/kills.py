#!/usr/bin/env python3
"""Trains one model through the same kills under Muster, torchft and `torchrun --max-restarts`."""

import argparse
import statistics
from pathlib import Path

from jobs import SYSTEMS, Job, Training
from plots import plot, plotter
from setting import BUILD, enter, log, run_script
from stalls import Run

FIRST_KILL = 5.0  # Seconds.


def report(runs: list[Run]) -> None:
    ours = next((statistics.mean(run.stalls()) for run in runs if run.name == "muster"), 0)
    titles = "Stall for each kill | Mean stall | Over Muster's | Attempts committed | Samples"
    print(f"| System | Ordinary step | {titles} |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for run in runs:
        mean = statistics.mean(run.stalls())
        cells = [run.name, f"{1e3 * run.ordinary_step():.1f} ms"]
        cells += [", ".join(f"{each:.2f}" for each in run.stalls()), f"{mean:.3f} s"]
        cells += [
            f"{mean / ours:.1f}" if ours else "",
            f"{run.committed_share():.2%}",
            f"{run.samples():,}",
        ]
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS[:-1])
    parser.add_argument("--model", default="mlp", help="one of workloads.py's")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--interval", type=float, default=15.0, help="seconds between kills")
    parser.add_argument("--plot", type=Path, default=BUILD / "bench/kills.svg", metavar="FILE")
    args = parser.parse_args()
    if args.workers < 3 or args.kills < 1:
        parser.error("it needs three workers or more, and a kill or more")
    python = plotter()
    programs = enter()
    runs = []
    for system in args.systems:
        log(f"Training under {system}")
        with Job(system, programs, Training(args.model, args.workers)).started() as job:
            runs.append(job.run_through_kills(FIRST_KILL, args.kills, args.interval))
    report(runs)
    plot(python, runs, args.plot)


if __name__ == "__main__":
    run_script(main)
