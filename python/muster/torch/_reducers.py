"""The two ways in which buckets are summed over the members."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster._replica import Step
from muster.torch._buckets import Bucket

# How long a wait on a process group goes without asking Muster whether the members are alive.
_ROUND_SECONDS = 0.05
_POLL_SECONDS = 0.0001


class GroupError(Exception):
    """A process group has failed, so the step must be redone."""


class OverLinks:
    """Muster's own collectives."""

    def __init__(self, quantized: bool) -> None:
        self._quantized = quantized
        self._queue: deque[Bucket] = deque()

    def begin(self, step: Step) -> bool:
        """Returns whether the buckets' memory may still be in use, and must be replaced."""
        self._queue.clear()
        return False

    def start(self, step: Step, bucket: Bucket) -> None:
        self._queue.append(bucket)
        while self._queue and (array := self._queue[0].on_host(wait=False)) is not None:
            step.start_allreduce(array, quantized=self._is_lossy(self._queue.popleft()))

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        for bucket in (*self._queue, *rest):
            step.allreduce(bucket.on_host(wait=True), quantized=self._is_lossy(bucket))
        step.wait()

    def close(self) -> None:
        pass

    def _is_lossy(self, bucket: Bucket) -> bool:
        return self._quantized and bucket.flat.dtype != torch.float64


class _GossipStore(dist.Store):
    """A store whose keys spread over Muster's links, so that no member has to serve one."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._values: dict[str, bytes] = {}
        self._news: dict[str, str] = {}
        self._closed = False

    def set(self, key: str, value: bytes | str) -> None:
        with self._changed:
            self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
            self._news[key] = self._values[key].hex()

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
        if not self.check(keys):
            raise GroupError("the quorum ended while its process group was connecting")

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def has_news(self) -> bool:
        return bool(self._news)

    def spread(self, step: Step) -> None:
        with self._changed:
            news, self._news = self._news, {}
        parts = step.allgather_bytes(json.dumps(news))
        with self._changed:
            for part in parts:
                self._values |= {key: bytes.fromhex(text) for key, text in json.loads(part).items()}
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _pause_until(ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ROUND_SECONDS
    while not ready() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _all_done(step: Step, done: bool, error: BaseException | None) -> bool:
    """Every member gets the same answer, so all make the same number of these calls."""
    flags = torch.tensor([not done, error is not None], dtype=torch.int8, device="cpu")
    step.allreduce(flags, "max")
    if step.failed or flags[1]:
        raise GroupError(f"the process group failed{f': {error}' if error else ' on a member'}")
    return not flags[0]


class OverGroup:
    """A torch process group, which is aborted and built anew with each quorum.

    It would wait out its timeout for a member that is frozen, or dead and not its neighbour. So
    nothing blocks on it: it is polled, between calls on Muster's links, which do notice.
    """

    def __init__(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        self._backend, self._device, self._timeout = backend, device, timeout
        self._quorum: int | None = None
        self._store: _GossipStore | None = None
        self._group: Future[Any] | None = None
        self._works: list[Any] = []
        self._error: GroupError | None = None

    def begin(self, step: Step) -> bool:
        if step.quorum == self._quorum:
            return False
        self.close()
        self._quorum, self._error = step.quorum, None
        store = self._store = _GossipStore()
        group = self._group = Future()
        arguments = group, store, step.member_index, step.members
        threading.Thread(target=self._connect, args=arguments, daemon=True).start()
        try:
            while True:
                _pause_until(lambda: group.done() or store.has_news())
                store.spread(step)
                done = group.done()
                if _all_done(step, done, group.exception() if done else None):
                    break
        except GroupError as error:
            self._error = error
        return True

    def _connect(self, result: Future[Any], store: _GossipStore, rank: int, size: int) -> None:
        try:
            if self._backend == "gloo":
                group = dist.ProcessGroupGloo(store, rank, size, self._timeout)
            else:
                torch.cuda.set_device(self._device)
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = self._timeout
                group = dist.ProcessGroupNCCL(store, rank, size, options)
            group.allreduce([torch.zeros(1, device=self._device)]).wait()  # It may connect lazily.
            result.set_result(group)
        except Exception as error:
            result.set_exception(error)

    def start(self, step: Step, bucket: Bucket) -> None:
        if self._error is None and self._group is not None:
            try:
                self._works.append(self._group.result().allreduce([bucket.flat]))
            except RuntimeError as error:
                self._error = GroupError(f"the process group failed: {error}")

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        for bucket in rest:
            self.start(step, bucket)
        while True:
            _pause_until(self._drain)
            if _all_done(step, not self._works, self._error):
                return

    def _drain(self) -> bool:
        try:
            while self._works and self._works[0].is_completed():
                self._works.pop(0).wait()
        except RuntimeError as error:
            self._error = GroupError(str(error))
        return not self._works or self._error is not None

    def close(self) -> None:
        if self._store is None or self._group is None:
            return
        self._store.close()
        # A group's end waits for its calls, and those may be waiting for a frozen member.
        remains = [self._group, self._store, self._works]
        self._quorum, self._group, self._store, self._works = None, None, None, []
        disposal = threading.Thread(target=_dispose, args=(remains,), daemon=True)
        disposal.start()
        disposal.join(_ROUND_SECONDS)


def _dispose(remains: list[Any]) -> None:
    if remains[0].exception() is None:
        remains[0].result().abort()
    while remains:  # The group goes before its store.
        del remains[0]
