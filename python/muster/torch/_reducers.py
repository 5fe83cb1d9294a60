"""The two ways in which buckets are summed over the members."""

from __future__ import annotations

import json
import os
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

    alone = False  # This member's failed, and no other's had.


class NativeReducer:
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
    flags = torch.tensor([not done, error is not None], dtype=torch.int32, device="cpu")
    step.allreduce(flags)
    if step.failed or flags[1]:
        failure = GroupError(f"the process group failed{f': {error}' if error else ' on a member'}")
        failure.alone = error is not None and not step.failed and int(flags[1]) == 1 < step.members
        raise failure
    return not flags[0]


def _nccl_group(store: _GossipStore, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.config.blocking = False  # Or it could not be aborted while it connects.
    # The constructor reads this. With any other value, its watchdog ends the process on an error.
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[variable] = os.environ.get(variable), "0"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        del os.environ[variable]
        if before is not None:
            os.environ[variable] = before


class _Group:
    """One quorum's process group. Threads make and end it, as both may wait for a lost member."""

    def __init__(self, backend: str, device: torch.device, timeout: timedelta, step: Step) -> None:
        self.quorum = step.quorum
        self.store = _GossipStore()
        self.connected: Future[None] = Future()
        self.backend: Any = None
        self.works: list[Any] = []
        arguments = backend, device, timeout, step.member_index, step.members
        threading.Thread(target=self._connect, args=arguments, daemon=True).start()

    def _connect(self, backend: str, device: torch.device, timeout: timedelta, *place: int) -> None:
        rank, size = place
        try:
            if backend == "gloo":
                self.backend = dist.ProcessGroupGloo(self.store, rank, size, timeout)
            else:
                torch.cuda.set_device(device)
                self.backend = _nccl_group(self.store, rank, size, timeout)
            self.backend.allreduce([torch.zeros(1, device=device)]).wait()  # It may connect lazily.
            self.connected.set_result(None)
        except Exception as error:
            self.connected.set_exception(error)

    def close(self) -> None:
        self.store.close()
        disposal = threading.Thread(target=self._dispose, daemon=True)
        disposal.start()
        disposal.join(_ROUND_SECONDS)

    def _dispose(self) -> None:
        while self.backend is None and not self.connected.done():
            time.sleep(_ROUND_SECONDS)
        if self.backend is not None:
            self.backend.abort()
        self.connected.exception()
        self.backend = None
        self.works.clear()


class ProcessGroupReducer:
    """A torch process group, which is aborted and built anew with each quorum.

    It would wait out its timeout for a member that is frozen, or dead and not its neighbour. So
    nothing blocks on it: it is polled, between calls on Muster's links, which do notice.
    """

    def __init__(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        self._settings = backend, device, timeout
        self._group: _Group | None = None
        self._error: GroupError | None = None

    def begin(self, step: Step) -> bool:
        if self._group is not None and self._group.quorum == step.quorum:
            return False
        self.close()
        self._group, self._error = _Group(*self._settings, step), None
        store, connected = self._group.store, self._group.connected
        try:
            while True:
                _pause_until(lambda: connected.done() or store.has_news())
                store.spread(step)
                done = connected.done()
                if _all_done(step, done, connected.exception() if done else None):
                    break
        except GroupError as error:
            self._error = error
            self.close()
        return True

    def start(self, step: Step, bucket: Bucket) -> None:
        if self._error is None and self._group is not None:
            try:
                self._group.works.append(self._group.backend.allreduce([bucket.flat]))
            except RuntimeError as error:
                self._error = GroupError(str(error))

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        for bucket in rest:
            self.start(step, bucket)
        try:
            while True:
                _pause_until(self._drain)
                if _all_done(step, self._drain(), self._error):
                    return
        except GroupError:
            self.close()  # At once, so that no device goes on waiting for the lost member.
            raise

    def _drain(self) -> bool:
        works = self._group.works if self._group else []
        try:
            while works and works[0].is_completed():
                works.pop(0).wait()
        except RuntimeError as error:
            self._error = GroupError(str(error))
        return not works or self._error is not None

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
