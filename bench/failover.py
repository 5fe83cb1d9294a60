#!/usr/bin/env python3
"""Measures what the loss of the coordinator costs a job of the example.

With a directory: the longest gap between commits around a SIGKILL and restart of the coordinator.
With etcd: the time from the leader's SIGKILL or SIGSTOP, followed at once by a worker's SIGKILL,
until every survivor has committed a step of the next quorum.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))

from watched import Etcd, Watched, eventually, reserve_port

ROOT = Path(__file__).resolve().parent.parent
WORKERS = 4
EXAMPLE = (ROOT / "build/bin/fashion-mnist", "--json", "--steps", 10**9)


class Job:
    def __init__(self, stack: ExitStack, coordinators: int, *flags: object) -> None:
        self._stack, self._flags = stack, flags
        addresses = [f"127.0.0.1:{reserve_port(stack)}" for _ in range(coordinators)]
        self.servers: dict[str, Watched] = {}
        for address in addresses:
            self.serve(address)
        place = ("--nnodes=1", "--coordinator", ",".join(addresses))
        self.run = self._muster("run", "-n", WORKERS, *place, "--", *EXAMPLE)

    def serve(self, address: str) -> None:
        self.servers[address] = self._muster("serve", "--bind", address, *self._flags)
        self.servers[address].await_log("listening on")

    def leader(self) -> str | None:
        for address, server in self.servers.items():
            news = [line for line in server.err if "leading" in line]
            if news and "leading, in term" in news[-1]:
                return address
        return None

    def await_commit(self, rank: int, after: float, start: int | None = None) -> Any:
        return self.run.await_record(lambda c: c["rank"] == rank and c["time"] > after, start)

    def await_all(self, rank: int) -> Any:
        return self.run.await_record(lambda c: (c["rank"], c["members"]) == (rank, WORKERS))

    def _muster(self, *arguments: object) -> Watched:
        variables = {"MUSTER_TOKEN": "a token for the benchmark", "MUSTER_HOSTING": "provided"}
        return self._stack.enter_context(
            Watched([ROOT / "build/bin/muster", *arguments], variables)
        )


def longest_gap(commits: list[Any], start: float, end: float) -> float:
    times = [c["time"] for c in commits if c["rank"] == 0 and start <= c["time"] <= end]
    return float(max(later - earlier for earlier, later in pairwise(times)))


def measure_restarts(folder: Path, trials: int) -> None:
    calm, struck = [], []
    with ExitStack() as stack:
        job = Job(stack, 1, "--state-dir", folder / "state")
        (address,) = job.servers
        for _ in range(trials):
            start = job.await_all(0)["time"]
            middle = job.await_commit(0, start + 2)["time"]
            job.servers[address].kill()
            job.await_commit(0, middle + 0.5)
            job.serve(address)
            end = job.await_commit(0, middle + 2)["time"]
            calm.append((start, middle))
            struck.append((middle, end))
        commits = job.run.records("commit")
    gaps = [statistics.median(longest_gap(commits, *span) for span in s) for s in (calm, struck)]
    print(f"Longest gap between commits in 2 s, median of {trials}:", end=" ")
    print(f"{gaps[0] * 1000:.1f} ms undisturbed, {gaps[1] * 1000:.1f} ms with a restart.\n")


def measure_failovers(folder: Path, lease: int, fault: signal.Signals, trials: int) -> list[float]:
    pauses = random.Random(0)
    times = []
    with ExitStack() as stack:
        etcd = Etcd(stack, folder / f"{lease}-{fault.name}")
        job = Job(stack, 3, etcd.flag, f"--lease={lease}s")
        for trial in range(trials):
            victim = trial % WORKERS
            pid = job.await_all(victim)["pid"]
            leader = eventually(job.leader, "a coordinator leads")
            time.sleep(pauses.uniform(1, 2))  # So that faults fall anywhere between two renewals.
            seen, start = len(job.run.out), time.time()
            job.servers[leader].send(fault)
            os.kill(pid, signal.SIGKILL)
            # Only the step in flight can commit this soon: the next needs a new leader's quorum.
            survivors = set(range(WORKERS)) - {victim}
            commits = [job.await_commit(rank, start + 0.5, seen) for rank in survivors]
            times.append(max(commit["time"] for commit in commits) - start)
            job.servers[leader].kill()
            job.serve(leader)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--leases", type=int, nargs="+", default=[2, 5], help="in seconds")
    args = parser.parse_args()
    if args.trials < 1:
        parser.error("--trials must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        measure_restarts(Path(folder), args.trials)
        print("| Lease | The leader gets | Median | Worst | Worst within the lease + 1 s |")
        print("|--:|---|--:|--:|---|", flush=True)
        for lease in args.leases:
            for fault in (signal.SIGKILL, signal.SIGSTOP):
                times = measure_failovers(Path(folder), lease, fault, args.trials)
                median, worst = statistics.median(times), max(times)
                within = "yes" if worst <= lease + 1 else "no"
                print(
                    f"| {lease} s | {fault.name} | {median:.2f} s | {worst:.2f} s | {within} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
