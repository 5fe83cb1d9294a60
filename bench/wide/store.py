#!/usr/bin/env python3
"""Times the store and barriers beside TCPStore and jaxlib's service, and the start of large jobs.

Every service and client is a process of its own. The peers' clients are called from Python.
"""

import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack

import suite
from interfaces import ENVIRONMENT, NATIVE, julia, python, torch, torch_python
from namespaces import isolate
from programs import MUSTER, BenchError, Command
from reno import DEFAULT
from suite import OURS, Cell, Options, human

sys.path.append(str(suite.HERE.parent / "scale"))

import measure as scale

from watched import eventually, reserve_port

INTERFACES = ("C++", "C", "Python", "torch", "Julia")
PEERS = ("TCPStore", "jaxlib")
SIZES = {100: 500, 30_000: 200, 3_000_000: 10}  # With the number of calls in a round.
FEATURES = {"get": "store get", "set-get": "store set then get"}
GOALS = {("get", 100): 1.5, ("set-get", 100): 1.5, ("get", 3_000_000): 1.5}  # From Python.
BARRIERS = 100
CLIENTS = (1000, 10_000)
MEMORY_GOAL = 8 * 1024  # For each client.


def worker(kind: str) -> Command:
    if kind in ("C++", "C"):
        return [NATIVE / "store_native", kind]
    if kind == "Julia":
        return [*julia("store.jl"), kind]
    return [*(python if kind == "Python" else torch)("store_worker.py"), kind]


class Job:
    """A service and its ranks, which wait for commands until `stack` closes."""

    def __init__(self, stack: ExitStack, kind: str, ranks: int) -> None:
        self._stack, self._kind = stack, kind
        self._log = stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        port = reserve_port(stack)
        address = f"127.0.0.1:{port}"
        if kind in PEERS:
            self._start([*worker(kind), address, "-1", str(ranks)])
        else:
            flags = [f"--bind={address}", f"--nodes={ranks}", "--heartbeat-timeout=100s"]
            self._start([MUSTER, "serve", *flags])
        eventually(lambda: scale.listens(port), f"the service of {kind} listened")
        self._ranks = [
            self._start([*worker(kind), address, str(rank), str(ranks)]) for rank in range(ranks)
        ]
        self.seconds("barrier", 0, 1)  # All have started.

    def _start(self, command: Command) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **ENVIRONMENT, "TF_CPP_MIN_LOG_LEVEL": "1"},
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def seconds(self, operation: str, size: int, calls: int) -> float:
        for rank in self._ranks:
            print(operation, size, calls, file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() if rank.stdout else "" for rank in self._ranks]
        if not all(lines):
            self._log.seek(0)
            raise BenchError(f"a rank of {self._kind} ended early:\n{self._log.read()[-2000:]}")
        return float(statistics.median(json.loads(line)["seconds"] for line in lines))


def play(options: Options, ranks: int, cells: Mapping[tuple[str, int, int], list[Cell]]) -> None:
    """`cells` are by operation, size and number of calls."""
    interfaces = dict.fromkeys(cell.interface for each in cells.values() for cell in each)
    with ExitStack() as stack:
        jobs = {kind: Job(stack, kind, ranks) for kind in (*interfaces, *PEERS) if interfaces}
        for command, each in cells.items():
            kinds = [*(cell.interface for cell in each), *PEERS] if each else []
            calls = {kind: functools.partial(jobs[kind].seconds, *command) for kind in kinds}
            times = options.interleave(calls)
            for cell in each:
                cell.report({OURS: times[cell.interface], **{peer: times[peer] for peer in PEERS}})


def measure_store(options: Options) -> None:
    cells = {}
    for typical, calls in SIZES.items():
        size = options.near(typical, "value")
        for operation, feature in FEATURES.items():
            each = [Cell(feature, interface, human(size), size) for interface in INTERFACES]
            each[INTERFACES.index("Python")].goal = GOALS.get((operation, typical), 1.0)
            cells[operation, size, calls] = list(filter(options.wants, each))
    play(options, 1, cells)


def measure_barriers(options: Options) -> None:
    for ranks in (2, options.near(10, "ranks")):
        each = [Cell("store barrier", way, f"{ranks} ranks", ranks) for way in INTERFACES]
        play(options, ranks, {("barrier", 0, BARRIERS): list(filter(options.wants, each))})


def measure_crowds(options: Options) -> None:
    """One process plays all the clients, as scale/measure.py describes."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for count in CLIENTS:
        start, again, memory = (
            Cell(feature, "C++", f"{count:,} clients", count, unit)
            for feature, unit in [
                ("store start-up", "s"),
                ("store barrier of a crowd", "s"),
                ("memory of the store's service for each client", "B"),
            ]
        )
        if not any(map(options.wants, (start, again, memory))):
            continue
        kinds = {OURS: "nodes", "TCPStore": "tcpstore"}
        rounds = options.interleave(
            {
                name: functools.partial(scale.measure, kind, count, "60s", torch_python(), False)
                for name, kind in kinds.items()
            }
        )
        sizes = {name: [x.memory * 1024 / count for x in each] for name, each in rounds.items()}
        memory.goal = statistics.median(sizes["TCPStore"]) / MEMORY_GOAL
        for cell, figures in [
            (start, {name: [x.start for x in each] for name, each in rounds.items()}),
            (again, {name: [x.again for x in each] for name, each in rounds.items()}),
            (memory, sizes),
        ]:
            if options.wants(cell):
                cell.report(figures)


def measure(options: Options) -> None:
    for kind in INTERFACES:
        worker(kind)  # While it can still be installed.
    isolate()
    DEFAULT.write_text("reno")  # Muster selects it within a host, so the peers get it too.
    measure_store(options)
    measure_barriers(options)
    measure_crowds(options)


if __name__ == "__main__":
    suite.run(measure, __doc__)
