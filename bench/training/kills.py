#!/usr/bin/env python3
"""Trains one model through the same kills under Muster, torchft and `torchrun --max-restarts`."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from setting import (
    BUILD,
    ENVIRONMENT,
    HERE,
    LIGHTHOUSE,
    MUSTER,
    ROOT,
    BenchError,
    Command,
    enter,
    log,
    output_of,
    run_script,
    running,
)
from stalls import Run

FIRST_KILL = 5.0  # Seconds.
TIMEOUT = 300.0
TUNED_LIGHTHOUSE = ["--heartbeat_timeout_ms=500", "--join_timeout_ms=100", "--quorum_tick_ms=10"]
SYSTEMS = ("muster", "torchft", "torchft-tuned", "torchrun", "torchrun-tuned")


class Job:
    """A system's processes."""

    def __init__(self, stack: contextlib.ExitStack, system: str, programs: Path, args: Any) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = stack.enter_context((self._folder / "log").open("a+b"))
        self._record = stack.enter_context((self._folder / "attempts").open("a+"))
        self._unread = ""
        self.attempts: list[dict[str, Any]] = []
        self._replicas: list[subprocess.Popen[bytes]] = []

        kind, _, tuned = system.partition("-")
        size = str(args.workers)
        worker: Command = [HERE / "kills_worker.py", kind, "--folder", self._folder]
        worker = [*worker, "--model", args.model, "--workers", size]
        python = programs / "python"
        if kind == "muster":
            self._start([MUSTER, "run", "-n", size, "--", python, *worker])
        elif kind == "torchrun":
            flags = [
                "--standalone",
                "--local-addr=127.0.0.1",
                "--max-restarts=1000",
                "--nproc-per-node",
                size,
            ]
            if tuned:
                flags, worker = (
                    [*flags, "--monitor-interval=0.01"],
                    [*worker, "--checkpoint-every=10"],
                )
            self._start([python, "-m", "torch.distributed.run", *flags, *worker])
        else:
            flags = [
                "--bind=127.0.0.1:29510",
                "--min_replicas=2",
                *(TUNED_LIGHTHOUSE if tuned else []),
            ]
            self._start([programs / "torchft_lighthouse", *flags], RUST_LOG="off")
            self._replica = [
                python,
                *worker,
                "--lighthouse",
                LIGHTHOUSE,
                *(["--timeout=0.5"] if tuned else []),
            ]
            self._replicas = [self._start_replica(rank) for rank in range(args.workers)]

    def _start(self, command: Command, **variables: str) -> subprocess.Popen[bytes]:
        return self._stack.enter_context(
            running(command, {**ENVIRONMENT, **variables}, self._log, self._log)
        )

    def _start_replica(self, rank: int) -> subprocess.Popen[bytes]:
        return self._start(self._replica, RANK=str(rank), RUST_LOG="off")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Meanwhile it restarts torchft's replicas, which have no launcher."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if time.monotonic() > deadline:
                self._log.seek(0)
                raise BenchError(f"the job does not train:\n{self._log.read()[-3000:].decode()}")
            for rank, replica in enumerate(self._replicas):
                if replica.poll() is not None:
                    self._replicas[rank] = self._start_replica(rank)
            time.sleep(0.02)

    def read(self) -> list[dict[str, Any]]:
        *lines, self._unread = (self._unread + self._record.read()).split("\n")
        self.attempts += map(json.loads, lines)
        return self.attempts

    def kill(self, rank: int) -> None:
        """Passes over a rank whose last known process has died and whose next has yet to report."""
        pid = next(each["pid"] for each in reversed(self.read()) if each["rank"] == rank)
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if str(self._folder) in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGKILL)


def measure(system: str, programs: Path, args: Any) -> Run:
    with contextlib.ExitStack() as stack:
        job = Job(stack, system, programs, args)

        def all_train() -> bool:
            whole = [each for each in job.read()[-100:] if each["members"] == args.workers]
            return len({each["rank"] for each in whole if each["committed"]}) == int(args.workers)

        def pass_time(until: float) -> None:
            job.wait_until(lambda: time.monotonic() - began >= until)

        job.wait_until(all_train)
        began, kills = time.monotonic(), []
        for number in range(args.kills):
            pass_time(FIRST_KILL + number * args.interval)
            job.read()
            kills.append(time.monotonic() - began)
            job.kill(args.workers - 1 - number % args.workers)
        pass_time(seconds := FIRST_KILL + args.kills * args.interval)
        attempts = [{**each, "time": each["time"] - began} for each in job.read()]
    attempts.sort(key=lambda each: each["time"])
    return Run(system, seconds, kills, [each for each in attempts if 0 <= each["time"] <= seconds])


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
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--model", default="mlp", help="one of workloads.py's")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--interval", type=float, default=15.0, help="seconds between kills")
    parser.add_argument("--plot", type=Path, default=BUILD / "bench/kills.svg", metavar="FILE")
    args = parser.parse_args()
    if args.workers < 3 or args.kills < 1:
        parser.error("it needs three workers or more, and a kill or more")
    plotter = output_of(
        ROOT / "scripts/python-env", HERE.parent / "collectives/requirements.txt"
    ).strip()
    programs = enter()
    runs = []
    for system in args.systems:
        log(f"Training under {system}")
        runs.append(measure(system, programs, args))
    report(runs)

    curves = args.plot.with_suffix(".json")
    curves.write_text(
        json.dumps(
            [
                {
                    "name": run.name,
                    "seconds": run.seconds,
                    "kills": run.kills,
                    "progress": run.progress(),
                }
                for run in runs
            ]
        )
    )
    output_of(plotter, HERE / "kills_plot.py", curves, args.plot)
    log(f"The plot is in {args.plot}")


if __name__ == "__main__":
    run_script(main)
