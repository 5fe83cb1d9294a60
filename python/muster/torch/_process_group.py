"""A torch process group for the members of one quorum."""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._step import Step
from muster.torch._data_plane import GroupError
from muster.torch._gossip_store import GossipStore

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
    # Or a wait that is meant for a stream holds up the backward pass.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}
_settings_lock = threading.Lock()


@contextlib.contextmanager
def _nccl_settings() -> Iterator[None]:
    with _settings_lock:
        before = {name: os.environ.get(name) for name in _NCCL_SETTINGS}
        os.environ.update(_NCCL_SETTINGS)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value


def _nccl_backend(store: GossipStore, rank: int, size: int, timeout: timedelta) -> Any:
    """It connects later, on the device that is current then."""
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    options.config.blocking = False  # Or it could not be aborted while it connects.
    if kind.__name__ == "ProcessGroupNCCL2":
        # Or its constructor would connect, on a device that it chose by the rank.
        options.enable_reconfigure = True
    with _nccl_settings():
        return kind(store, rank, size, options)


def _is_reconfigurable(backend: Any) -> bool:
    return type(backend).__name__ == "ProcessGroupNCCL2"


class Backends:
    """What outlasts a quorum's group, such as a backend that torch can reconfigure."""

    def __init__(self, name: str, device: torch.device, timeout: float) -> None:
        self.name, self.device, self.timeout = name, device, timeout
        self.idle: list[tuple[GossipStore, Any]] = []

    def close(self) -> None:
        while self.idle:
            # It might wait for a lost member.
            ending = threading.Thread(target=self.idle.pop()[1].shutdown, daemon=True)
            ending.start()
            ending.join(_ABORT_SECONDS)


class QuorumGroup:
    """One thread connects it, and another aborts it as soon as the quorum ends.

    The program's own thread can do neither: it may be waiting for its device, and the device for
    a lost member.
    """

    def __init__(self, backends: Backends, connect_seconds: float, step: Step) -> None:
        self._quorum = step.quorum
        # A wait for a reduction holds up a stream, and not the host.
        self.on_stream = backends.name == "nccl"
        self._backend: Any
        self.store, self._backend = backends.idle.pop() if backends.idle else (GossipStore(), None)
        self.store.open()
        self.connected: Future[None] = Future()
        self.error: BaseException | None = None
        self.timed_out = False  # In connecting.
        self._backends, self._device = backends, backends.device
        self._works: deque[Any] = deque()
        if self.on_stream:
            # It waits for each reduction as that starts, since torch refuses to after an abort.
            self._results = torch.cuda.Stream(self._device)
            self._ended = torch.cuda.Event()
            self._aborted = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        self._launching = threading.Lock()
        self._closed = threading.Event()
        quorum_end = step._handle("watch").open_quorum_end()
        self._watcher = threading.Thread(target=self._watch, args=[quorum_end], daemon=True)
        place = step.member_index, step.members, connect_seconds
        threading.Thread(target=self._connect, args=place, daemon=True).start()
        self._watcher.start()

    def start_allreduce(self, tensor: Tensor) -> None:
        """After the work of the current stream."""
        with self._launching:
            try:
                if self.error is None:
                    self._works.append(work := self._backend.allreduce([tensor]))
                    if self.on_stream:
                        with self._results:
                            work.wait()
            except RuntimeError as error:
                self.error = error

    def make_stream_wait(self) -> None:
        """The current stream goes on once the reductions have ended, or have been aborted."""
        self._ended.record(self._results)
        torch.cuda.current_stream(self._device).wait_event(self._ended)

    def zero_if_failed(self, tensors: Sequence[Tensor]) -> None:
        """After `make_stream_wait`. The device reads the flag only when it comes to that copy."""
        aborted = self._aborted.to(self._device, non_blocking=True)
        # So that `poll` reports any abort that the device has seen.
        self._ended.record(torch.cuda.current_stream(self._device))
        for each in tensors:
            each.masked_fill_(aborted, 0)

    def poll(self) -> bool:
        """Whether all reductions have ended, or one has failed."""
        if self.on_stream and not self._ended.query():
            return self.error is not None
        try:
            while self._works and self._works[0].is_completed():
                self._works.popleft().wait()
        except RuntimeError as error:
            self.error = error
        return self._has_failed() or not self._works

    def close(self) -> bool:
        """Returns whether a reduction may still write to its tensor."""
        unfinished = bool(self._works) and not self.on_stream  # Gloo cannot be aborted.
        if self.on_stream:
            self.make_stream_wait()
        waits = self.connected.done() and not unfinished
        self._closed.set()
        self._watcher.join(_ABORT_SECONDS if waits else _WATCH_SECONDS)
        return unfinished and self._watcher.is_alive()

    def _connect(self, rank: int, size: int, seconds: float) -> None:
        timeout, began = timedelta(seconds=self._backends.timeout), time.monotonic()
        try:
            if self.on_stream:
                torch.cuda.set_device(self._device)
                # The program's stream must not come to wait for a group that never connects.
                torch.cuda.set_stream(torch.cuda.Stream())
                self._backend = self._backend or _nccl_backend(self.store, rank, size, timeout)
            else:
                self._backend = dist.ProcessGroupGloo(self.store, rank, size, timeout)
            if _is_reconfigurable(self._backend):
                self._reconfigure(rank, size, timedelta(seconds=seconds))
            else:
                if self.on_stream:
                    # An abort can reach the communicator only until torch first waits for it.
                    self._backend.eager_connect_single_device(self._device)
                    self._gather(rank, size, "has begun")
                self._backend.allreduce([torch.zeros(1, device=self._device)]).wait()
        except Exception as error:
            self.timed_out = time.monotonic() - began >= seconds
            self.error = error
            if _is_reconfigurable(self._backend):
                self._backend = None
        self.connected.set_result(None)

    def _reconfigure(self, rank: int, size: int, timeout: timedelta) -> None:
        if not self._backend.supports_reconfigure:
            raise GroupError("this torch was built with an NCCL that cannot revoke a communicator")
        distributed: Any = torch._C._distributed_c10d
        options = distributed.ReconfigureOptions()
        options.uuid, options.timeout = self._quorum % 2**63, timeout
        options.handles = self._gather(rank, size, self._backend.get_reconfigure_handle())
        self._backend.reconfigure(options).wait()

    def _gather(self, rank: int, size: int, text: str) -> list[str]:
        self.store.set(f"member/{rank}", text)
        return [self.store.get(f"member/{each}").decode() for each in range(size)]

    def _watch(self, quorum_end: int) -> None:
        with open(quorum_end, "rb") as file:
            ended = select.poll()
            ended.register(file, select.POLLIN)
            while not (
                ended.poll(1000 * _WATCH_SECONDS) or self._closed.is_set() or self._has_failed()
            ):
                pass
        locked = self._launching.acquire(timeout=_LAUNCH_SECONDS)
        # Before the abort, after which a reduction may seem to have succeeded.
        self.error = self.error or GroupError("its quorum has ended")
        if self.on_stream:
            self._aborted.fill_(True)
        if locked:
            self._launching.release()
        self.store.close()
        # torch lets no abort through while it waits for NCCL to connect. Its other waits are in
        # the store, which has been closed.
        self.connected.result()
        if self._backend is not None:
            self._backend.abort()
        self._closed.wait()
        if _is_reconfigurable(self._backend):
            self._backends.idle.append((self.store, self._backend))
        self._backend = None  # Its destructor may wait for a lost member too.
        self._works.clear()

    def _has_failed(self) -> bool:
        if self.on_stream and self.connected.done() and self.error is None:
            # NCCL's own timeout, or a broken connection between members that are alive.
            state = self._backend.get_error().name
            if state != "SUCCESS":
                self.error = GroupError(f"NCCL reports {state}")
        return self.error is not None
