"""The two ways in which buckets are summed over the members.

In each step, `begin` comes first, and `start` for the buckets that are ready early. After `finish`
the device may be given work on the sums. They may be committed only after `wait`. If the
step fails before that, `undo` may bring back each bucket's own sum.
"""

from __future__ import annotations

import array
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch

from muster._step import Step
from muster.torch._buckets import Bucket
from muster.torch._process_group import GroupError, QuorumGroup

# How long a wait on a process group goes without asking Muster whether the members are alive.
_ROUND_SECONDS = 0.05
_POLL_SECONDS = 0.0001
_LARGE_BYTES = 4 << 20  # Beside the reduction of so many, a barrier costs nothing.


class NativeReducer:
    """Muster's own collectives."""

    def __init__(self, quantized: bool) -> None:
        self._quantized = quantized
        self._queue: deque[Bucket] = deque()
        self._started: list[Bucket] = []
        self._is_first = True
        self.keeps = False  # Whether `undo` may be wanted.

    def begin(self, step: Step) -> bool:
        """Returns whether the buckets' memory may still be in use, and must be replaced."""
        self._queue.clear()
        self._started.clear()
        self._is_first = True
        return False

    def _prepare(self, step: Step, bucket: Bucket, host: object) -> None:
        # A large bucket may get no copy, so a member that is gone already must not spoil it.
        if self._is_first and bucket.flat.nbytes >= _LARGE_BYTES:
            step.start_allreduce(array.array("b", [0]))
        self._is_first = False
        if self.keeps:
            bucket.keep(step, host)

    def start(self, step: Step, bucket: Bucket) -> None:
        self._queue.append(bucket)
        self.start_queued(step, wait=False)

    def start_queued(self, step: Step, wait: bool) -> None:
        """Without `wait`, only those that have reached the host."""
        while self._queue and (host := self._queue[0].on_host(step, wait)) is not None:
            self._started.append(bucket := self._queue.popleft())
            self._prepare(step, bucket, host)
            step.start_allreduce(host, quantized=self._is_lossy(bucket))

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        for bucket in (*self._queue, *rest):
            host = bucket.on_host(step, wait=True)
            self._prepare(step, bucket, host)
            # It also waits for those that were started.
            step.allreduce(host, quantized=self._is_lossy(bucket))
            for each in () if step._call_failed else (*self._started, bucket):
                each.to_device()
            self._started.clear()

    def undo(self, step: Step) -> bool:
        return step._handle("reduce").restore_inputs()

    def wait(self, step: Step) -> None:
        pass

    def close(self) -> None:
        pass

    def _is_lossy(self, bucket: Bucket) -> bool:
        return self._quantized and bucket.flat.dtype != torch.float64


def _pause_until(ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ROUND_SECONDS
    while not ready() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _all_done(step: Step, done: bool, error: BaseException | None) -> bool:
    """Every member gets the same answer, so all make the same number of these calls."""
    counts = array.array("i", [not done, error is not None])
    step.allreduce(counts)
    if step._call_failed or counts[1]:
        failure = GroupError(f"the process group failed{f': {error}' if error else ' on a member'}")
        failure.alone = (
            error is not None and not step._call_failed and counts[1] == 1 < step.members
        )
        raise failure
    return not counts[0]


class ProcessGroupReducer:
    """A torch process group, which is aborted and built anew with each quorum.

    It would wait out its timeout for a member that is frozen, or dead and not its neighbour. So
    nothing blocks on it: it is polled, between calls on Muster's links, which do notice.
    """

    def __init__(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        self._settings = backend, device, timeout
        self._group: QuorumGroup | None = None
        self._connect_error: GroupError | None = None
        self._has_started = self.keeps = False

    def begin(self, step: Step) -> bool:
        self._has_started = False
        if step.learner or (self._group is not None and self._group.quorum == step.quorum):
            return False
        in_use = self._group is not None and self._group.close()
        self._group = group = QuorumGroup(*self._settings, step)
        self._connect_error = None
        try:
            while True:
                _pause_until(lambda: group.connected.done() or group.store.has_unsent())
                group.store.spread(step)
                if _all_done(step, group.connected.done(), group.error):
                    break
        except GroupError as error:
            group.error = self._connect_error = error
        return in_use

    def start(self, step: Step, bucket: Bucket) -> None:
        if self._has_started or not (step.learner or step.failed):
            assert self._group is not None
            self._has_started = True
            self._group.start_allreduce(bucket.flat)

    def undo(self, step: Step) -> bool:
        return not self._has_started

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        if step.learner:
            raise GroupError("a learner cannot get the results of a process group")
        assert self._group is not None
        if self._connect_error is not None:
            raise self._connect_error
        for bucket in rest:
            self.start(step, bucket)
        if step._call_failed and not self._has_started:  # The group may yet serve the next attempt.
            raise GroupError("the attempt has failed")
        if self._group.on_stream:
            self._group.make_stream_wait()
        else:
            self._await_all(step, self._group)

    def wait(self, step: Step) -> None:
        if self._group is not None and self._group.on_stream:
            self._await_all(step, self._group)

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None

    @staticmethod
    def _await_all(step: Step, group: QuorumGroup) -> None:
        try:
            while True:
                _pause_until(group.poll)
                if _all_done(step, group.poll(), group.error):
                    return
        except GroupError as error:
            group.error = error  # Which aborts it, so that no device waits for the lost member.
            raise
