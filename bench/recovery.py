#!/usr/bin/env python3
"""Measures the time from a worker's SIGKILL or SIGSTOP to the survivors' next commit.

The clock starts just before the signal is sent. It stops when the last survivor has committed a
step without the victim, so a step that was already in flight does not count.
"""

import argparse
import random
import signal
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))

from example_job import TRANSPORTS, Commit, ExampleJob, JobError

WORKERS = 4
ENDLESS = 10**9  # Steps.
HEARTBEAT_TIMEOUT = 1.0  # Seconds.
KILL_ALLOWANCE = 0.020  # Beyond two ordinary steps.
STOP_ALLOWANCE = 0.5  # Beyond the heartbeat timeout.
SETTINGS = {
    "tls": {"MUSTER_TRANSPORT": "tcp", "MUSTER_ENCRYPTION": "always"},  # As between hosts.
    **{name: {"MUSTER_TRANSPORT": name} for name in TRANSPORTS},
}


@dataclass(frozen=True)
class Measurement:
    recoveries: list[float]
    ordinary_step: float


def step_times(commits: list[Commit]) -> list[float]:
    """The gaps between each worker's successive commits."""
    latest: dict[int, float] = {}
    gaps = []
    for commit in commits:
        if commit.pid in latest:
            gaps.append(commit.time - latest[commit.pid])
        latest[commit.pid] = commit.time
    return gaps


def time_to_recover(job: ExampleJob, victim: int, pid: int, fault: signal.Signals) -> float:
    start = len(job.commits)
    struck = time.time()
    job.send(pid, fault)
    commits = job.await_commits(
        set(range(WORKERS)) - {victim},
        start,
        "the survivors committed",
        lambda commit: commit.members == WORKERS - 1 and commit.time > struck,
    )
    return max(commit.time for commit in commits.values()) - struck


def measure(transport: str, fault: signal.Signals, trials: int) -> Measurement:
    # A kill must be noticed without the help of heartbeats.
    timeout = "10m" if fault == signal.SIGKILL else f"{HEARTBEAT_TIMEOUT * 1000:.0f}ms"
    pauses = random.Random(0)
    recoveries = []
    steps = []
    with ExampleJob(
        WORKERS,
        ENDLESS,
        run_flags=["--heartbeat-timeout", timeout],
        environment=SETTINGS[transport],
    ) as job:
        for trial in range(trials):
            pids = job.await_all_training()
            # Ordinary steps are those of a whole job, with no worker starting up beside it. The
            # pause varies so that faults fall anywhere in a step, and between heartbeats.
            start = len(job.commits)
            time.sleep(pauses.uniform(0.1, 0.4))
            job.await_all_training(job.commits[start - 1].step + 3)
            steps += step_times(job.commits[start:])
            time.sleep(pauses.uniform(0, 0.02))
            victim = trial % WORKERS
            recoveries.append(time_to_recover(job, victim, pids[victim], fault))
    return Measurement(recoveries, statistics.median(steps))


def print_row(transport: str, fault: signal.Signals, result: Measurement) -> None:
    if fault == signal.SIGKILL:
        bound = 2 * result.ordinary_step + KILL_ALLOWANCE
    else:
        bound = HEARTBEAT_TIMEOUT + STOP_ALLOWANCE
    median = statistics.median(result.recoveries)
    times = (result.ordinary_step, median, max(result.recoveries), bound)
    cells = [transport, fault.name, str(len(result.recoveries))]
    cells += [f"{seconds * 1000:.1f} ms" for seconds in times]
    print("|", " | ".join([*cells, "yes" if median <= bound else "no"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=21, help="trials for each transport")
    parser.add_argument("--stops", type=int, default=7, help="trials for each transport")
    parser.add_argument("--transports", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    if min(args.kills, args.stops) < 0:
        parser.error("the number of trials cannot be negative")

    print(f"{WORKERS} workers of fashion-mnist. The bound is two ordinary steps plus", end=" ")
    print(f"{KILL_ALLOWANCE * 1000:g} ms after SIGKILL, and the heartbeat timeout")
    print(f"({HEARTBEAT_TIMEOUT:g} s) plus {STOP_ALLOWANCE:g} s after SIGSTOP.\n")
    print(
        "| Transport | Signal | Trials | Ordinary step | Median | Worst | Bound | Median within |"
    )
    print("|---|---|--:|--:|--:|--:|--:|---|", flush=True)
    for fault, trials in ((signal.SIGKILL, args.kills), (signal.SIGSTOP, args.stops)):
        for transport in args.transports if trials else ():
            print_row(transport, fault, measure(transport, fault, trials))


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(f"recovery benchmark failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
