"""One rank of three, which checks the backend's messages, its timeouts, and a rank's death."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

import muster.torch

dist.init_process_group("muster", init_method="muster://")
RANK, STORE = dist.get_rank(), muster.torch.Store()
NEXT, LAST = (RANK + 1) % 3, (RANK - 1) % 3
BRIEF = timedelta(milliseconds=200)


def meet(name):
    """A barrier that needs no process group."""
    STORE.set(f"{name}/{RANK}", "")
    STORE.wait([f"{name}/{rank}" for rank in range(3)])


def impatient_group(rank):
    """On `rank` alone, it has a timeout that will fire."""
    group = dist.new_group()
    if rank == RANK:
        group.set_timeout(BRIEF)
    return group


def tags_are_received_in_any_order_and_each_tag_in_its_own():
    size, tags = 1 << 20, [1, 2, 1, -3]  # More than a link holds.
    sends = [dist.isend(torch.full([size], at), NEXT, tag=tag) for at, tag in enumerate(tags)]
    for tag, at in [(-3, 3), (1, 0), (2, 1), (1, 2)]:
        dist.recv(found := torch.empty(size, dtype=torch.int64), LAST, tag=tag)
        assert found.unique().tolist() == [at]
    for work in sends:
        work.wait()


def a_batch_goes_both_ways():
    columns = torch.zeros(4, 2)
    calls = [dist.P2POp(dist.isend, torch.full([4], float(RANK)), peer) for peer in (NEXT, LAST)]
    calls += [dist.P2POp(dist.irecv, columns[:, at], peer) for at, peer in enumerate((NEXT, LAST))]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert columns.tolist() == [[NEXT, LAST]] * 4


def any_source_gives_the_global_rank_and_outlasts_a_peer_that_has_left():
    pair, group = dist.new_group([1, 2]), dist.new_group()
    found = torch.zeros(1)
    if RANK == 1:
        assert dist.recv(found, group=pair) == 2 == found
        dist.send(torch.ones(1), 0, group)
        dist.destroy_process_group(group)
    if RANK == 2:
        dist.send(torch.full([1], 2.0), 1, pair)
    if RANK == 0:
        assert dist.recv(found, group=group) == 1 == found
        with pytest.raises(dist.DistBackendError, match="because of rank 1"):
            dist.recv(found, 1, group)
        pending = dist.irecv(found, group=group)
        assert not pending.is_completed()
    meet("left")
    if RANK == 2:  # Rank 0 has been ready for its first message, then not, and now is again.
        dist.send(torch.full([1], 2.0), 0, group)
    if RANK == 0:
        pending.wait()
        assert pending._source_rank() == 2 == found


def a_callback_may_wait_for_the_next_message():
    first, second = torch.zeros(1), torch.zeros(1)
    future = dist.irecv(first, LAST).get_future().then(lambda _: dist.recv(second, LAST))
    meet("callback")
    for value in (1.0, 2.0):
        dist.send(torch.full([1], value), NEXT)
    future.wait()
    assert (first, second) == (1, 2)


def a_message_of_another_size_is_refused():
    group = dist.new_group()
    if RANK == 0:
        dist.isend(torch.zeros(3), 1, group)
    if RANK == 1:
        with pytest.raises(dist.DistBackendError, match=r"3 elements of .* but the tensor has 2"):
            dist.recv(torch.zeros(2), 0, group)
    with pytest.raises(ValueError, match="not another rank"):
        dist.irecv(torch.zeros(1), RANK, group)
    meet("refused")


def every_wait_for_a_silent_peer_ends():
    group, found = impatient_group(0), torch.zeros(1)
    if RANK == 0:
        patient = dist.irecv(found, group=group, tag=8)
        with pytest.raises(dist.DistBackendError, match="no rank sent a message with tag 7"):
            dist.recv(found, group=group, tag=7)
        with pytest.raises(dist.DistBackendError, match="timeout because of rank 1"):
            dist.recv(found, 1, group)
        assert not patient.is_completed()  # Its timeout has not begun.
        work = dist.irecv(found, 2, group)
        with pytest.raises(RuntimeError, match="timeout because of rank 2"):
            work.get_future().wait()
        assert WorkResult(work.get_future_result().wait()) == WorkResult.TIMEOUT
        with pytest.raises(dist.DistBackendError, match="timeout because of rank 2"):
            dist.send(found, 2, group)
    meet("silent")
    if RANK == 2:
        with pytest.raises(dist.DistBackendError, match="rank 0: it has given up"):
            dist.recv(found, 0, group)


def closing_a_group_ends_its_receives():
    group = dist.new_group()
    pending = dist.irecv(torch.zeros(1), group=group)
    meet("closing")
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError):
        pending.wait()


def a_monitored_barrier_tells_every_rank_who_is_late():
    dist.monitored_barrier()
    group = dist.new_group()
    if RANK != 1:
        # Rank 0 gives up first. The barrier's timeout must also cover a call that hangs before it.
        dist.all_reduce(torch.zeros(1), group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"^Rank 1 failed to pass") as caught:
            dist.monitored_barrier(group, BRIEF if RANK == 0 else None)
        assert caught.value.rank == 1
    meet("monitored")


def a_death_fails_what_waits_for_that_rank():
    unlinked, pair, monitored = dist.new_group(), dist.new_group([0, 1]), dist.new_group()
    meet("death")
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    found = torch.zeros(1)
    calls = [
        lambda: dist.recv(found, 1),
        lambda: dist.recv(found, 1, unlinked),
        lambda: dist.send(found, 1, unlinked),
        lambda: dist.all_reduce(found),
        lambda: dist.monitored_barrier(monitored),
        *[lambda: dist.recv(found, group=pair)] * (RANK == 0),
    ]
    for call in calls:
        with pytest.raises(dist.DistBackendError, match="because of rank 1") as caught:
            call()
        assert caught.value.rank == 1
    outcome = dist.all_reduce(found, async_op=True).get_future_result()
    assert WorkResult(outcome.wait()) == WorkResult.COMM_ERROR
    STORE.set(f"seen/{RANK}", "")
    STORE.wait(["seen/0", "seen/2"])


tags_are_received_in_any_order_and_each_tag_in_its_own()
a_batch_goes_both_ways()
any_source_gives_the_global_rank_and_outlasts_a_peer_that_has_left()
a_callback_may_wait_for_the_next_message()
a_message_of_another_size_is_refused()
every_wait_for_a_silent_peer_ends()
closing_a_group_ends_its_receives()
a_monitored_barrier_tells_every_rank_who_is_late()
a_death_fails_what_waits_for_that_rank()
print("survived", flush=True)
