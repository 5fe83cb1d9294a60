"""Barriers, and a rank that is restarted."""

import signal
import sys
from textwrap import dedent

import pytest

from rig import LONG_HEARTBEAT

PRELUDE = """
import os, pathlib, signal, sys, muster
from watched import eventually
folder, arguments = pathlib.Path(sys.argv[1]), sys.argv[2:]
job = muster.init()
restarted = (folder / f"killed{job.rank}").exists()
def die():
    if job.rank == 1 and not restarted:
        (folder / "killed1").touch()
        os.kill(os.getpid(), signal.SIGKILL)
"""

# In the round after the last that rank 1 passed, rank 0 is late until the test lets it go on.
ROUNDS = """
names, when, last, start = arguments[0].split(), arguments[1], int(arguments[2]), arguments[3]
for turn in range(last if restarted and start == "middle" else 0, 5):
    if turn == last and when == "before":
        die()
    if turn == last + (when == "after") and job.rank == 0:
        eventually((folder / "go").exists, "the test lets rank 0 go on")
    for place, name in enumerate(names):
        job.store.set(f"{job.rank}/{turn}/{place}", "")
        job.barrier(name.format(turn))
        if job.store.try_get(f"{1 - job.rank}/{turn}/{place}") is None:
            print("too early", flush=True)
    if turn == last:
        die()
print("done", flush=True)
"""

TRAINING = """
import numpy as np
job.barrier("data ready")
job.barrier("model ready")
if arguments[0] == "in the loop" and restarted:
    (folder / "back").touch()
try:
    for step in muster.Replica({"w": np.zeros(1)}).steps(20):
        if step.number == 10 and arguments[0] == "in the loop":
            die()
            eventually((folder / "back").exists, "rank 1 has passed the barriers again")
        step.commit()
except muster.JobFinished:
    pass
if arguments[0] == "after the loop":
    die()
job.barrier("done")
die()
print("done", flush=True)
if arguments[0] == "after a hasty end":
    os._exit(0)
"""


class Pair:
    """Two ranks of a script, and their coordinator."""

    def __init__(self, rig, script, *arguments):
        self.rig, self.address = rig, rig.new_address()
        self.program = (sys.executable, "-c", PRELUDE + dedent(script), rig.folder, *arguments)
        self.flags = (
            "--nodes=2",
            "--recoverable",
            "--state-dir",
            rig.folder / "state",
            LONG_HEARTBEAT,
        )
        self.server = rig.serve(self.address, *self.flags)
        self.survivor = self.start(0)
        self.start(1).wait()

    def start(self, rank):
        path = ":".join(sys.path)
        return self.rig.by_hand(self.address, rank, 2, *self.program, PYTHONPATH=path)

    def let_go_once_it_waits(self, successor):
        self.rig.await_status(
            self.address, lambda status: "barrier" in str(status) or successor.out or successor.err
        )
        (self.rig.folder / "go").touch()


@pytest.mark.parametrize("start", ["middle", "top"])
@pytest.mark.parametrize(
    ("names", "when", "last"),
    [("a", "after", 0), ("a", "before", 1), ("a b", "before", 1), ("a", "before", 3)],
)
def test_a_name_of_several_rounds_is_refused_with_the_remedy(rig, names, when, last, start):
    pair = Pair(rig, ROUNDS, names, when, last, start)
    successor = pair.start(1)
    pair.let_go_once_it_waits(successor)
    assert (successor.wait(), successor.out) == (1, [])
    assert "put the round's number in the barrier's name" in successor.log


@pytest.mark.parametrize("start", ["middle", "top"])
@pytest.mark.parametrize(
    ("names", "when", "last"), [("a", "before", 0), ("a{} b{}", "before", 1), ("a{}", "after", 3)]
)
def test_names_that_leave_no_doubt_work(rig, names, when, last, start):
    pair = Pair(rig, ROUNDS, names, when, last, start)
    successor = pair.start(1)
    pair.let_go_once_it_waits(successor)
    for rank in (successor, pair.survivor):
        assert (rank.wait(), rank.out) == (0, ["done"])


@pytest.mark.parametrize("coordinator_too", [False, True])
@pytest.mark.parametrize(
    "when", ["in the loop", "after the loop", "after the end", "after a hasty end"]
)
def test_a_training_script_runs_again_from_the_top(rig, when, coordinator_too):
    pair = Pair(rig, TRAINING, when)
    if "end" in when:
        assert pair.survivor.wait() == 0
    if when == "after a hasty end":
        rig.await_status(pair.address, lambda status: status["nodes"]["failed"] == [0, 1])
    if coordinator_too:
        pair.server.send(signal.SIGTERM)
        pair.server.wait()
        rig.serve(pair.address, *pair.flags)
    for rank in (pair.start(1), pair.survivor):
        assert (rank.wait(), rank.out) == (0, ["done"])
