#!/usr/bin/env python3
"""Times Trainer, Lightning and Accelerate under Muster and under torchrun, and a kill in each."""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from setting import (
    ENVIRONMENT,
    HERE,
    MUSTER,
    ROOT,
    BenchError,
    Command,
    isolate,
    log,
    output_of,
    run_script,
    run_together,
)

FRAMEWORKS = ("trainer", "lightning", "accelerate")
SYSTEMS = ("muster", "torchrun")
# The kill is halfway between two checkpoints, as on average. By the last step, a replacement has
# joined. Short steps need more of them for a steady mean.
KILL_AND_LAST_STEP = {"tiny": (2025, 3025), "small": (75, 99), "medium": (75, 85)}
SHAPES = {"tiny": "32,2,32", "small": "384,6,64", "medium": "768,6,64"}
FIRST_TIMED = 24


class Figures(NamedTuple):
    steps_per_second: float
    lost: float  # All the time that the kill has added to the run.
    pause: float  # The longest that the job went without a new step, after the kill.


def first_times(lines: list[str]) -> dict[int, float]:
    """When the job first got to each step."""
    times: dict[int, float] = {}
    for step, time in map(json.loads, lines):
        times.setdefault(step, time)
    return times


def train(
    python: str, system: str, workers: int, worker: Command, environment: dict[str, str]
) -> dict[int, float]:
    launcher: Command = [MUSTER, "run", "-n", str(workers), "--", python]
    if system == "torchrun":
        flags = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
        launcher = [python, "-m", "torch.distributed.run", *flags, f"--nproc-per-node={workers}"]
    with tempfile.TemporaryDirectory() as folder:
        program = [HERE / "frameworks_worker.py", *worker, "--folder", folder]
        run_together(
            [[*launcher, *program]], environment | {"MUSTER_CHECKPOINT_DIR": folder + "/m"}
        )
        if "--kill-at" in worker and not Path(folder, "killed").exists():
            raise BenchError(f"no worker was killed under {system}")
        return first_times(Path(folder, "steps").read_text().splitlines())


def figures_of(times: dict[int, float], kill_at: int) -> Figures:
    """The steps that are timed before the kill have one save in each 50."""
    before, last = kill_at - 1, max(times) - 1
    step = (times[before] - times[FIRST_TIMED]) / (before - FIRST_TIMED)
    pause = max(times[each + 1] - times[each] for each in range(before, last))
    return Figures(1 / step, times[last] - times[before] - (last - before) * step, pause)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument(
        "--models", nargs="+", choices=KILL_AND_LAST_STEP, default=KILL_AND_LAST_STEP
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.workers < 2 or args.rounds < 1:
        parser.error("it needs two workers or more, and a round or more")
    python = output_of(ROOT / "scripts/python-env", "--frameworks").strip()
    isolate()
    titles = "Steps per second", "Time lost to a kill", "Longest pause"
    print(
        "| Framework | Model |",
        " | ".join(f"{each}: Muster | torchrun | Ratio" for each in titles),
        "|",
    )
    print("|---|---|" + "--:|" * 9)
    for framework, model in itertools.product(args.frameworks, args.models):
        kill_at, steps = KILL_AND_LAST_STEP[model]
        worker: Command = [
            framework,
            f"--model={SHAPES[model]}",
            f"--steps={steps}",
            *("--kill-at", str(kill_at)),
        ]
        runs: dict[str, list[Figures]] = {system: [] for system in SYSTEMS}
        for _, system in itertools.product(range(args.rounds), SYSTEMS):
            times = train(python, system, args.workers, worker, ENVIRONMENT)
            runs[system].append(figures_of(times, kill_at))
            log(f"{framework}, {model}, {system}: {runs[system][-1]}")
        cells = []
        for field, unit in enumerate(("", " s", " s")):
            ours, theirs = (statistics.median(each[field] for each in runs[s]) for s in SYSTEMS)
            cells += [f"{ours:.2f}{unit}", f"{theirs:.2f}{unit}", f"**{ours / theirs:.2f}**"]
        print(f"| {framework} | {model} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    run_script(main)
