"""The step timeout covers all of the program's own code, and nothing shorter does."""

import pytest

STEP_TIMEOUT = "--step-timeout=4s"
PLACES = """
def at(place):
    if place == os.environ["PLACE"] and RANK == 1 and once("hung"):
        hang()

def save():
    if w[0] > 3:
        at("save")
    return {"w": w}

def load(state):
    at("load")
    w[:] = state["w"]

at("start")
for _ in range(2):
    replica = muster.Replica((save, load))
    at("before the loop")
    for step in replica.steps(10):
        if step.number == 5:
            at("step")
        if step.commit():
            w += 1
    at("between stages")
report()
"""


@pytest.mark.parametrize(
    "place", ["start", "before the loop", "load", "save", "step", "between stages"]
)
def test_a_hang_anywhere_shows_its_stack_and_costs_a_restart(run, place):
    job = run(PLACES, STEP_TIMEOUT, PLACE=place).ends()
    assert job.results == {0: 20, 1: 20}
    assert "and is killed" in job.log
    assert " in hang\n" in job.log
    assert place == "start" or "Native stack" in job.log


@pytest.mark.parametrize("workers", [1, 2])
def test_when_all_hang_the_job_goes_on_from_its_checkpoint(run, workers):
    job = run(
        """
        for step in muster.Replica({"w": w}, checkpoint_every=5).steps(10):
            if step.number == 7 and once(f"hung{RANK}"):
                hang()
            if step.commit():
                w += 1
        report()
        """,
        STEP_TIMEOUT,
        workers=workers,
    ).ends()
    assert job.results[0] == 10
    assert "rollback to step 5" in job.log


def test_a_busy_member_is_waited_for_whatever_the_other_timeouts(run):
    job = run(
        """
        for step in muster.Replica({"w": w}, collective_timeout=1).steps(10):
            if RANK == 0 and step.number == 3:
                time.sleep(3)
            if RANK == 2 and step.number == 8:
                die_once()
            if step.commit():
                w += 1
                if RANK == 0 and step.number == 7:
                    time.sleep(9)
                    once("evaluated")
            elif step.number != 8:
                print("redone")
        report()
        """,
        "--join-timeout=100ms",
        "--step-timeout=20s",
        workers=3,
    ).ends()
    assert job.results == {0: 10, 1: 10, 2: 10}
    assert "redone" not in job.out
    assert "waiting for rank 0" in job.log
    assert "1 failure" in job.last_line
