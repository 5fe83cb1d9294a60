#!/usr/bin/env python3
"""Times each collective at 2 ranks through each interface, and the memory that a rank takes.

C++, C and Julia meet the MPIs and Gloo in C++, Python meets the MPIs through mpi4py, and torch
meets its Gloo backend. Each peer has its usual best settings; collectives/compare.py tries all.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import suite
from cases import KIB, MIB, OPERATIONS, TRANSPORTS, Case
from compare import SETTINGS_OF
from contenders import BARE, BARE_SHARED, ORDINARY_PEERS, PEERS, Contender, Field, muster
from interfaces import ENVIRONMENT, collectives_worker, muster_run, through_mpi4py, torch
from namespaces import isolate, run
from programs import results_in, run_together
from reno import DEFAULT
from suite import OURS, Cell, Options, human
from tournament import Tournament

RANKS = 2
SIZES = (256, 64 * KIB, 8 * MIB)
NATIVE = ("C++", "C", "Julia")
# Only the workers in Python have these.
MORE_OPERATIONS = ("async-allreduce", "reduce", "gather", "scatter", "send")
ALL_OPERATIONS = (*OPERATIONS, *MORE_OPERATIONS, "barrier")
SLOW_MEGABITS = 2000  # For both directions together.

Cells = dict[tuple[str, Case], Cell]  # By the interface too.


def cases_of(options: Options, operations: Sequence[str], sizes: Sequence[int]) -> Iterator[Case]:
    for operation in operations:
        for typical in sizes[:1] if operation == "barrier" else sizes:
            yield Case(operation, options.near(typical, operation, multiple=4 * RANKS))


def wanted(
    options: Options,
    feature: str,
    interfaces: Sequence[str],
    cases: Iterable[Case],
    unit: str = "s",
) -> Cells:
    """`feature` has a place for the operation."""
    cells = {}
    for case in cases:
        input = f"{RANKS} ranks" if case.operation == "barrier" else human(case.size)
        for interface in interfaces:
            cell = Cell(feature.format(case.operation), interface, input, case.size, unit)
            if options.wants(cell):
                cells[interface, case] = cell
    return cells


def ours(interface: str, where: Field, cases: Sequence[Case], *flags: str) -> Contender:
    settings = {case.operation: "default" for case in cases}
    if interface == "C++":
        return replace(muster({}), command=[*muster({}).command, *flags])
    command = [*muster_run(where.ranks), *collectives_worker(interface), *flags]
    return Contender(
        interface, settings, command, ENVIRONMENT | {"MUSTER_TRANSPORT": where.transport}
    )


def peers(where: Field, from_python: bool, libraries: Sequence[str]) -> Iterator[Contender]:
    for settings in SETTINGS_OF.values():
        for each in settings(where):
            if not each.basic or each.library not in libraries:
                continue
            if not from_python:
                yield each
            elif bound := through_mpi4py(each):
                more = ALL_OPERATIONS if len(each.settings) > 1 else ()
                yield replace(bound, settings={**dict.fromkeys(more, "default"), **each.settings})


def play(options: Options, where: Field, cells: Cells, *flags: str) -> None:
    """`flags` are for Muster."""
    cases = list(dict.fromkeys(case for _, case in cells))
    own = {interface: ours(interface, where, cases, *flags) for interface, _ in cells}
    libraries = {"": (*ORDINARY_PEERS, BARE), "--shared": (*PEERS, BARE_SHARED)}.get(
        "".join(flags), ORDINARY_PEERS
    )
    rivals = list(peers(where, "Python" in own, libraries)) if cells else []
    tournament = Tournament(where, cases, [*own.values(), *rivals])
    for _ in range(options.rounds):
        tournament.run_round()
    for (interface, case), cell in cells.items():
        best = {OURS: own[interface]}
        for library in libraries:
            name = f"mpi4py on {library}" if interface == "Python" else library
            if ranking := tournament.ranking(case, [library]):
                best[name] = ranking[0]
        times = tournament.times[case]
        seconds = {name: [x / 1e6 for x in times[each]] for name, each in best.items()}
        cell.report(seconds, limits=[BARE, BARE_SHARED])


def play_torch(options: Options, cells: dict[str, Cells]) -> None:
    """`cells` are by transport. All backends are in the same processes, which are slow to start."""
    cases = dict.fromkeys(str(case) for each in cells.values() for _, case in each)
    if not cases:
        return
    libraries = ",".join(["gloo", *(f"muster/{each}" for each in cells if cells[each])])
    worker = [*torch("collectives_worker.py"), f"--rounds={options.rounds}", libraries, *cases]
    times = defaultdict(list)
    for result in results_in(
        run_together([[*muster_run(RANKS, "--restart=all"), *worker]], ENVIRONMENT)
    ):
        times[result["library"], result["case"]].append(result["median_us"] / 1e6)
    for transport, each in cells.items():
        for (_, case), cell in each.items():
            own, gloo = times[f"muster/{transport}", str(case)], times["gloo", str(case)]
            cell.report({OURS: own, "Gloo": gloo})


def peak_bytes(contender: Contender, where: Field, case: Case) -> float:
    return float(contender.measure(where, [case])[0]["peak_bytes"])


def weigh(options: Options, where: Field, cells: Cells) -> None:
    """All of a rank's resident memory at its peak, with its array and its libraries."""
    for (interface, case), cell in cells.items():
        contenders = {OURS: ours(interface, where, [case])}
        for each in peers(where, interface == "Python", ORDINARY_PEERS):
            contenders.setdefault(each.library, each)
        calls = {
            name: functools.partial(peak_bytes, each, where, case)
            for name, each in contenders.items()
        }
        cell.report(replace(options, rounds=1).interleave(calls))


def measure(options: Options) -> None:
    isolate()
    DEFAULT.write_text("reno")  # Muster selects it within a host, so the peers get it too.
    in_torch = {}
    for transport, links in TRANSPORTS.items():
        where, feature = Field(RANKS, transport), f"{{}} over {links}"
        native = cases_of(options, OPERATIONS, SIZES)
        play(options, where, wanted(options, feature, NATIVE, native))
        cases = list(cases_of(options, ALL_OPERATIONS, SIZES))
        play(options, where, wanted(options, feature, ["Python"], cases))
        in_torch[transport] = wanted(options, feature, ["torch"], cases)
        large = cases_of(options, ["allreduce"], [MIB, 64 * MIB])
        weigh(options, where, wanted(options, f"memory of {feature}", ["C", "Python"], large, "B"))
    play_torch(options, in_torch)

    for interfaces in (NATIVE, ["Python"]):
        sums = cases_of(options, ["allreduce"], SIZES)
        cells = wanted(options, "{} of shared arrays", interfaces, sums)
        play(options, Field(RANKS, "shm"), cells, "--shared")

    # The peers send all 32 bits, as they have nothing else.
    run(f"tc qdisc add dev lo root tbf rate {SLOW_MEGABITS}mbit burst 256kb latency 50ms")
    feature = f"quantized {{}} at {SLOW_MEGABITS / RANKS / 1000:g} Gbit/s"
    for interfaces in (NATIVE, ["Python"]):
        slow = cases_of(options, ["allreduce"], [64 * KIB, 2 * MIB])
        play(
            options, Field(RANKS, "tcp"), wanted(options, feature, interfaces, slow), "--quantized"
        )


if __name__ == "__main__":
    suite.run(measure, __doc__)
