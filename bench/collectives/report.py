"""Turns tournaments into rows, and rows into Markdown."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cases import KIB, MIB, TRANSPORTS, Case, human_number, human_size, print_table
from contenders import BARE, BARE_SHARED, OPEN_MPI, ORDINARY_PEERS, OURS, OURS_SHARED, PEERS, Field
from programs import CORES
from tournament import Tournament

DEFAULT = f"{OPEN_MPI}, default"
SIZES = (8, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB)
OTHER_SIZES = (4 * KIB, 4 * MIB)  # For all but allreduce.

# The ratios that Muster's allreduce aims for at SIZES, by ranks and transport.
TARGETS = {
    (2, "shm"): (1.6, 2.0, 1.2, 1.2, 1.2),
    (2, "tcp"): (1.1, 1.5, 1.3, 1.0, 1.1),
    (4, "shm"): (1.5, 1.5, 1.5, 1.5, 1.5),
    (4, "tcp"): (1.5, 1.5, 1.5, 1.0, 1.0),
}
SHARED_TARGETS = TARGETS | {(2, "shm"): (1.6, 2.0, 2.0, 2.0, 1.6)}


@dataclass
class Row:
    operation: str
    size: int
    ranks: int
    transport: str
    crowded: bool
    algorithm: str
    microseconds: dict[str, float]  # Each library's best median.
    best_peer: str
    ratios: list[float]  # The best peer's time over Muster's, in each round.
    target: float | None
    withdrawn: list[str] = field(default_factory=list)  # Settings that led the peers, and failed.
    shared: bool = False  # Muster's arrays are in shared memory, so the peers' may be too.


def target_of(where: Field, case: Case, shared: bool) -> float | None:
    targets = (SHARED_TARGETS if shared else TARGETS).get((where.ranks, where.transport))
    if targets is None or (where.fixed_root and case.operation == "broadcast"):
        return None
    if case.operation == "allreduce":
        return dict(zip(SIZES, targets, strict=True)).get(case.size)
    return 1.0 if case.size in OTHER_SIZES else None


def row_of(tournament: Tournament, case: Case, shared: bool = False) -> Row:
    where, times = tournament.where, tournament.times[case]
    microseconds = {}
    for library in dict.fromkeys(each.library for each in times):
        if library == OPEN_MPI and (default := tournament.open_mpi_default(case)):
            microseconds[DEFAULT] = tournament.median(case, default[0])
        microseconds[library] = tournament.median(case, tournament.ranking(case, [library])[0])
    ours = next(iter(tournament.ranking(case, [OURS_SHARED if shared else OURS])), None)
    best = next(iter(tournament.ranking(case, PEERS if shared else ORDINARY_PEERS)), None)
    pairs = zip(times[best], times[ours], strict=True) if best and ours else ()
    return Row(
        operation=case.operation,
        size=case.size,
        ranks=where.ranks,
        transport=where.transport,
        crowded=where.crowded,
        algorithm=tournament.algorithms[case, ours] if ours else "",
        microseconds=microseconds,
        best_peer=best.name_in(case) if best else "",
        ratios=[theirs / own for theirs, own in pairs],
        target=target_of(where, case, shared),
        withdrawn=[each.name_in(case) for each in tournament.withdrawn_leaders(case)],
        shared=shared,
    )


def rows_of(tournament: Tournament) -> Iterator[Row]:
    for shared in (False, True):
        for case, times in tournament.times.items():
            if tournament.ranking(case, [OURS_SHARED]) if shared else times:
                yield row_of(tournament, case, shared)


def misses(row: Row) -> bool:
    return bool(row.ratios and row.target and statistics.median(row.ratios) < row.target)


def cells_of(row: Row, libraries: Sequence[str]) -> list[str]:
    times = row.microseconds
    ratios = row.ratios
    return [
        f"{row.ranks}{' †' * row.crowded}",
        TRANSPORTS[row.transport],
        "shared" if row.shared else "ordinary",
        human_size(row.size),
        row.algorithm,
        row.best_peer + "".join(f" (‡ {each})" for each in row.withdrawn),
        *(human_number(times[each]) if each in times else "" for each in libraries),
        f"**{statistics.median(ratios):.2f}**{' ‡' * bool(row.withdrawn)}" if ratios else "",
        f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios else "",
        f"{row.target:.1f}{', missed' * misses(row)}" if row.target else "",
    ]


def print_rows(rows: Sequence[Row]) -> None:
    order = [DEFAULT, *PEERS, BARE, BARE_SHARED]
    for operation in dict.fromkeys(row.operation for row in rows):
        own = [row for row in rows if row.operation == operation]
        present = dict.fromkeys(library for row in own for library in row.microseconds)
        libraries = sorted(present, key=lambda each: order.index(each) if each in order else -1)
        print(f"### {operation}\n")
        print_table(
            ["Ranks", "Links", "Arrays", "Size", "Algorithm", "Best peer"],
            [*libraries, "Ratio", "Range", "Target"],
            (cells_of(row, libraries) for row in own),
        )
    if any(row.crowded for row in rows):
        print(f"† The ranks outnumber the cores ({CORES}), so this measures scheduling as well.\n")
    if any(row.withdrawn for row in rows):
        print("‡ This setting led the peers until it failed, so the ratio may be too high.\n")
    if judged := [row for row in rows if row.ratios and row.target]:
        print(f"Targets met: {sum(not misses(row) for row in judged)} of {len(judged)}.\n")
