#!/usr/bin/env python3
"""Measures what encryption costs between network namespaces, beside MUSTER_ENCRYPTION=off.

It needs root, and says so and does nothing without it.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from healing import MIB, heal
from setting import (
    PROGRAMS,
    Command,
    Host,
    build,
    megabits,
    network,
    obstacle,
    run_ranks,
    run_script,
)

UNLIMITED = 1_000_000  # Mbit/s.
LARGE = 64 * MIB


def places(hosts: Sequence[Host]) -> list[tuple[Command, str]]:
    return [(host.prefix, host.address) for host in hosts]


def microseconds(hosts: Sequence[Host], what: str, encryption: str) -> float:
    command: Command = [PROGRAMS / "muster_rank", "--transport=tcp", what]
    (result,) = run_ranks(command, places(hosts), {"MUSTER_ENCRYPTION": encryption})
    return float(result["median_us"])


def connect_milliseconds(hosts: Sequence[Host], encryption: str) -> float:
    return microseconds(hosts, "--connect", encryption) / 1e3


def allreduce_bytes_per_second(hosts: Sequence[Host], encryption: str) -> float:
    """What each rank sends, and receives as well."""
    sent = LARGE * 2 * (len(hosts) - 1) / len(hosts)
    return 1e6 * sent / microseconds(hosts, f"allreduce:{LARGE}", encryption)


def heal_bytes_per_second(hosts: Sequence[Host], size: int, encryption: str) -> float:
    healer, _ = heal(places(hosts[:2]), size, 100, MUSTER_ENCRYPTION=encryption)
    return size / float(healer["healed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mib", type=int, default=512, help="the size of the state that heals")
    args = parser.parse_args()
    if args.mib < 1 or args.rounds < 1:
        parser.error("it needs a state and a round")
    if why := obstacle():
        print(f"The benchmark is skipped: {why}.")
        return
    build(["muster_rank"])

    def row(name: str, form: str, measure: Callable[[str], float]) -> None:
        rounds = [(measure("off"), measure("on")) for _ in range(args.rounds)]
        plain, encrypted = map(statistics.median, zip(*rounds, strict=True))
        cells = [name, form.format(plain), form.format(encrypted), f"{encrypted / plain:.2f}"]
        print("|", " | ".join(cells), "|", flush=True)

    size = args.mib * MIB
    print("| | Off | Encrypted | Ratio |\n|---|--:|--:|--:|", flush=True)
    with network(4, 1000, 0) as hosts:
        link = 1e6 / 8 * megabits([(hosts[0], hosts[1])], 1)
        row(
            "64 MiB allreduce on 4 hosts, as a share of 1 Gbit/s",
            "{:.1%}",
            lambda encryption: allreduce_bytes_per_second(hosts, encryption) / link,
        )
        row(
            f"Healing {args.mib} MiB, as a share of 1 Gbit/s",
            "{:.1%}",
            lambda encryption: heal_bytes_per_second(hosts, size, encryption) / link,
        )
    with network(4, UNLIMITED, 0) as hosts:
        pair = hosts[:2]
        row(
            "64 MiB allreduce on 2 hosts, each way on one core",
            "{:.2f} GB/s",
            lambda encryption: allreduce_bytes_per_second(pair, encryption) / 1e9,
        )
        row(
            "Healing, with one core at each end",
            "{:.2f} GB/s",
            lambda encryption: heal_bytes_per_second(pair, size, encryption) / 1e9,
        )
        row(
            "8 B allreduce on 2 hosts",
            "{:.1f} µs",
            lambda encryption: microseconds(pair, "allreduce:8", encryption),
        )
        row("Connecting 2 members anew", "{:.2f} ms", partial(connect_milliseconds, pair))
        row("Connecting 4 members anew", "{:.2f} ms", partial(connect_milliseconds, hosts))
    print(f"\nA share is of what plain TCP carries on that link, {8e-6 * link:.0f} Mbit/s.")


if __name__ == "__main__":
    run_script(main)
