"""What the benchmark of kills makes of a record."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "training"))

from stalls import Run


def attempt(time, steps, committed=True, rank=0):
    return {
        "time": time,
        "rank": rank,
        "committed": committed,
        "steps": steps,
        "samples": 10 * steps,
    }


def test_a_stall_covers_the_pause_the_lost_steps_and_an_unfinished_wait():
    first = [attempt(time, time) for time in range(1, 11)]
    # Killed at 10.5, it goes back to step 8, and so has nothing new until 19.
    second = [attempt(time, time - 8) for time in range(17, 31)]
    run = Run("any", seconds=40, kills=[10.5, 30.5], attempts=first + second)
    assert run.ordinary_step() == 1
    assert run.stalls() == [8, 9]
    assert run.samples() == 210
    assert run.committed_share() == pytest.approx(22 / 24)


def test_a_step_that_all_ranks_try_twice_counts_twice():
    tries = [(1, 1, True), (2, 1, False), (3, 2, True)]
    attempts = [attempt(*each, rank) for each in tries for rank in range(3)]
    assert Run("any", 3, [], attempts).committed_share() == pytest.approx(2 / 3)


def test_goodput_does_not_count_a_dead_workers_time_against_the_living():
    # Two workers take a step a second. One is dead from 10 to 14, and back in the job at 16.
    times = [*range(1, 11), 12, 14, 16, 17, 18]
    attempts = [attempt(time, steps) | {"ready": 0} for steps, time in enumerate(times, 1)]
    attempts += [attempt(1, 1, rank=1) | {"ready": 0}, attempt(16, 13, rank=1) | {"ready": 14}]
    run = Run("any", 18, [10], sorted(attempts, key=lambda each: each["time"]))
    assert run.losses()[:3] == pytest.approx((14 / 15, 3, 1))
    assert run.next_steps() == [6]
