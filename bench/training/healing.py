#!/usr/bin/env python3
"""Measures the healing of a large state beside plain TCP on the same link, and its extra memory.

The clock covers the whole wait for the first step: the quorum, the links and the transfer.
"""

import argparse
import contextlib
import socket
import statistics
from collections.abc import Sequence

from setting import (
    ENVIRONMENT,
    HERE,
    ROOT,
    Command,
    Result,
    network,
    obstacle,
    output_of,
    results_in,
    run_script,
    run_together,
)

MIB = 1 << 20


def heal(
    hosts: Sequence[tuple[Command, str]], size: int, percent: int, **variables: str
) -> list[Result]:
    """The results of the healer, and of its source."""
    program: Command = [output_of(ROOT / "scripts/python-env").strip(), HERE / "healing_member.py"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = [str(port), str(size), str(percent), hosts[0][1]]
    commands = [
        [*prefix, *program, str(rank), *shared, own] for rank, (prefix, own) in enumerate(hosts)
    ]
    results = results_in(run_together(commands, {**ENVIRONMENT, **variables}))
    return sorted(results, key=lambda each: -each["rank"])


def measure(
    hosts: Sequence[tuple[Command, str]], size: int, percent: int, rounds: int
) -> list[str]:
    runs = [heal(hosts, size, percent) for _ in range(rounds)]
    healers = [healer for healer, _ in runs]
    plain, healed = (
        statistics.median(each[key] for each in healers) for key in ("plain", "healed")
    )
    share = statistics.median(each["plain"] / each["healed"] for each in healers)
    extra = max(each["extra"] for run in runs for each in run)
    return [
        f"{percent}%",
        f"{plain:.2f} s",
        f"{healed:.2f} s",
        f"{share:.0%}",
        f"{extra / MIB:.1f} MiB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the state")
    parser.add_argument("--rounds", type=int, default=5, help="a link under 5 Gbit/s gets one")
    parser.add_argument(
        "--megabits", type=int, nargs="+", default=[1000, 10000, 0], help="0 is loopback"
    )
    args = parser.parse_args()
    if args.mib < 1 or args.rounds < 1:
        parser.error("it needs a state and a round")
    print("| Link | Differs | Plain TCP | Healing | Share of the bare rate | Extra memory |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for megabits in args.megabits:
        name = f"{megabits / 1000:g} Gbit/s" if megabits else "loopback"
        if megabits and (why := obstacle()):
            print(f"{name} is skipped: {why}")
            continue
        with contextlib.ExitStack() as stack:
            hosts: list[tuple[Command, str]] = [((), "127.0.0.1")] * 2
            if megabits:
                hosts = [
                    (each.prefix, each.address)
                    for each in stack.enter_context(network(2, megabits, 0))
                ]
            for percent in (100,) if 0 < megabits < 5000 else (100, 1):
                cells = measure(
                    hosts, args.mib * MIB, percent, 1 if 0 < megabits < 5000 else args.rounds
                )
                print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    run_script(main)
