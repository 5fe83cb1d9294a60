"""`Step.map`, `Step.once` and `Replica.busy`."""

import sys
import textwrap

import numpy as np
import pytest

import muster

PRELUDE = """
import os, signal, time
import numpy as np
import muster

def die_once(name):
    if not os.path.exists(name):
        open(name, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

def log(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

total = np.zeros(1)
replica = muster.Replica({"total": total}, hash_interval=1)
"""


@pytest.fixture
def run(start, build):
    def lines(flags, program):
        command = [build / "bin/muster", "run", *flags, "--", sys.executable, "-c"]
        status, out, err = start(*command, PRELUDE + textwrap.dedent(program)).finish()
        assert status == 0, err
        return out.splitlines(), err

    return lines


@pytest.mark.parametrize("flags", [["--min-replicas=3"], ["--shrink-only"]])
def test_the_members_share_a_map_and_none_of_it_is_lost_or_repeated_by_a_death(run, flags):
    lines, _ = run(
        ["-n3", *flags],
        """
        def square(item):
            if (step.number, item) == (1, 6):
                die_once("died")
            log("item", step.number, item, replica.rank)
            return {"square": np.array(item * item)}

        for step in replica.steps(3):
            step.once(log, "begins", step.number)
            results = step.map(square, range(9))
            assert [each["square"] for each in results] == [item * item for item in range(9)]
            if step.commit():
                total += sum(each["square"] for each in results)
        log("total", total[0])
        """,
    )
    items = [tuple(map(int, line.split()[1:])) for line in lines if line.startswith("item")]
    assert sorted(each[1:] for each in items if each[0] == 0) == [(i, i % 3) for i in range(9)]
    # Rank 0's first two results died with it.
    assert sorted(each[1] for each in items if each[0] == 1) == sorted([*range(9), 0, 3])
    assert sorted(line for line in lines if "begins" in line) == [f"begins {n}" for n in range(3)]
    assert {line for line in lines if "total" in line} == {"total 612.0"}


@pytest.mark.parametrize("moment", ["before", "inside", "after"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_line_is_logged_once_whoever_dies(run, moment, victim):
    lines, _ = run(
        ["-n3", "--min-replicas=3"],
        f"""
        def at(moment):
            if (moment, step.number) == ({moment!r}, 2) and replica.rank == {victim}:
                die_once("died")

        def report(value):
            at("inside")
            log(step.number, value)
            return replica  # Which cannot be sent.

        for step in replica.steps(4):
            loss = np.array([sum(step.share(5))])
            at("before")
            step.allreduce(loss)
            assert step.once(report, loss[0]) is None
            step.allreduce(np.zeros(1))
            at("after")
            step.commit()
        """,
    )
    assert lines == [f"{number} 10" for number in range(4)]


def test_a_member_that_says_it_is_busy_is_waited_for(run):
    lines, log = run(
        ["-n2", "--step-timeout=2s", "--join-timeout=200ms"],
        """
        for step in replica.steps(2):
            if step.number == 0:
                with replica.busy(600):
                    step.once(time.sleep, 3)
                step.map(time.sleep, [0.25] * 24)  # Each item is progress.
            if step.commit() and step.number == 1 and step.member_index == 0:
                with replica.busy(600):
                    time.sleep(3)
                log("validated")
        """,
    )
    assert (lines, "with 0 failures" in log) == (["validated"], True), log


def test_a_member_that_is_busy_for_longer_than_it_said_has_hung(run):
    _, log = run(
        ["-n2", "--step-timeout=1s"],
        """
        for step in replica.steps(2):
            if replica.rank == 1 and not os.path.exists("hung"):
                open("hung", "w").close()
                with replica.busy(0.5):
                    time.sleep(600)
            step.commit()
        """,
    )
    assert "with 1 failure" in log


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda step: (step.share(1), step.map(abs, [1])), "must come first in a step"),
        (lambda step: (step.commit(), step.map(abs, [1])), "at the start of the next step"),
        (lambda step: (step.commit(), step.once(print)), "before the commit"),
        (lambda step: step.map(lambda _: {"a": object()}, [1]), "the object at 'a' cannot be"),
    ],
)
def test_a_mistake_is_named(body, message):
    with muster.Replica({}) as replica, pytest.raises((RuntimeError, TypeError), match=message):
        for step in replica.steps(1):
            body(step)


def test_members_with_different_items_are_refused(at_once):
    def train(rank):
        place = {"coordinator": service.address, "rank": rank, "world_size": 2}
        with muster.Replica({}, **place) as replica, pytest.raises(muster.FailureError) as error:
            for step in replica.steps(1):
                step.map(np.sqrt, iter(range(4 + rank)))
        return str(error.value)

    with muster.CoordinationService(node_count=2) as service:
        assert all("different items" in each for each in at_once(train, range(2)))
