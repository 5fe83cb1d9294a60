"""Judges the cells of the wide benchmark, and prints them."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from suite import OURS, Cell, human, print_table

MOST_GROWTH = 12  # For ten times the input.


class Rival(NamedTuple):
    name: str
    median: float
    ratios: list[float]  # Its value over Muster's, in each round.

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def ratio_of(theirs: float, ours: float) -> float:
    """A cost that is measured as a difference can be zero or less."""
    if ours > 0:
        return max(theirs, 0) / ours
    return math.inf if theirs > 0 else 1.0


def best_of(cell: Cell, contenders: Mapping[str, Sequence[float]]) -> Rival | None:
    medians = {name: statistics.median(rounds) for name, rounds in contenders.items()}
    if not medians:
        return None
    name = min(medians, key=lambda each: medians[each])
    pairs = zip(contenders[name], cell.values[OURS], strict=True)
    return Rival(name, medians[name], list(itertools.starmap(ratio_of, pairs)))


def best_peer(cell: Cell) -> Rival | None:
    peers = {name: each for name, each in cell.values.items() if not name.startswith(OURS)}
    return best_of(cell, peers)


def order_of(cell: Cell) -> tuple[bool, float]:
    """The widest gap first. Cells with no peer follow, by how far they are from their limit."""
    if peer := best_peer(cell):
        return False, peer.ratio / cell.goal
    limit = best_of(cell, cell.limits)
    return True, limit.ratio if limit else math.inf


def row_of(cell: Cell) -> list[str]:
    peer, limit = best_peer(cell), best_of(cell, cell.limits)
    return [
        *(cell.feature, cell.interface, cell.input),
        peer.name if peer else "",
        human(statistics.median(cell.values[OURS]), cell.unit),
        human(peer.median, cell.unit) if peer else "",
        f"**{peer.ratio:.2f}**" if peer else "",
        f"{min(peer.ratios):.2f} to {max(peer.ratios):.2f}" if peer else "",
        f"{cell.goal:g}" if peer else "",
        f"{human(limit.median, cell.unit)} ({limit.ratio:.2f})" if limit else "",
    ]


class Growth(NamedTuple):
    small: Cell
    large: Cell

    def tenfold(self, name: str) -> float | None:
        """The factor for ten times the input, if the contender has a cost on both."""
        before, after = (statistics.median(each.values.get(name, [0])) for each in self)
        if before <= 0 or after <= 0 or not self.small.size or not self.large.size:
            return None
        return math.pow(after / before, 1 / math.log10(self.large.size / self.small.size))

    def __str__(self) -> str:
        text = f"{self.small} to {self.large.input}: {self.tenfold(OURS):.1f}-fold"
        peer = best_peer(self.large)
        theirs = self.tenfold(peer.name) if peer else None
        return f"{text} ({peer.name}: {theirs:.1f})" if peer and theirs else text


def growths(cells: Sequence[Cell]) -> Iterator[Growth]:
    """Each cell with the next that is about ten times as large or more. Less would show noise."""
    ascending = sorted(cells, key=lambda each: each.size or 0)
    for small in ascending:
        for large in ascending:
            alike = all(
                getattr(small, key) == getattr(large, key)
                for key in ("feature", "interface", "unit")
            )
            if alike and small.size and (large.size or 0) >= 5 * small.size:
                yield Growth(small, large)
                break


def print_list(title: str, lines: Sequence[object], total: int) -> None:
    print(f"{title}: {len(lines)} of {total}.")
    print("".join(f"- {line}\n" for line in lines))


def print_report(cells: Sequence[Cell]) -> None:
    print(
        "A ratio is the median, over the rounds, of the best peer's value over Muster's in the same"
        " round.\nThe figure after a bare limit is the same ratio for that limit.\n"
    )
    cells = sorted(cells, key=order_of)
    print_table(
        ["Feature", "Interface", "Input", "Best peer"],
        [OURS, "Peer", "Ratio", "Range", "Goal", "Bare limit"],
        map(row_of, cells),
    )
    judged = [(cell, peer) for cell in cells if (peer := best_peer(cell))]
    behind = [f"{cell}: {peer.ratio:.2f} of {peer.name}" for cell, peer in judged if peer.ratio < 1]
    print_list("Behind the best peer", behind, len(judged))
    short = [
        f"{cell}: {peer.ratio:.2f}, for a goal of {cell.goal:g}"
        for cell, peer in judged
        if cell.goal != 1 and peer.ratio < cell.goal
    ]
    print_list("Short of a goal of their own", short, sum(cell.goal != 1 for cell, _ in judged))
    checked = [(each, factor) for each in growths(cells) if (factor := each.tenfold(OURS))]
    steep = [each for each, factor in checked if factor > MOST_GROWTH]
    print_list(f"Growing more than {MOST_GROWTH}-fold for ten times the input", steep, len(checked))
