"""The coordination service and its client, for programs that manage their own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from muster import _events
from muster._arguments import Duration, seconds, subset, texts
from muster._errors import MusterError
from muster._lifetime import Resource
from muster._native import core
from muster._store import Store

if TYPE_CHECKING:
    from muster import _core  # noqa: F401


class CoordinationService(Resource["_core.Service"]):
    """A coordinator inside this process, for `CoordinationClient`, `Replica` and JAX's clients.

    Args:
        bind_address: The `"host:port"` to listen on. Port zero takes a free one.
        node_count: How many ranks the job has.
        token: The job's secret. The default is `MUSTER_TOKEN`, or the user's own.
        allow: Address ranges in CIDR form. JAX's and torchft's clients, which cannot prove a token,
            are admitted from these.
        heartbeat_timeout: How long a client may be silent before it counts as failed. The default
            is 5 s, and 100 s for JAX's clients.
        registration_timeout: How long all clients have to connect, counted from the first.
        shutdown_timeout: How long all clients have to shut down, counted from the first.
        recoverable: Whether the job survives a rank's failure, and lets a new process take that
            rank.
    """

    _exit_order = 3

    def __init__(
        self,
        bind_address: str = "127.0.0.1:0",
        node_count: int = 1,
        *,
        token: str = "",
        allow: Iterable[str] = (),
        heartbeat_timeout: Duration | None = None,
        registration_timeout: Duration = 3600.0,
        shutdown_timeout: Duration = 300.0,
        recoverable: bool = False,
    ) -> None:
        options = {
            "bind_address": bind_address,
            "node_count": node_count,
            "token": token,
            "allow": texts("allow", allow),
            "heartbeat_timeout": seconds("heartbeat_timeout", heartbeat_timeout, optional=True),
            "registration_timeout": seconds("registration_timeout", registration_timeout),
            "shutdown_timeout": seconds("shutdown_timeout", shutdown_timeout),
            "recoverable": recoverable,
        }
        _events.start()
        super().__init__(core.start_service(options))
        self._address = self._handle.address

    def __repr__(self) -> str:
        return f"<muster.CoordinationService {self._address}{' closed' * self.closed}>"

    @property
    def address(self) -> str:
        """The "host:port" on which the service listens."""
        return self._address

    def shutdown(self) -> None:
        """Delivers the answers that are under way, and closes every connection."""
        self.close()


class CoordinationClient(Resource["_core.Client"]):
    """One process's connection to a coordinator. A `with` block connects it and shuts it down.

    As in JAX's client, the word "node" in this class's names stands for a rank.

    Args:
        address: The coordinator's `"host:port"`, or several with commas between them.
        node_id: This process's rank.
        node_count: The number of ranks. If it is given, it must match the service's.
        token: The job's secret. The default is `MUSTER_TOKEN`, or the user's own.
        rpc_timeout: The limit for a call that waits for no other rank.
        init_timeout: The limit for `connect`. Zero makes one attempt to reach the service.
        shutdown_timeout: The limit for `shutdown`.
        heartbeat_timeout: How long the service may be silent.
        heartbeat_interval: If it is given, this times `max_missed_heartbeats` replaces
            `heartbeat_timeout`.
        max_missed_heartbeats: How many such intervals the service may be silent for.
        compression: Whether to compress messages of 1 KiB or more that go to another host.
        shutdown_on_destruction: Whether dropping the client shuts it down. Otherwise that counts as
            this rank's failure.
        poll_for_errors: Whether to hear of another rank's failure as it happens.
        on_failure: A function that Muster calls once, on a thread of its own, when the service goes
            silent or the job fails. Without one, pending and later calls raise.
    """

    _exit_order = 2

    def __init__(
        self,
        address: str,
        node_id: int,
        *,
        node_count: int | None = None,
        token: str = "",
        rpc_timeout: Duration = 120.0,
        init_timeout: Duration = 300.0,
        shutdown_timeout: Duration = 300.0,
        heartbeat_timeout: Duration = 100.0,
        heartbeat_interval: Duration | None = None,
        max_missed_heartbeats: int = 10,
        compression: bool = False,
        shutdown_on_destruction: bool = True,
        poll_for_errors: bool = True,
        on_failure: Callable[[MusterError], object] | None = None,
    ) -> None:
        options = {
            "address": address,
            "node_id": node_id,
            "node_count": node_count,
            "token": token,
            "rpc_timeout": seconds("rpc_timeout", rpc_timeout),
            "init_timeout": seconds("init_timeout", init_timeout),
            "shutdown_timeout": seconds("shutdown_timeout", shutdown_timeout),
            "heartbeat_timeout": seconds("heartbeat_timeout", heartbeat_timeout),
            "heartbeat_interval": seconds("heartbeat_interval", heartbeat_interval, optional=True),
            "max_missed_heartbeats": max_missed_heartbeats,
            "compression": compression,
            "shutdown_on_destruction": shutdown_on_destruction,
            "poll_for_errors": poll_for_errors,
        }
        _events.start()
        callback = None
        if on_failure is not None:
            callback = _events.add_callback(on_failure)
            weakref.finalize(self, _events.remove_callback, callback)
        super().__init__(core.create_client(options, callback))
        self._store = self._handle.store()
        self._description = f"node {node_id} of {address}"
        self._connected = False

    def __repr__(self) -> str:
        return f"<muster.CoordinationClient {self._description}{' closed' * self.closed}>"

    def __enter__(self) -> CoordinationClient:
        if not self._connected:
            self.connect()
        return self

    @property
    def store(self) -> Store:
        """The job's key-value store."""
        return Store(self._store, owner=self)

    def connect(self) -> None:
        """Waits until all ranks have connected. A `TimeoutError` lists those that are missing."""
        self._handle.connect()
        self._connected = True

    def shutdown(self) -> None:
        """Waits until all ranks have called it, unless the job is recoverable. Safe to repeat."""
        try:
            if self._connected and not self.closed:
                self._handle.shutdown()
        finally:
            self.close()

    def _close_after_error(self) -> None:
        if not self.closed:
            self._handle.disconnect()
        self.close()

    def check(self) -> None:
        """Raises the failure that `on_failure` is for, if there has been one."""
        self._handle.check()

    def barrier(
        self, name: str, timeout: Duration = 300.0, nodes: Iterable[int] | None = None
    ) -> None:
        """Waits until the ranks in `nodes`, or all ranks, have called it with this `name`.

        After `timeout` it raises a `TimeoutError` that lists the missing ranks.
        """
        self._handle.barrier(name, seconds("timeout", timeout), subset("nodes", nodes))

    def live_nodes(
        self, timeout: Duration = 300.0, nodes: Iterable[int] | None = None
    ) -> dict[int, int]:
        """Waits up to `timeout` until every live rank in `nodes`, or in the job, has asked.

        Each gets the same answer: the live ranks, each with its incarnation. An incarnation is a
        number that differs for each process that has had the rank.
        """
        return self._handle.live_nodes(seconds("timeout", timeout), subset("nodes", nodes))
