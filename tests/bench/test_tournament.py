"""How the benchmark chooses the peer that Muster is measured against."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "collectives"))

from cases import Case
from contenders import BARE, OPEN_MPI, OURS, Contender, Field
from programs import BenchError
from report import DEFAULT, misses, row_of
from tournament import Tournament

CASE = Case("allreduce", 4096)


@dataclass(frozen=True, eq=False)
class Scripted(Contender):
    """Its `command` is the times that it gives. The last one repeats, and None is a failure."""

    def measure(self, where, cases):
        time = self.command.pop(0) if len(self.command) > 1 else self.command[0]
        if time is None:
            raise BenchError("it crashed")
        return [{"median_us": time} for _ in cases]


def entrant(library, setting, *times, basic=False):
    return Scripted(library, {CASE.operation: setting}, list(times), basic=basic)


def play(*contenders):
    tournament = Tournament(Field(2, "shm"), [CASE], contenders)
    tournament.run_heat()
    for _ in range(5):
        tournament.run_round()
    return tournament


def test_the_ratio_is_against_the_fastest_peer_and_not_the_bare_loop():
    row = row_of(
        play(
            entrant(OURS, "default", 2),
            entrant(BARE, "default", 1),
            entrant(OPEN_MPI, "default", 90),
            *(entrant(OPEN_MPI, f"setting {time}", time) for time in range(3, 12)),
            entrant("Gloo", "default", 50),
        ),
        CASE,
    )
    assert row.best_peer == "Open MPI: setting 3"
    assert row.ratios == [1.5] * 5
    assert misses(row)
    assert row.microseconds == {OURS: 2, BARE: 1, DEFAULT: 90, OPEN_MPI: 3, "Gloo": 50}


def test_a_usual_best_setting_survives_a_slow_heat():
    others = [entrant(OPEN_MPI, f"other {number}", 10) for number in range(6)]
    usual = entrant(OPEN_MPI, "heap kept", 19, 8, basic=True)
    assert row_of(play(*others, usual), CASE).best_peer == "Open MPI: heap kept"


def test_a_peer_that_fails_is_named_and_left_out():
    tournament = play(entrant("MPICH", "UCX", 1, 1, None), entrant("Gloo", "default", 5))
    assert tournament.failures == ["MPICH (UCX)"]
    assert row_of(tournament, CASE).best_peer == "Gloo: default"


def test_a_failure_of_ours_ends_the_run():
    with pytest.raises(BenchError):
        play(entrant(OURS, "default", None))
