#!/usr/bin/env python3
"""Times Muster's collectives on this host, beside Intel MPI, Open MPI, MPICH, Gloo and a bare loop.

A heat tries every setting of the peers. Then each round starts Muster and the settings that are
still in afresh, in a new order. The result is a Markdown table for each operation, and a plot.
"""

import argparse
import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path

import contenders
from cases import (
    OPERATIONS,
    TRANSPORTS,
    Case,
    add_list,
    human_size,
    new_parser,
    one_of,
    parse_size,
    whole_number,
)
from contenders import INSTALLED, INTEL, MPICH, OURS_SHARED, Contender, Field
from programs import CORES, PROGRAMS, ROOT, BenchError, build, log, output_of, run_script
from reno import reno_by_default
from report import OTHER_SIZES, SIZES, Row, print_rows, rows_of
from tournament import Tournament

HERE = Path(__file__).resolve().parent
TARGET_OF = {
    "muster": "muster_cli",
    "intel": "intel_peer",
    "openmpi": "openmpi_peer",
    "mpich": "mpich_peer",
    "gloo": "gloo_peer",
    "bare": "bare_loop",
}
SETTINGS_OF = {
    "intel": contenders.intel_mpi,
    "openmpi": contenders.open_mpi,
    "mpich": contenders.mpich,
    "gloo": contenders.gloo,
    "bare": contenders.bare_loop,
}
PREFIX_OF = {"intel": INTEL, "mpich": MPICH}  # Of those that scripts/install-peers installs.


def parse_variable(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return {name: value}


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, rounds=10)
    add_list(parser, "--operations", one_of(OPERATIONS), ",".join(OPERATIONS))
    parser.add_argument(
        "--bytes",
        type=lambda text: sorted(set(map(parse_size, text.split(",")))),
        metavar="LIST",
        help="default: 8,4KiB,256KiB,4MiB,64MiB for allreduce, and 4KiB,4MiB for the others",
    )
    add_list(parser, "-n --ranks", whole_number(2, 256), "2,4")
    add_list(parser, "--transport", one_of(TRANSPORTS), ",".join(TRANSPORTS))
    add_list(parser, "--contenders", one_of(TARGET_OF), ",".join(TARGET_OF))
    parser.add_argument(
        "--basic", action="store_true", help="no heat: only the peers' usual best settings"
    )
    parser.add_argument("--fixed-root", action="store_true", help="broadcast from rank 0 only")
    parser.add_argument(
        "--also",
        type=parse_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="one more column: Muster with this in its environment",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        default=PROGRAMS / "collectives.svg",
        metavar="FILE",
        help="SVG or PNG; default: %(default)s",
    )
    parser.add_argument("--no-plot", action="store_true", help="print the tables only")
    return parser.parse_args()


def prepare(names: Sequence[str], must_build: bool) -> list[str]:
    """Those of the contenders that can run."""
    for peer, prefix in PREFIX_OF.items():
        if peer in names and must_build:
            try:
                output_of(ROOT / "scripts" / "install-peers", prefix.name)
            except BenchError as error:
                log(str(error))
        if peer in names and not (prefix / "installed").exists():
            print(f"{prefix.name} is left out, as `scripts/install-peers` has not installed it.\n")
            names = [name for name in names if name != peer]
    if must_build:
        build([TARGET_OF[name] for name in names], f"-DMUSTER_PEERS={INSTALLED}")
    for name in names:
        if name != "muster" and not (PROGRAMS / TARGET_OF[name]).exists():
            raise BenchError(f"{TARGET_OF[name]} is not built yet; leave out --no-build")
    return list(names)


def entrants(where: Field, names: Sequence[str], arguments: argparse.Namespace) -> list[Contender]:
    variants: list[dict[str, str]] = [{}, *arguments.also]
    ours = [contenders.muster(each) for each in variants if "muster" in names]
    if ours:
        ours += contenders.on_shared_arrays(ours[0], OURS_SHARED, where)
    others = [each for name in names if name != "muster" for each in SETTINGS_OF[name](where)]
    return [each for each in ours + others if each.basic or not arguments.basic]


def play(tournaments: Sequence[Tournament], arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    if not arguments.basic:
        log("heat")
        for tournament in tournaments:
            tournament.run_heat()
    for number in range(1, arguments.rounds + 1):
        log(f"round {number} of {arguments.rounds}, at {time.monotonic() - began:.0f} s")
        for tournament in tournaments:
            tournament.run_round()


def print_heading(names: Sequence[str], arguments: argparse.Namespace, network: str) -> None:
    print(
        f"Float32 on {CORES} cores. Times are microseconds for a call, each library's with its best"
        " setting. A ratio is\nthe best peer's time over Muster's in one round; the bare loop is no"
        f" peer. Medians of {arguments.rounds} rounds."
    )
    print("Where Muster's arrays are ordinary, only the peers on ordinary memory count.")
    if "intel" in names:
        version = output_of(INTEL / "bin" / "mpiexec.hydra", "--version").partition("Version ")[2]
        print(f"Intel MPI is {version.split()[0]}.")
        if "shm" in arguments.transport and not contenders.intel_heap_is_shared():
            print(
                "With I_MPI_SHM_HEAP=1 and its proxy, it still uses ordinary memory on this host."
            )
    if "openmpi" in names:
        print(f"Open MPI is {output_of('mpirun', '--version').splitlines()[0].split()[-1]}.")
    if "mpich" in names:
        print(f"MPICH is {output_of(MPICH / 'bin' / 'mpichversion', '--version').split()[-1]}.")
    if "tcp" in arguments.transport:
        print(network)
    if "broadcast" in arguments.operations:
        print(f"A broadcast's root {'is rank 0' if arguments.fixed_root else 'rotates'}.")
    print()


def save(rows: Sequence[Row], plot: Path | None) -> None:
    results = PROGRAMS / "collectives.json"
    results.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    log(f"The figures are in {results}")
    if plot:
        python = output_of(ROOT / "scripts" / "python-env", HERE / "requirements.txt").strip()
        output_of(python, HERE / "plot.py", results, plot)
        log(f"The plot is in {plot}")


def main() -> None:
    arguments = parse_arguments()
    names = prepare(arguments.contenders, not arguments.no_build)
    cases = [
        Case(operation, size)
        for operation in arguments.operations
        for size in arguments.bytes or (SIZES if operation == "allreduce" else OTHER_SIZES)
    ]
    fields = [
        Field(ranks, transport, arguments.fixed_root)
        for ranks in arguments.ranks
        for transport in arguments.transport
    ]

    # For shared memory too, as the MPIs' launchers listen on every interface.
    with reno_by_default() as network:
        if "tcp" in arguments.transport:
            log(network)
        tournaments = [Tournament(each, cases, entrants(each, names, arguments)) for each in fields]
        play(tournaments, arguments)

    rows = [row for each in tournaments for row in rows_of(each)]
    print_heading(names, arguments, network)
    print_rows(rows)
    for each in tournaments:
        for case, contender in each.failures:
            place = f"{each.where.ranks} ranks on {TRANSPORTS[each.where.transport]}"
            call = f"{case.operation} of {human_size(case.size)}"
            print(
                f"{contender.name_in(case)} failed the {call} at {place}, and is left out there.\n"
            )
    if not rows:
        raise BenchError("none of these contenders ran any of these cases")
    save(rows, None if arguments.no_plot else arguments.plot)


if __name__ == "__main__":
    run_script(main)
