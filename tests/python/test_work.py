"""Calls in the background: their order, their ends, and the lives of their arrays."""

import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import muster


def await_running(own):
    while own.recent_calls()[-1].state != "running":
        os.sched_yield()


def await_busy(own):
    """A call that waits behind started ones is not in the flight recorder yet."""
    with pytest.raises(muster.FailureError, match="one at a time"):
        while True:
            own.timeout = own.timeout
            os.sched_yield()


def test_calls_run_in_order_while_the_caller_goes_on(world):
    first, second = world(2)
    buckets = np.ones((2, 4, 1000))
    started = [first.start.allreduce(bucket) for bucket in buckets[0]]
    assert not any(work.done() for work in started)
    assert not started[0].wait(timeout=0.01)
    for number, bucket in enumerate(buckets[1]):
        bucket *= number
        second.allreduce(bucket)
    assert started[-1].wait()
    assert all(work.done() and work.wait(0) for work in started)
    assert (buckets == np.arange(1, 5)[:, None]).all()


def test_a_dropped_work_keeps_its_arrays_until_it_is_done(world, at_once):
    first, second = ranks = world(2)
    array, result = np.ones(100_000), np.zeros(100_001)
    alive = weakref.ref(array)
    first.start.allgather(array, result, iter([100_000, 1]))
    del array
    gc.collect()
    assert alive() is not None
    second.start.allgather(np.ones(1), np.zeros(100_001), [100_000, 1])
    at_once(muster.Communicator.barrier, ranks)
    assert result.all() and alive() is None


def test_a_work_keeps_its_communicator_and_lets_go_of_its_arrays(world):
    ranks, data = world(2), bytearray(b"a")
    work = ranks.pop(0).start.broadcast(data, 1)
    with pytest.raises(BufferError):
        data.clear()
    ranks[0].broadcast(b"b", 1)
    assert work.wait()
    data += b"c"
    assert data == b"bc"


def test_dropping_both_aborts_the_call(world):
    ranks, array = world(2), np.ones(100_000)
    alive = weakref.ref(array)
    ranks.pop(0).start.allreduce(array)
    del array
    assert alive() is None
    with pytest.raises(muster.FailureError, match="closed before") as caught:
        ranks[0].allreduce(np.ones(100_000))
    assert caught.value.rank == 0


def test_closing_aborts_unfinished_work(world):
    first, _second = world(2)
    work = first.start.receive(np.ones(1), 1)
    first.close()
    assert work.done()
    with pytest.raises(muster.FailureError, match="closed before"):
        work.wait()


def test_closing_aborts_the_work_that_another_threads_call_waits_behind(world):
    first, second = world(2, timeout=3600)
    work = first.start.receive(np.ones(1), 1)
    with ThreadPoolExecutor(1) as pool, second:
        blocked = pool.submit(first.barrier)
        await_busy(first)
        first.close()
        assert work.done()
        for call in (work.wait, blocked.result):
            with pytest.raises(muster.FailureError, match="closed before"):
                call()


def test_closing_lets_a_blocking_call_finish_if_no_work_is_unfinished(world):
    first, second = world(2)
    work = first.start.allreduce(np.ones(1))
    second.allreduce(np.ones(1))
    work.wait()
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(first.barrier)
        await_running(first)
        first.close()
        second.barrier()
        blocked.result()


@pytest.mark.parametrize(
    "call",
    [lambda own, array: own.allreduce(array), lambda own, array: own.start.allreduce(array).wait()],
    ids=["call", "wait"],
)
def test_another_thread_sees_and_aborts_what_blocks(world, call):
    first, _second = world(2)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(call, first, np.ones(4, "f4"))
        await_running(first)
        record = first.recent_calls()[-1]
        first.abort("tired")
        with pytest.raises(muster.FailureError, match="tired"):
            blocked.result()
    assert record.call.startswith("allreduce") and "sum of 4 f32" in record.call
    assert record.began == pytest.approx(time.time(), abs=3600)
    assert first.recent_calls()[-1].state == "failed"


def test_nothing_can_be_started_during_a_blocking_call(world):
    first, second = world(2)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(first.barrier)
        await_running(first)
        with pytest.raises(muster.FailureError, match="one at a time"):
            first.start.allreduce(np.ones(1))
        second.barrier()
        blocked.result()


UNFINISHED = """
    import array, threading
    from concurrent.futures import ThreadPoolExecutor
    listeners = [muster.Listener(), muster.Listener()]
    addresses = [each.address for each in listeners]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(muster.Communicator.connect, listeners, [0, 1], [addresses] * 2)
    values = array.array("d", [1] * 100_000)
    work = first.start.allreduce(values)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("del work, values", 0),
        ("threading.excepthook = id; threading.Thread(target=work.wait, daemon=True).start()", 0),
        ("sys.excepthook = lambda *_: None; 1 / 0", 1),
    ],
)
def test_exit_does_not_wait_for_unfinished_work(python, ending, status):
    assert python(f"{UNFINISHED}    {ending}").finish() == (status, "", "")


@pytest.mark.parametrize("ending", ["", "del work, first", "first.close()"])
def test_a_forked_child_neither_waits_for_nor_disturbs_its_parents_work(python, ending):
    script = f"""{UNFINISHED}
    if os.fork() == 0:
        try:
            work.wait()
        except RuntimeError as error:
            print("fork" in str(error))
        {ending}
        sys.exit()
    assert os.wait()[1] == 0
    second.allreduce(array.array("d", [2] * 100_000))
    print(work.wait(), set(values))
    """
    assert python(script).output() == "True\nTrue {3.0}\n"
