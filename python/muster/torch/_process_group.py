"""A torch process group for the members of one quorum."""

from __future__ import annotations

import json
import os
import select
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._step import Step

_WATCH_SECONDS = 0.05
# A launch that takes longer is itself waiting for a lost member, and only an abort can end it.
_LAUNCH_SECONDS = 1.0
_ABORT_SECONDS = 30.0
# ProcessGroupNCCL's constructor reads these. By default, the process ends if the group's watchdog
# sees a lost member before the abort comes.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Or the watchdog sleeps for a minute, and launches and the destructor wait for it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # Or the monitor dumps a trace, sleeps for 8 minutes, and ends the process.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class GroupError(Exception):
    """A process group has failed, so the step must be redone."""

    alone = False  # This member's failed, and no other's had.


class _GossipStore(dist.Store):
    """A store whose keys spread over Muster's links, so that no member has to serve one."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._values: dict[str, bytes] = {}
        self._unsent: dict[str, str] = {}
        self._closed = False

    def set(self, key: str, value: bytes | str) -> None:
        with self._changed:
            self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
            self._unsent[key] = self._values[key].hex()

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

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def spread(self, step: Step) -> None:
        with self._changed:
            unsent, self._unsent = self._unsent, {}
        parts = step._use("spread").allgather_bytes(json.dumps(unsent))
        with self._changed:
            for part in parts:
                self._values |= {key: bytes.fromhex(text) for key, text in json.loads(part).items()}
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _nccl_backend(
    store: _GossipStore, rank: int, size: int, device: torch.device, timeout: timedelta
) -> Any:
    torch.cuda.set_device(device)
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    options.config.blocking = False  # Or it could not be aborted while it connects.
    # torch's second implementation would otherwise choose a device by the rank.
    binding = {"device_id": device} if kind.__name__ == "ProcessGroupNCCL2" else {}
    before = {name: os.environ.get(name) for name in _NCCL_SETTINGS}
    os.environ.update(_NCCL_SETTINGS)
    try:
        return kind(store, rank, size, options, **binding)
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


class QuorumGroup:
    """One thread connects it, and another aborts it as soon as the quorum ends.

    The program's own thread can do neither: it may be waiting for its device, and the device for
    a lost member.
    """

    def __init__(self, name: str, device: torch.device, timeout: timedelta, step: Step) -> None:
        self.quorum = step.quorum
        self.on_stream = name == "nccl"  # A wait for a reduction holds up a stream, not the host.
        self.store = _GossipStore()
        self.connected: Future[None] = Future()
        self.error: BaseException | None = None
        self._backend: Any = None
        self._works: deque[Any] = deque()
        self._launching = threading.Lock()
        self._closed = threading.Event()
        quorum_end = step._handle("watch").open_quorum_end()
        self._watcher = threading.Thread(target=self._watch, args=[quorum_end], daemon=True)
        place = step.member_index, step.members, device, timeout
        threading.Thread(target=self._connect, args=place, daemon=True).start()
        self._watcher.start()

    def start_allreduce(self, tensor: Tensor) -> None:
        with self._launching:
            if self.error is None:
                try:
                    self._works.append(self._backend.allreduce([tensor]))
                except RuntimeError as error:
                    self.error = error

    def make_stream_wait(self) -> None:
        try:
            for work in self._works:
                work.wait()
        except RuntimeError as error:
            self.error = error

    def poll(self) -> bool:
        """Whether all reductions have ended, or one has failed."""
        try:
            while self._works and self._works[0].is_completed():
                self._works.popleft().wait()
        except RuntimeError as error:
            self.error = error
        return not self._works or self.error is not None

    def close(self) -> bool:
        """Returns whether a reduction may still write to its tensor."""
        unfinished = bool(self._works)
        # Gloo cannot be aborted, and neither kind can be at every point of connecting.
        abortable = self.connected.done() and (self.on_stream or not unfinished)
        self._closed.set()
        self._watcher.join(_ABORT_SECONDS if abortable else _WATCH_SECONDS)
        return unfinished and self._watcher.is_alive()

    def _connect(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        try:
            if self.on_stream:
                self._backend = _nccl_backend(self.store, rank, size, device, timeout)
            else:
                self._backend = dist.ProcessGroupGloo(self.store, rank, size, timeout)
            self._backend.allreduce([torch.zeros(1, device=device)]).wait()  # It connects lazily.
        except Exception as error:
            self.error = error
        self.connected.set_result(None)

    def _watch(self, quorum_end: int) -> None:
        with open(quorum_end, "rb") as file:
            ended = select.poll()
            ended.register(file, select.POLLIN)
            while not (ended.poll(1000 * _WATCH_SECONDS) or self._has_ended()):
                pass
        locked = self._launching.acquire(timeout=_LAUNCH_SECONDS)
        # Before the abort, after which a reduction may seem to have succeeded.
        self.error = self.error or GroupError("its quorum has ended")
        if locked:
            self._launching.release()
        self.store.close()
        while self._backend is None and not self.connected.done():
            time.sleep(_WATCH_SECONDS)
        if self._backend is not None:
            self._backend.abort()
        self._closed.wait()
        self.connected.result()
        self._backend = None  # Its destructor may wait for a lost member too.
        self._works.clear()

    def _has_ended(self) -> bool:
        if self.on_stream and self.connected.done() and self.error is None:
            # NCCL's own timeout, or a broken connection between members that are alive.
            state = self._backend.get_error().name
            if state != "SUCCESS":
                self.error = GroupError(f"NCCL reports {state}")
        return self.error is not None or self._closed.is_set()
