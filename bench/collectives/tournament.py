"""Runs the contenders in turns, and narrows the peers' settings down to the best for each case."""

import random
import statistics
from collections.abc import Sequence

from cases import Case
from contenders import OPEN_MPI, PEERS, Contender, Field
from programs import BenchError, log

# How many of the peers' settings go on from the heat, the first round, and each later one.
PLACES = (4, 3, 2)


class Tournament:
    def __init__(self, where: Field, cases: Sequence[Case], contenders: Sequence[Contender]):
        self.where = where
        self.cases = cases
        self.algorithms: dict[tuple[Case, Contender], str] = {}  # Of Muster's.
        self.failures: list[str] = []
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
        if self._rounds > 0:
            self._eliminate(PLACES[min(self._rounds, len(PLACES) - 1)])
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

    def _run(self, contenders: Sequence[Contender]) -> None:
        for contender in self._order.sample(contenders, len(contenders)):
            cases = [case for case in self.cases if contender in self.times[case]]
            if not cases:
                continue
            try:
                results = contender.measure(self.where, cases)
            except BenchError as error:
                if contender.library not in PEERS:
                    raise
                self._withdraw(contender, cases, error)
                continue
            for case, result in zip(cases, results, strict=True):
                self.times[case][contender].append(result["median_us"])
                self.algorithms[case, contender] = result.get("algorithm", "")

    def _withdraw(self, contender: Contender, cases: Sequence[Case], error: BenchError) -> None:
        log(str(error))
        settings = dict.fromkeys(contender.settings[case.operation] for case in cases)
        self.failures.append(f"{contender.library} ({'; '.join(settings)})")
        for case in cases:
            del self.times[case][contender]

    def _eliminate(self, places: int) -> None:
        for case, entrants in self.times.items():
            ranking = self.ranking(case, PEERS)
            staying = {*ranking[:places], *self.open_mpi_default(case)}
            for library in PEERS:
                staying.update(self.ranking(case, [library])[:1])
            if self._rounds == 0:
                # One slow run must not put out a setting that is known to do well.
                fastest = min((self.median(case, each) for each in ranking), default=0)
                near = [each for each in ranking if self.median(case, each) < 2 * fastest]
                staying.update(each for each in near if each.basic)
            for contender in set(ranking) - staying:
                del entrants[contender]
