#!/usr/bin/env python3
"""Measures how long a checkpoint holds a loop up, beside torch's `async_save`.

A step waits as for a GPU, and then changes every tensor. The stall is the time by which the steps
from one checkpoint to the next take longer than as many undisturbed steps.
"""

import argparse
import statistics
import tempfile

from setting import (
    BUILD,
    ENVIRONMENT,
    HERE,
    MUSTER,
    ROOT,
    Command,
    output_of,
    results_in,
    run_script,
    run_together,
)

SYSTEMS = ("muster", "async_save")


def measure(system: str, workers: int, args: argparse.Namespace) -> tuple[float, float]:
    """The slowest worker's median stall, and the most bytes that one wrote for a checkpoint."""
    python = output_of(ROOT / "scripts/python-env", "--frameworks").strip()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        flags = ["--restart=all"] if system == "async_save" else []
        launcher: Command = [MUSTER, "run", f"-n{workers}", "--max-restarts=0", *flags, "--"]
        settings = [str(each) for each in (args.mib, args.tensors, args.step_seconds)]
        program: Command = [python, HERE / "checkpoints_worker.py", system, folder, *settings]
        results = results_in(run_together([[*launcher, *program]], ENVIRONMENT))
    return max(each["stall"] for each in results), max(each["written"] for each in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of the state")
    parser.add_argument("--tensors", type=int, default=128)
    parser.add_argument("--step-seconds", type=float, default=0.5)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=BUILD, help="where the checkpoints go")
    args = parser.parse_args()
    print("| Replicas | Muster | `async_save` | Ratio | Most that one replica writes |")
    print("|--:|--:|--:|--:|--:|", flush=True)
    for workers in args.workers:
        rounds = [[measure(each, workers, args) for each in SYSTEMS] for _ in range(args.rounds)]
        ours, theirs = (statistics.median(each[i][0] for each in rounds) for i in (0, 1))
        ratio = statistics.median(own[0] / other[0] for own, other in rounds)
        written = max(own[1] for own, _ in rounds) / (1 << 20)
        cells = f"{1000 * ours:.0f} ms | {1000 * theirs:.0f} ms | {ratio:.2f} | {written:.0f} MiB"
        print(f"| {workers} | {cells} |", flush=True)


if __name__ == "__main__":
    run_script(main)
