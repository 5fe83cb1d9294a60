"""Runs the contenders in turns, and narrows the peers' settings down to the best for each case."""

import math
import random
import statistics
from collections.abc import Sequence

from cases import Case
from contenders import OPEN_MPI, ORDINARY_PEERS, PEERS, Contender, Field
from programs import BenchError, log

# How many of the peers' settings go on, by the number of rounds that have been run: none for the
# heat. Identical runs can differ by 2x, so no later cut rests on fewer than three samples.
PLACES = {0: 4, 3: 3, 4: 2}


class Tournament:
    def __init__(self, where: Field, cases: Sequence[Case], contenders: Sequence[Contender]):
        self.where = where
        self.cases = cases
        self.algorithms: dict[tuple[Case, Contender], str] = {}  # Of Muster's.
        self.failures: list[tuple[Case, Contender]] = []
        self._latest: dict[tuple[Case, Contender], float] = {}  # Medians, or else the heat's times.
        self._led_when_withdrawn: set[tuple[Case, Contender]] = set()
        self._contenders = contenders
        self._order = random.Random(0)
        self._rounds = 0
        # Microseconds in each round, for those that are still in.
        self.times: dict[Case, dict[Contender, list[float]]] = {
            case: {each: [] for each in contenders if each.enters(case)} for case in cases
        }

    def run_heat(self) -> None:
        """Tries every setting of the peers once. These times decide who goes on, and no more."""
        self._run([each for each in self._contenders if each.library in PEERS])
        self._eliminate(PLACES[0])
        for entrants in self.times.values():
            for times in entrants.values():
                times.clear()

    def run_round(self) -> None:
        if self._rounds > 0 and self._rounds in PLACES:
            self._eliminate(PLACES[self._rounds])
        self._run(self._contenders)
        self._rounds += 1

    def median(self, case: Case, contender: Contender) -> float:
        return statistics.median(self.times[case][contender])

    def ranking(self, case: Case, libraries: Sequence[str]) -> list[Contender]:
        """The fastest first."""
        entrants = [each for each in self.times[case] if each.library in libraries]
        return sorted(entrants, key=lambda each: self.median(case, each))

    def open_mpi_default(self, case: Case) -> list[Contender]:
        entrants = self.ranking(case, [OPEN_MPI])
        return [each for each in entrants if each.settings[case.operation] == "default"]

    def withdrawn_leaders(self, case: Case) -> list[Contender]:
        """The settings that failed while they led the peers, or that the rest end up behind."""
        return [
            each
            for failed, each in self.failures
            if failed == case
            and ((case, each) in self._led_when_withdrawn or self._leads(case, each))
        ]

    def _leads(self, case: Case, contender: Contender) -> bool:
        rivals = [each for each in self.times[case] if each.library in PEERS]
        best = min((self._latest.get((case, each), math.inf) for each in rivals), default=math.inf)
        return self._latest.get((case, contender), math.inf) < best

    def _run(self, contenders: Sequence[Contender]) -> None:
        for contender in self._order.sample(contenders, len(contenders)):
            cases = [case for case in self.cases if contender in self.times[case]]
            if cases and not self._measure(contender, cases):
                # The failure does not say which case is to blame, if any is.
                for case in cases:
                    if not self._measure(contender, [case]):
                        self._withdraw(contender, case)

    def _measure(self, contender: Contender, cases: Sequence[Case]) -> bool:
        """False if a peer failed."""
        try:
            results = contender.measure(self.where, cases)
        except BenchError as error:
            if contender.library not in PEERS:
                raise
            log(str(error))
            return False
        for case, result in zip(cases, results, strict=True):
            self.times[case][contender].append(result["median_us"])
            self._latest[case, contender] = self.median(case, contender)
            self.algorithms[case, contender] = result.get("algorithm", "")
        return True

    def _withdraw(self, contender: Contender, case: Case) -> None:
        del self.times[case][contender]
        self.failures.append((case, contender))
        if self._leads(case, contender):
            self._led_when_withdrawn.add((case, contender))

    def _eliminate(self, places: int) -> None:
        for case, entrants in self.times.items():
            ranking = self.ranking(case, PEERS)
            staying = {*ranking[:places], *self.open_mpi_default(case)}
            staying.update(self.ranking(case, ORDINARY_PEERS)[:places])
            for library in PEERS:
                staying.update(self.ranking(case, [library])[:1])
            if self._rounds == 0:
                # One slow run must not put out a setting that is known to do well. On a virtual
                # machine, a run whose cores happen to share no cache takes four times as long.
                fastest = min((self.median(case, each) for each in ranking), default=0)
                near = [each for each in ranking if self.median(case, each) < 5 * fastest]
                staying.update(each for each in near if each.basic)
            for contender in set(ranking) - staying:
                del entrants[contender]
