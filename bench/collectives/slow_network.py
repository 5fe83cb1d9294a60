#!/usr/bin/env python3
"""Times allreduce across network namespaces with slow links, beside Gloo and plain TCP.

It needs root, and says so and does nothing without it. The namespaces are removed when it ends.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import plain_tcp
from cases import (
    MIB,
    Case,
    add_list,
    human_number,
    human_size,
    new_parser,
    one_of,
    parse_size,
    print_table,
    whole_number,
)
from contenders import HEAP_KEPT
from namespaces import Host, network, obstacle
from programs import CORES, PROGRAMS, Command, build, log, run_ranks, run_script

CONTENDERS = ("muster", "quantized", "gloo")
ONE_LINK = "Plain TCP, one link"
EXACT, QUANTIZED = "Muster", "Muster, quantized"


@dataclass
class Trial:
    name: str
    connections: int
    measure: Callable[["Trial"], float]  # Mbit/s, which for an allreduce is bus bandwidth.
    rates: list[float] = field(default_factory=list)
    algorithm: str = ""


def bus_megabits(size: int, ranks: int) -> float:
    """What an allreduce has each rank send, at the least."""
    return 8e-6 * size * 2 * (ranks - 1) / ranks


def allreduce_rate(hosts: Sequence[Host], size: int, command: Command, trial: Trial) -> float:
    environment = {"MUSTER_CONNECTIONS": str(trial.connections)}
    if trial.name.startswith("Gloo"):
        environment = HEAP_KEPT
    places = [(host.prefix, host.address) for host in hosts]
    (result,) = run_ranks([*command, str(Case("allreduce", size))], places, environment)
    trial.algorithm = result.get("algorithm", "")
    return bus_megabits(size, len(hosts)) / (1e-6 * float(result["median_us"]))


def plain_rate(links: Sequence[tuple[Host, Host]], trial: Trial) -> float:
    return plain_tcp.megabits(links, trial.connections)


def trials_on(hosts: list[Host], arguments: argparse.Namespace) -> Iterator[Trial]:
    ring = list(zip(hosts, hosts[1:] + hosts[:1], strict=True))
    allreduce = partial(partial, allreduce_rate, hosts, arguments.bytes)
    muster: Command = [PROGRAMS / "muster_rank", "--transport=tcp"]
    gloo: Command = ["chrt", "--batch", "0", PROGRAMS / "gloo_peer"]
    for connections in arguments.connections:
        yield Trial(ONE_LINK, connections, partial(plain_rate, ring[:1]))
        yield Trial("Plain TCP, all links at once", connections, partial(plain_rate, ring))
        if "muster" in arguments.contenders:
            yield Trial(EXACT, connections, allreduce(muster))
        if "quantized" in arguments.contenders:
            yield Trial(QUANTIZED, connections, allreduce([*muster, "--quantized"]))
    if "gloo" in arguments.contenders:
        yield Trial("Gloo", 1, allreduce(gloo))
        # It has two segments on their way at a time, which by default is 2 MiB.
        yield Trial("Gloo, 8 MiB segments", 1, allreduce([*gloo, f"--segment={8 * MIB}"]))


def print_trials(trials: Sequence[Trial], megabits: float) -> None:
    """`megabits` is an allreduce's load on a link."""
    rates = {(each.name, each.connections): statistics.median(each.rates) for each in trials}
    link_rate = max(rate for (name, _), rate in rates.items() if name == ONE_LINK)
    rows = []
    for trial in trials:
        rate = rates[trial.name, trial.connections]
        exact = rates.get((EXACT, trial.connections)) if trial.name == QUANTIZED else None
        rows.append(
            [
                trial.name,
                trial.algorithm,
                str(trial.connections),
                "" if trial.name.startswith("Plain") else human_number(1e3 * megabits / rate),
                human_number(rate),
                "" if trial.name == QUANTIZED else f"{rate / link_rate:.1%}",
                f"**{rate / exact:.2f}**" if exact else "",
            ]
        )
    figures = ["Connections", "Milliseconds", "Mbit/s", "Of the link's rate", "Speed-up"]
    print_table(["Transfer", "Algorithm"], figures, rows)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, rounds=3)
    parser.add_argument("--bytes", type=parse_size, default="64MiB", help="default: %(default)s")
    parser.add_argument("-n", "--ranks", type=whole_number(2, 32), default=4, help="default: 4")
    parser.add_argument(
        "--mbit", type=whole_number(10, 100_000), default=1000, help="default: 1000"
    )
    add_list(parser, "--delay-ms", whole_number(0, 500), "0,20")
    add_list(parser, "--connections", whole_number(1, 16), "1,4")
    add_list(parser, "--contenders", one_of(CONTENDERS), ",".join(CONTENDERS))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if reason := obstacle():
        print(f"The slow network is skipped: {reason}.")
        return
    if not arguments.no_build:
        build(["delay_line", "muster_rank", *["gloo_peer"] * ("gloo" in arguments.contenders)])
    print(
        f"A float32 allreduce of {human_size(arguments.bytes)} across {arguments.ranks} namespaces"
        f" on {CORES} cores, each limited to {arguments.mbit:,} Mbit/s in each\ndirection. An"
        " allreduce's Mbit/s is bus bandwidth: its unquantized size times 2(n - 1)/n, over its"
        " time.\nThe link's rate is the best of plain TCP on one link. Medians of"
        f" {arguments.rounds} rounds.\n"
    )
    order = random.Random(0)
    for delay in arguments.delay_ms:
        with network(arguments.ranks, arguments.mbit, delay) as hosts:
            round_trip = plain_tcp.round_trip_ms(hosts[0], hosts[1])
            trials = list(trials_on(hosts, arguments))
            for number in range(1, arguments.rounds + 1):
                log(f"{delay} ms of delay: round {number} of {arguments.rounds}")
                for trial in order.sample(trials, len(trials)):
                    trial.rates.append(trial.measure(trial))
        title = f"{delay} ms of delay each way" if delay else "No delay"
        print(f"### {title}\n\nAn idle round trip takes {human_number(round_trip)} ms.\n")
        print_trials(trials, bus_megabits(arguments.bytes, arguments.ranks))


if __name__ == "__main__":
    run_script(main)
