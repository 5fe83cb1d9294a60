"""How the benchmark chooses the peer that Muster is measured against."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "collectives"))

from cases import Case
from contenders import BARE, INTEL_SHARED, OPEN_MPI, OURS, OURS_SHARED, Contender, Field, open_mpi
from programs import BenchError
from report import DEFAULT, misses, print_rows, row_of, rows_of
from tournament import Tournament

CASE = Case("allreduce", 4096)
LARGE = Case("allreduce", 256 * 1024)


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


class FailsWhenLarge(Scripted):
    def measure(self, where, cases):
        if LARGE in cases:
            raise BenchError("it took too long")
        return super().measure(where, cases)


def play(*contenders, cases=(CASE,)):
    tournament = Tournament(Field(2, "shm"), cases, contenders)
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


def test_a_peer_on_shared_arrays_counts_only_against_musters_shared_arrays():
    heap = [entrant(INTEL_SHARED, f"preset {time}", time) for time in range(3, 9)]
    # The heat finds the ordinary settings in the wrong order.
    ordinary = entrant(OPEN_MPI, "best", 20, 10), entrant(OPEN_MPI, "other", 19)
    ours = entrant(OURS, "default", 2), entrant(OURS_SHARED, "default", 1)
    rows = rows_of(play(*ours, *heap, *ordinary))
    assert [(row.shared, row.best_peer, row.ratios[0]) for row in rows] == [
        (False, "Open MPI: best", 5),
        (True, "Intel MPI, shared: preset 3", 3),
    ]


def test_a_usual_best_setting_survives_a_slow_heat():
    others = [entrant(OPEN_MPI, f"other {number}", 10) for number in range(6)]
    usual = entrant(OPEN_MPI, "heap kept", 39, 8, basic=True)
    assert row_of(play(*others, usual), CASE).best_peer == "Open MPI: heap kept"


def test_one_slow_round_puts_no_setting_out():
    others = [entrant(OPEN_MPI, f"other {number}", 10) for number in range(3)]
    for times in [(20, 8, 8), (8, 20, 8), (8, 8, 20, 8)]:
        tournament = play(*others, entrant(OPEN_MPI, "best", 8, *times))
        assert row_of(tournament, CASE).best_peer == "Open MPI: best"
        assert len(tournament.times[CASE]) == 2


def test_a_setting_is_withdrawn_only_from_the_case_that_it_fails():
    fragile = FailsWhenLarge("MPICH", {"allreduce": "UCX"}, [1])
    tournament = play(fragile, entrant("Gloo", "default", 5), cases=[CASE, LARGE])
    assert tournament.failures == [(LARGE, fragile)]
    assert row_of(tournament, CASE).best_peer == "MPICH: UCX"
    assert row_of(tournament, LARGE).best_peer == "Gloo: default"


def test_a_setting_that_fails_once_stays_in():
    flaky = entrant("MPICH", "UCX", 1, 1, None, 1)
    tournament = play(entrant(OURS, "default", 2), flaky, cases=[CASE, LARGE])
    assert not tournament.failures
    assert row_of(tournament, LARGE).ratios == [0.5] * 5


@pytest.mark.parametrize(
    ("times", "rival", "marked"),
    [
        ((1, None), (5,), True),
        ((1, 1, None), (5,), True),
        ((4, 4, 4, None), (5, 5, 5, 3), True),
        ((4, 4, None), (3, 3, 3, 5), True),
        ((9, 9, None), (5,), False),
    ],
)
def test_a_cell_is_marked_if_its_leader_was_withdrawn(capsys, times, rival, marked):
    peers = entrant("MPICH", "UCX", *times), entrant("Gloo", "default", *rival)
    row = row_of(play(entrant(OURS, "default", 2), *peers), CASE)
    assert row.best_peer == "Gloo: default"
    print_rows([row])
    table = capsys.readouterr().out
    assert [text in table for text in ("(‡ MPICH: UCX)", "** ‡", "\n‡ ")] == [marked] * 3


@pytest.mark.parametrize(
    ("transport", "btl", "case"), [("shm", "vader", CASE), ("tcp", "tcp", LARGE)]
)
def test_a_basic_setting_of_open_mpi_sends_eagerly(transport, btl, case):
    basic = [each for each in open_mpi(Field(2, transport)) if each.basic and each.enters(case)]
    limits = [int(each.environment.get(f"OMPI_MCA_btl_{btl}_eager_limit", 0)) for each in basic]
    assert max(limits) > case.size


def test_a_failure_of_ours_ends_the_run():
    with pytest.raises(BenchError):
        play(entrant(OURS, "default", None))
