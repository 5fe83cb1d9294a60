#!/usr/bin/env python3
"""Measures a coordinator under thousands of real connections, beside torch's TCPStore, and its
state machine under as many simulated members as a machine cannot connect.

Each figure is the median over rounds. All the clients are one process, on this machine.
"""

import argparse
import json
import math
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "collectives"))

from namespaces import isolate
from programs import BUILD, ROOT, run_script
from watched import Watched, eventually, reserve_port

PEER = Path(__file__).with_name("tcp_store.py")
TITLES = {
    "nodes": "Muster: connect and pass a barrier; another barrier",
    "tcpstore": "TCPStore: connect and pass a barrier; another barrier",
    "members": "Muster: connect and form a quorum; form another without one member",
}


class Figures(NamedTuple):
    start: float  # Seconds.
    again: float
    start_memory: float  # KiB at the server's peak, beyond what it had with no client.
    memory: float
    idle_load: float  # Of one core, at the server.


def kib_of(server: Watched, field: str) -> int:
    return int(Path(f"/proc/{server.pid}/status").read_text().split(field + ":")[1].split()[0])


def cpu_seconds_of(server: Watched) -> float:
    clock = (~server.pid << 3) | 2  # What clock_getcpuclockid(3) gives, which Python lacks.
    return time.clock_gettime(clock)


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def observe(server: Watched, clients: list[object], idles: bool) -> Figures:
    empty = kib_of(server, "VmRSS")
    with Watched(clients) as load:
        start = load.await_record(lambda _: True, 0)["seconds"]
        start_memory = kib_of(server, "VmHWM") - empty
        again = statistics.median(
            load.await_record(lambda _: True, line)["seconds"] for line in range(1, 6)
        )
        busy, idle_load = cpu_seconds_of(server), math.nan
        if idles:
            idle = load.await_record(lambda record: record["phase"] == "idle", 0)["seconds"]
            idle_load = (cpu_seconds_of(server) - busy) / idle
        return Figures(start, again, start_memory, kib_of(server, "VmHWM") - empty, idle_load)


def torch_python() -> str:
    peers = subprocess.check_output([ROOT / "scripts/install-peers", "torch"], text=True)
    return f"{peers.strip()}/torch/bin/python"


def measure(kind: str, count: int, heartbeat_timeout: str, python: str, idles: bool) -> Figures:
    """`python` has torch. Only if it `idles` does it wait for the idle load."""
    with ExitStack() as stack:
        if kind == "tcpstore":
            server = stack.enter_context(Watched([python, PEER, "serve"]))
            port = server.await_record(lambda _: True, 0)["port"]
            return observe(server, [python, PEER, port, count], idles)
        port = reserve_port(stack)
        address = f"127.0.0.1:{port}"
        flags = ("--bind", address, "--nodes", count, "--heartbeat-timeout", heartbeat_timeout)
        server = stack.enter_context(Watched([BUILD / "bin/muster", "serve", *flags]))
        eventually(lambda: listens(port), "the coordinator listened")
        return observe(server, [BUILD / "bench/scale/scale_load", address, kind, count], idles)


def print_connections(runs: dict[int, list[Figures]]) -> None:
    print("| Clients | Start | Again | Peak memory for each | Idle load |\n|---|---|---|---|---|")
    medians = {
        count: Figures(*map(statistics.median, zip(*rounds, strict=True)))
        for count, rounds in runs.items()
    }
    for count, row in medians.items():
        print(
            f"| {count:,} | {row.start:.2f} s | {row.again * 1000:.0f} ms "
            f"| {row.memory / count:.1f} KiB | {row.idle_load:.0%} |"
        )
    least, most = medians[min(medians)], medians[max(medians)]
    # A few clients may fit in the memory that a server has at its start.
    growth = Figures(*(a / b if b else math.nan for a, b in zip(most, least, strict=True)))
    print(
        f"Growth from {min(medians):,} to {max(medians):,}: start {growth.start:.1f}, "
        f"again {growth.again:.1f}, memory at start {growth.start_memory:.1f}, "
        f"in all {growth.memory:.1f}"
    )


def print_simulation(counts: list[int], rounds: int) -> None:
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for count in counts * rounds:
        command = [str(BUILD / "tests/simulator/simulate"), "--members", str(count)]
        for phase in map(json.loads, subprocess.check_output(command).splitlines()):
            times[phase["phase"]][count].append(phase["seconds"])
    print("\nSimulated members: time in the coordinator's state machine")
    print("| Members | " + " | ".join(times) + " |\n|---" + "|---" * len(times) + "|")
    for count in counts:
        cells = (f"{statistics.median(phase[count]) * 1000:.1f} ms" for phase in times.values())
        print(f"| {count:,} | " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1000, 3000, 10_000])
    parser.add_argument("--simulated", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--kinds", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument("--heartbeat-timeout", default="60s")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < max(args.clients) + 100:
        parser.error(f"the limit on open files is {most_files}; see ulimit -Hn")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    python = torch_python() if "tcpstore" in args.kinds else ""  # While it can be downloaded.
    isolate()  # TCPStore asks the name server about each client, which then fails at once.

    runs: dict[str, dict[int, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for count in args.clients * args.rounds:
        for kind in args.kinds:
            runs[kind][count].append(measure(kind, count, args.heartbeat_timeout, python, True))
    for kind in args.kinds:
        print("\n" + TITLES[kind])
        print_connections(runs[kind])
    print_simulation(args.simulated, args.rounds)


if __name__ == "__main__":
    run_script(main)
