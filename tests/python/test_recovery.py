"""Healing in place, reductions in the background, checkpoints and SIGTERM."""

import gc
import signal
import weakref

import numpy as np
import pytest

import muster


@pytest.fixture
def place_of(coordinator):
    variables = coordinator(2)
    return lambda rank: {
        "coordinator": variables[rank]["MUSTER_COORDINATOR"],
        "rank": rank,
        "world_size": 2,
    }


@pytest.mark.parametrize("in_place", [False, True])
def test_in_place_healing_overwrites_what_fits_and_makes_the_rest(place_of, at_once, in_place):
    def train(rank):
        own = np.full(100_000, rank + 1.0)
        frozen = np.full(3, rank + 1)
        frozen.flags.writeable = False
        state = {"own": own, "tied": own, "part": own[5:9], "frozen": frozen, "strided": own[::2]}
        if rank == 0:
            state["lazy"] = np.arange(4)
        with muster.Replica(
            (lambda: dict(state), state.update), in_place=in_place, **place_of(rank)
        ) as replica:
            for step in replica.steps(1):
                assert step.commit()
        return state, own, frozen

    (source, *_), (healer, own, frozen) = at_once(train, range(2))
    gc.collect()
    np.testing.assert_equal(healer, source)
    assert (healer["own"] is own or healer["tied"] is own) == in_place
    assert (own == (1 if in_place else 2)).all()
    assert (frozen == 2).all()


def test_a_started_reduction_keeps_its_array_until_it_is_done(place_of, at_once):
    def train(rank):
        with muster.Replica({}, **place_of(rank)) as replica:
            for step in replica.steps(1):
                kept, dropped = np.full(1000, rank + 1.0), np.ones(1 << 20)
                step.start_allreduce(dropped)
                step.start_allreduce(kept, "max")
                dropped = weakref.ref(dropped)
                assert dropped() is not None
                step.wait()
                assert (dropped(), step.failed) == (None, False)
                assert step.allgather_bytes(b"x" * rank) == [b"", b"x"]
                assert step.commit()
        return set(kept)

    assert at_once(train, range(2)) == [{2}] * 2


def test_a_replica_that_leaves_after_its_step_raises_and_is_resumed(tmp_path):
    def train(leave_at):
        state = {"count": 0}
        with muster.Replica((lambda: state, state.update), checkpoint_dir=tmp_path) as replica:
            for step in replica.steps(9):
                if step.number == leave_at:
                    replica.leave_after_step()
                assert step.number > 3 or leave_at
                state["count"] += step.commit()
        return state["count"]

    with pytest.raises(muster.Left, match="at step 4"):
        train(3)
    assert train(None) == 9


LOOP = """
    import signal, numpy
    sys.stdout.reconfigure(write_through=False, line_buffering=False)
    count = numpy.zeros(1)
    options = {"checkpoint_dir": "saved", "leave_on_sigterm": sys.argv[1] != "off"}
    replica = muster.Replica({"count": count}, **options)
    if sys.argv[1] == "handled":
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
    for step in replica.steps(4):
        if step.number == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        count += step.commit()
        print(step.number)
    sys.stdout.flush()
    if sys.argv[1] == "after":
        print("resumed", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        print("survived")
"""


def test_sigterm_ends_the_process_after_its_step_with_its_output_and_a_checkpoint(python):
    assert python(LOOP, "on").finish()[:2] == (-signal.SIGTERM, "0\n1\n")
    assert python(LOOP, "after").finish()[:2] == (-signal.SIGTERM, "2\n3\nresumed\n")


def test_sigterm_is_left_alone_if_the_program_says_so_or_handles_it(python):
    assert python(LOOP, "off").finish()[:2] == (-signal.SIGTERM, "")
    assert python(LOOP, "handled").output() == "0\nhandled\n1\n2\n3\n"
