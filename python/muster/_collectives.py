"""Collectives among a fixed set of ranks, and the sum that does not depend on order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from muster import _events
from muster._arguments import (
    ALGORITHMS,
    TRANSPORTS,
    Algorithm,
    Duration,
    Transport,
    choice,
    seconds,
    texts,
)
from muster._calls import Background, Calls, Work
from muster._errors import InvalidArgumentError
from muster._lifetime import Resource
from muster._native import core

if TYPE_CHECKING:
    from muster import _core
    from muster._store import Value


class Listener(Resource["_core.Listener"]):
    """The TCP port on which a rank's peers reach it, for `Communicator.connect`.

    Port zero takes a free one. A host of "0.0.0.0" or "::" needs an `advertised_host`.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        advertised_host: str | None = None,
        advertised_port: int | None = None,
    ) -> None:
        options = {
            "host": host,
            "port": port,
            "advertised_host": advertised_host,
            "advertised_port": advertised_port,
        }
        super().__init__(core.bind({"listener": options}))
        self._address = self._handle.address

    def __repr__(self) -> str:
        return f"<muster.Listener {self._address}{' closed' * self.closed}>"

    @property
    def address(self) -> str:
        """The "host:port" to hand to the peers."""
        return self._address


_CallState = Literal["running"] | Literal["completed"] | Literal["failed"]
_CALL_STATES: tuple[_CallState, ...] = ("running", "completed", "failed")


class CallRecord(NamedTuple):
    """An entry of the flight recorder. `began` is on the clock of `time.time`."""

    call: str
    algorithm: Algorithm
    began: float
    state: _CallState


class Communicator(Resource["_core.Communicator"], Calls[None]):
    """Deterministic collectives, from `Job.communicator` or `Communicator.connect`.

    Every rank must make the same calls in the same order, one at a time. The first failure sticks,
    and every other rank fails with it; the exception's `rank` is the one at fault.
    """

    def __init__(self, handle: _core.Communicator, timeout: float) -> None:
        super().__init__(handle)
        self._wrap = None
        self._rank = handle.rank
        self._world_size = handle.world_size
        self._timeout = timeout

    @classmethod
    def connect(
        cls,
        listener: Listener | None,
        rank: int,
        addresses: Iterable[str],
        *,
        token: str = "",
        timeout: Duration = 300.0,
        transport: Transport = "auto",
        generation: int = 0,
        connections: int | None = None,
        algorithm: Algorithm = "auto",
    ) -> Communicator:
        """Links up with no coordinator, given every rank's `Listener.address` in order.

        `token` is the job's secret. `generation` tells apart communicators that share listeners.
        `connections` carry each TCP link's data, and `algorithm` serves every call that it can.
        """
        limit = seconds("timeout", timeout)
        options = {
            "rank": rank,
            "addresses": texts("addresses", addresses),
            "token": token,
            "timeout": limit,
            "transport": choice("transport", transport, TRANSPORTS),
            "generation": generation,
            "connections": connections,
            "algorithm": choice("algorithm", algorithm, ALGORITHMS),
        }
        _events.start()
        return cls(core.connect(listener._handle if listener else None, options), limit)

    def __repr__(self) -> str:
        state = " closed" * self.closed
        return f"<muster.Communicator rank {self._rank} of {self._world_size}{state}>"

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def timeout(self) -> float:
        """For how many seconds a peer may be inactive. It can be set."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: Duration) -> None:
        if (limit := seconds("timeout", timeout)) == 0:
            raise InvalidArgumentError("timeout must be above zero")
        self._handle.set_timeout(limit)
        self._timeout = limit

    def transport_to(self, peer: int) -> Literal["tcp", "shm"]:
        """The kind of the link to another rank."""
        if not (number := self._handle.transport_to(peer)):
            raise InvalidArgumentError(f"{peer} is not another rank of {self!r}")
        return "tcp" if number == TRANSPORTS["tcp"] else "shm"

    @property
    def start(self) -> Calls[Work]:
        """The calls on arrays, made in the background: `work = comm.start.allreduce(array)`.

        They run in the order in which they were started, and a blocking call waits for them first.
        """
        return Background(self._handle, self)

    def chunk(self, count: int, rank: int | None = None) -> slice:
        """The elements that a `reduce_scatter` of `count` gives to `rank`, or else to this one."""
        rank = self._rank if rank is None else rank
        if count < 0 or not 0 <= rank < self._world_size:
            raise InvalidArgumentError(f"{self!r} has no chunk {rank} of {count} elements")
        return slice(*core.chunk_of(count, self._world_size, rank))

    def allgather_bytes(self, data: Value) -> list[bytes]:
        """Every rank's bytes, by rank. Their lengths may differ."""
        return self._handle.allgather_bytes(data)

    def barrier(self) -> None:
        """Waits until every rank has called it."""
        self._handle.barrier()

    def split(self, color: int, key: int = 0) -> Communicator:
        """A communicator of the ranks that give the same `color`, in order of `key`, then rank."""
        return Communicator(self._handle.split(color, key), self._timeout)

    def recent_calls(self) -> list[CallRecord]:
        """From any thread: this rank's last calls, the oldest first."""
        return [
            CallRecord(call, algorithm, began, _CALL_STATES[state])
            for call, algorithm, began, state in self._handle.recent_calls()
        ]

    def abort(self, reason: str = "the program aborted the communicator") -> None:
        """From any thread: the pending call and all later ones fail, on every rank."""
        self._handle.abort(reason)


class ExactSum:
    """A sum of float32 arrays whose bits do not depend on order, or on which rank added what.

    Each value is rounded once to a multiple of 2**-fraction_bits, and added as an integer.
    `max_terms` is the most values that all ranks together add to one element between clears.
    """

    def __init__(self, size: int, max_terms: int, fraction_bits: int = 32) -> None:
        self._sum = core.create_exact_sum(
            {"size": size, "max_terms": max_terms, "fraction_bits": fraction_bits}
        )
        self._array = self._sum.view().cast("q")

    def __repr__(self) -> str:
        return f"<muster.ExactSum of {len(self)} elements, each term below {self.limit:g}>"

    def __len__(self) -> int:
        return len(self._array)

    @property
    def array(self) -> memoryview:
        """The integers, to be given to `allreduce`."""
        return self._array

    @property
    def limit(self) -> float:
        """`add` takes magnitudes below this."""
        return self._sum.limit

    def add(self, values: object, offset: int = 0) -> None:
        """Adds `values` to the elements from `offset` on.

        A value that is not finite or not below `limit` raises `OutOfRangeError`, and nothing is
        added.
        """
        self._sum.add(values, offset)

    def read(self, out: object, offset: int = 0) -> None:
        """Fills a float32 array with the elements from `offset` on."""
        self._sum.read(out, offset)

    def clear(self) -> None:
        """Sets every element to zero."""
        self._sum.clear()
