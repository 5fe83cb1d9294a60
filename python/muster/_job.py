"""This process's part in a distributed job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from muster import _events
from muster._arguments import (
    HOSTINGS,
    TRANSPORTS,
    Duration,
    Hosting,
    Transport,
    choice,
    seconds,
    subset,
)
from muster._collectives import Communicator
from muster._detection import Detector, Placement, run_detectors
from muster._errors import FailureError
from muster._lifetime import Resource
from muster._native import core
from muster._store import Store

if TYPE_CHECKING:
    from muster import _core

# Keeps the job going for a program that drops what init() returned.
_current: Job | None = None


class Job(Resource["_core.Job"]):
    """This process's connection to the other ranks, which `init` returns. It is thread-safe.

    The job is shut down at the end of a `with` block or of the program. After an exception it does
    not wait for the other ranks, which learn that this one has failed.
    """

    _exit_order = 2

    def __init__(self, handle: _core.Job) -> None:
        super().__init__(handle)
        self._placement = Placement(**handle.placement())
        self._local_device_ids = tuple(handle.local_device_ids())
        self._store = Store(handle.store())

    def __repr__(self) -> str:
        return (
            f"<muster.Job rank {self.rank} of {self.world_size}, "
            f"launcher {self._placement.launcher}{', closed' * self.closed}>"
        )

    @property
    def rank(self) -> int:
        """This process's number in the job."""
        return self._placement.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self._placement.world_size

    @property
    def local_rank(self) -> int:
        """This process's number among the job's ranks on its node."""
        return self._placement.local_rank

    @property
    def local_device_ids(self) -> tuple[int, ...]:
        """The devices that the program should use. Muster itself opens none."""
        return self._local_device_ids

    @property
    def placement(self) -> Placement:
        """What Muster read from the launcher."""
        return self._placement

    @property
    def store(self) -> Store:
        """The job's key-value store."""
        return self._store

    def barrier(
        self, name: str, timeout: Duration = 300.0, ranks: Iterable[int] | None = None
    ) -> None:
        """Waits until `ranks`, or all ranks, have called it with this `name`.

        After `timeout` it raises a `TimeoutError` that lists the missing ranks.
        """
        self._handle.barrier(name, seconds("timeout", timeout), subset("ranks", ranks))

    def live_ranks(
        self, timeout: Duration = 300.0, ranks: Iterable[int] | None = None
    ) -> dict[int, int]:
        """Returns each live one of `ranks`, or of all ranks, with its incarnation.

        It waits up to `timeout` for them all to ask, as `CoordinationClient.live_nodes` does.
        """
        return self._handle.live_nodes(seconds("timeout", timeout), subset("ranks", ranks))

    def communicator(
        self, *, timeout: Duration = 300.0, transport: Transport = "auto"
    ) -> Communicator:
        """Returns a new communicator of all ranks, which must all call this in the same order.

        `timeout` and `transport` are as in `Communicator.connect`.
        """
        limit = seconds("timeout", timeout)
        options = {"timeout": limit, "transport": choice("transport", transport, TRANSPORTS)}
        return Communicator(self._handle.communicator(options), limit)

    def check(self) -> None:
        """Raises if the job has failed."""
        self._handle.check()

    def shutdown(self) -> None:
        """Waits until every rank has called it, unless the job is recoverable. Safe to repeat."""
        try:
            if not self.closed:
                self._handle.shutdown()
        finally:
            self._handle.close()

    def close(self) -> None:
        """Does the same as `shutdown`."""
        self.shutdown()

    def _close_after_error(self) -> None:
        try:
            if not self.closed:
                self._handle.abandon()
        finally:
            self._handle.close()


def init(
    coordinator: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    local_device_ids: Iterable[int] | None = None,
    token: str | None = None,
    launcher: str | None = None,
    detectors: Iterable[Detector | _core.Detector] | None = None,
    timeout: Duration = 300.0,
    shutdown_timeout: Duration = 300.0,
    hosting: Hosting = "auto",
    bind_address: str | None = None,
    recoverable: bool = False,
    heartbeat_timeout: Duration = 5.0,
) -> Job:
    """Finds or starts the coordinator, waits until every rank has connected, and returns the `Job`.

    Muster detects the launcher, and each argument overrides what the launcher says. A process has
    one job at a time. The last three arguments apply to a coordinator that runs inside rank 0.

    Args:
        coordinator: The coordinator's `"host:port"`. `":port"` keeps the detected host name.
        rank: This process's number in the job.
        world_size: The number of ranks.
        local_rank: This process's number among the ranks on its node.
        local_device_ids: The devices for the program to use. The default is the local rank.
        token: The job's secret. The default is `MUSTER_TOKEN`, or the user's own.
        launcher: The name of the one detector to use, or `"none"`. The default is the first that
            matches.
        detectors: The launchers to look for, in order. The default is `default_detectors()`.
        timeout: How long to wait for all ranks. The error names the missing ones.
        shutdown_timeout: How long to wait for the other ranks to shut down.
        hosting: `"hosted"` has rank 0 run the coordinator, and `"provided"` connects to one that is
            already running. `"auto"` follows `MUSTER_HOSTING`, and otherwise decides from the
            launcher and the other arguments.
        bind_address: Where the coordinator listens: `"host:port"`, `"host"` or `":port"`. The
            default is `MUSTER_COORDINATOR_BIND_ADDRESS`, or else all interfaces.
        recoverable: Whether the job survives a rank's failure, and lets a new process take that
            rank.
        heartbeat_timeout: How long a rank may be silent before it counts as failed.
    """
    global _current
    if is_initialized():
        raise FailureError("muster.init() has been called already; call muster.shutdown() first")
    options = {
        "coordinator": coordinator,
        "rank": rank,
        "world_size": world_size,
        "local_rank": local_rank,
        "local_device_ids": None if local_device_ids is None else list(local_device_ids),
        "token": token,
        "launcher": launcher,
        "detectors": run_detectors(detectors, dict(os.environ)),
        "initialization_timeout": seconds("timeout", timeout),
        "shutdown_timeout": seconds("shutdown_timeout", shutdown_timeout),
        "hosting": choice("hosting", hosting, HOSTINGS),
        "bind_address": bind_address,
        "recoverable": recoverable,
        "heartbeat_timeout": seconds("heartbeat_timeout", heartbeat_timeout),
    }
    _events.start()
    _current = Job(core.initialize(options))
    return _current


def is_initialized() -> bool:
    """Returns True from `init` until the job is shut down."""
    return _current is not None and not _current.closed


def shutdown() -> None:
    """Shuts down this process's job, if it has one."""
    if _current is not None:
        _current.shutdown()
