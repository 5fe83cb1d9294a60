"""The data plane of a torch process group, NCCL's or Gloo's."""

from __future__ import annotations

import array
import time
from collections.abc import Callable, Sequence

import torch

from muster._step import Step
from muster.torch._buckets import Bucket
from muster.torch._data_plane import DataPlane, GroupError
from muster.torch._gossip_store import GossipStore
from muster.torch._process_group import Backends, QuorumGroup

# How long a wait on a process group goes without asking Muster whether the members are alive.
_ROUND_SECONDS = 0.05
_POLL_SECONDS = 0.0001
# Where torch cannot abort connecting, it goes on in the background until its time is up. So the
# time begins short, and grows for a job that needs more.
_FIRST_CONNECT_SECONDS = 20.0
_CONNECT_GROWTH = 4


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


class GroupPlane(DataPlane):
    """Each quorum has a group, which is aborted when the quorum ends.

    A group would wait out its timeout for a member that is frozen, or dead and not its neighbour.
    So nothing blocks on it: it is polled, between calls on Muster's links, which do notice.
    """

    def __init__(self, name: str, device: torch.device, timeout: float) -> None:
        self._backends = Backends(name, device, timeout)
        self._connect_seconds = _FIRST_CONNECT_SECONDS
        self._group: QuorumGroup | None = None
        self.error: GroupError | None = None  # Why this quorum's group cannot be used.
        self.begin([])

    def enter(self, step: Step) -> bool:
        in_use = self.leave(step)
        while step._starts_quorum and not self._connect(step):
            self._close_group()
        return in_use

    def leave(self, step: Step) -> bool:
        """Closes the group of an earlier quorum. Returns what `enter` does."""
        return self.has_group and self._quorum != step.quorum and self._close_group()

    @property
    def has_group(self) -> bool:
        return self._group is not None

    def _connect(self, step: Step) -> bool:
        """Returns False if it must be tried again. A learner only replays the members' calls."""
        seconds = array.array("d", [self._connect_seconds])
        step.allreduce(seconds, "max")
        if not step._call_failed:
            self._connect_seconds = seconds[0]
        limit = min(self._connect_seconds, self._backends.timeout)
        group = self._group = None if step.learner else QuorumGroup(self._backends, limit, step)
        self._quorum, self.error = step.quorum, None
        deadline = time.monotonic() + self._backends.timeout
        try:
            while not self._has_connected(step, group):
                if group is not None and time.monotonic() > deadline:
                    group.error = GroupError("it has not connected within collective_timeout")
        except GroupError as error:
            self.error = error
            is_short = limit < self._backends.timeout and group is not None and group.timed_out
            step.allreduce(retries := array.array("i", [is_short]))
            if retries[0] and not step._call_failed:
                self._connect_seconds *= _CONNECT_GROWTH
                return False
            if group is not None:
                group.error = error  # Which aborts it.
        return True

    @staticmethod
    def _has_connected(step: Step, group: QuorumGroup | None) -> bool:
        if group is None:
            GossipStore().spread(step)
            return _all_done(step, True, None)
        _pause_until(lambda: group.connected.done() or group.store.has_unsent())
        group.store.spread(step)
        return _all_done(step, group.connected.done(), group.error)

    def begin(self, buckets: Sequence[Bucket]) -> None:
        self._started: list[Bucket] = []

    def start(self, step: Step, bucket: Bucket) -> None:
        # A reduction spoils its input, which is worth keeping if a member is known to be gone.
        if self.error is None and (self._started or not step.failed):
            assert self._group is not None
            self._started.append(bucket)
            self._group.start_allreduce(bucket.flat)

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        if self.error is not None:
            raise self.error
        assert self._group is not None
        for bucket in rest:
            self.start(step, bucket)
        if step._call_failed and not self._started:
            raise GroupError("the attempt has failed")
        if self._group.on_stream:
            self._group.make_stream_wait()
        else:
            self._await_all(step, self._group)

    def zero_if_failed(self) -> None:
        if self._group is not None and self._group.on_stream:
            self._group.zero_if_failed([each.flat for each in self._started])

    def undo(self, step: Step) -> bool:
        return not self._started

    def wait(self, step: Step) -> None:
        if self._group is not None and self._group.on_stream:
            self._await_all(step, self._group)

    def close(self) -> bool:
        in_use, self.error = self._close_group(), None
        self._backends.close()
        return in_use

    def _close_group(self) -> bool:
        group, self._group = self._group, None
        return group is not None and group.close()

    def _await_all(self, step: Step, group: QuorumGroup) -> None:
        try:
            while True:
                _pause_until(group.poll)
                if _all_done(step, group.poll(), group.error):
                    return
        except GroupError as error:
            self.error = group.error = error  # Which aborts it, so that no device waits for it.
            raise
