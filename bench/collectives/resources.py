#!/usr/bin/env python3
"""Measures what Muster's collectives cost: memory, time at large sizes, and CPU while waiting."""

import argparse
import statistics
from collections.abc import Sequence

from cases import (
    GIB,
    MIB,
    OPERATIONS,
    TRANSPORTS,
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
from programs import CORES, PROGRAMS, Result, build, log, loopback, run_ranks, run_script

WAIT_SECONDS = 2


def measure(arguments: argparse.Namespace, transport: str, *words: str) -> list[Result]:
    command = [str(PROGRAMS / "muster_rank"), f"--transport={transport}", *words]
    return run_ranks(command, loopback(arguments.ranks), {})


def links(arguments: argparse.Namespace) -> list[str]:
    return [TRANSPORTS[transport] for transport in arguments.transport]


def print_memory(arguments: argparse.Namespace) -> None:
    calls: list[tuple[Case, Sequence[str]]] = [
        *((Case("allreduce", size), []) for size in arguments.bytes),
        (Case("allreduce", arguments.other_bytes), ["--quantized"]),
        *((Case(operation, arguments.other_bytes), []) for operation in OPERATIONS[1:]),
    ]
    rows = []
    for case, flags in calls:
        rows.append([case.operation + ", quantized" * bool(flags), human_size(case.size)])
        for transport in arguments.transport:
            (result,) = measure(arguments, transport, "--memory", *flags, str(case))
            rows[-1].append(f"{result['extra_bytes'] / MIB:.1f}")
    print(
        "### Extra memory\n\nMiB on the rank that needs most: its peak resident memory, shared"
        " segments included, less what it had with\nits buffers before it connected. The kernel's"
        " socket buffers are not counted.\n"
    )
    print_table(["Call"], ["Size", *links(arguments)], rows)


def print_time(arguments: argparse.Namespace) -> None:
    sizes = arguments.timed_bytes
    cases = [str(Case("allreduce", size)) for size in sizes]
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(arguments.rounds):
        for transport in arguments.transport:
            for size, result in zip(sizes, measure(arguments, transport, *cases), strict=True):
                times.setdefault((transport, size), []).append(result["median_us"] / 1e3)
    rows = []
    for size in sizes:
        medians = [statistics.median(times[each, size]) for each in arguments.transport]
        figures = [figure for median in medians for figure in (median, median * GIB / size)]
        rows.append([human_size(size), *map(human_number, figures)])
    print(f"### Time\n\nMilliseconds for an allreduce. Medians of {arguments.rounds} rounds.\n")
    headings = [heading for link in links(arguments) for heading in (link, "for each GiB")]
    print_table([], ["Size", *headings], rows)


def print_cpu(arguments: argparse.Namespace) -> None:
    flag = f"--wait-seconds={WAIT_SECONDS}"
    results = [measure(arguments, transport, flag)[0] for transport in arguments.transport]
    states = {"idle_seconds": "Idle between calls", "waiting_seconds": "Waiting in a call"}
    print(
        f"### CPU\n\nMilliseconds of CPU time in {WAIT_SECONDS} s, for all threads of the rank that"
        " uses most.\n"
    )
    rows = [[name, *(f"{1e3 * r[key]:.2f}" for r in results)] for key, name in states.items()]
    print_table(["State"], links(arguments), rows)


PARTS = {"memory": print_memory, "time": print_time, "cpu": print_cpu}


def main() -> None:
    parser = new_parser(__doc__, rounds=3)
    parser.add_argument("-n", "--ranks", type=whole_number(2, 256), default=4, help="default: 4")
    add_list(parser, "--transport", one_of(TRANSPORTS), ",".join(TRANSPORTS))
    add_list(parser, "--parts", one_of(PARTS), ",".join(PARTS))
    add_list(parser, "--bytes", parse_size, "4KiB,256KiB,4MiB,64MiB,256MiB,1GiB")
    add_list(parser, "--timed-bytes", parse_size, "64MiB,128MiB,256MiB,512MiB,1GiB")
    parser.add_argument(
        "--other-bytes",
        type=parse_size,
        default="256MiB",
        metavar="SIZE",
        help="for the memory of all but the plain allreduce; default: %(default)s",
    )
    arguments = parser.parse_args()
    if not arguments.no_build:
        build(["muster_rank"])
    print(f"Float32, {arguments.ranks} ranks on {CORES} cores.\n")
    for part in arguments.parts:
        log(part)
        PARTS[part](arguments)


if __name__ == "__main__":
    run_script(main)
