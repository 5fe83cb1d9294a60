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

    Args:
        host: The address to listen on. `"0.0.0.0"` and `"::"` need an `advertised_host`.
        port: The port to listen on. Zero takes a free one.
        advertised_host: The host name or address that peers dial, if it is not `host`.
        advertised_port: The port that peers dial, if it is not `port`.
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
    """An entry of the flight recorder, which `Communicator.recent_calls` returns.

    Attributes:
        call: A description of the call.
        algorithm: The algorithm that ran it.
        began: When it began, on the clock of `time.time`.
        state: `"running"`, `"completed"` or `"failed"`.
    """

    call: str
    algorithm: Algorithm | Literal["shared"]
    began: float
    state: _CallState


class Communicator(Resource["_core.Communicator"], Calls[None]):
    """Deterministic collectives, from `Job.communicator` or `Communicator.connect`.

    Every rank must make the same calls in the same order, one at a time. After one failure, every
    later call fails on every rank, and the exception's `rank` is the rank at fault.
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
        """A class method that connects the ranks to each other without a coordinator.

        Args:
            listener: This rank's `Listener`.
            rank: This rank's position in `addresses`.
            addresses: Every rank's `Listener.address`, in order.
            token: The job's secret. The default is `MUSTER_TOKEN`, or the user's own.
            timeout: How long a peer may be inactive, also while connecting.
            transport: `"tcp"`, `"shm"` or `"auto"`, which follows `MUSTER_TRANSPORT` and otherwise
                uses shared memory within a node.
            generation: A number that tells apart communicators that share listeners.
            connections: How many connections carry each TCP link's data. The default is
                `MUSTER_CONNECTIONS`, or else 1.
            algorithm: The algorithm for every call that it can run. `"auto"` chooses for each call.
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
        """This process's number in the communicator."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the communicator."""
        return self._world_size

    @property
    def timeout(self) -> float:
        """How many seconds a peer may be inactive. The program may set it."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: Duration) -> None:
        if (limit := seconds("timeout", timeout)) == 0:
            raise InvalidArgumentError("timeout must be above zero")
        self._handle.set_timeout(limit)
        self._timeout = limit

    def transport_to(self, peer: int) -> Literal["tcp", "shm"]:
        """Returns the kind of the link to another rank: `"tcp"` or `"shm"`."""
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
        """Returns the slice of `count` elements that `reduce_scatter` gives `rank`, or this one."""
        rank = self._rank if rank is None else rank
        if count < 0 or not 0 <= rank < self._world_size:
            raise InvalidArgumentError(f"{self!r} has no chunk {rank} of {count} elements")
        return slice(*core.chunk_of(count, self._world_size, rank))

    def allgather_bytes(self, data: Value) -> list[bytes]:
        """Returns every rank's bytes, by rank. Their lengths may differ."""
        return self._handle.allgather_bytes(data)

    def barrier(self) -> None:
        """Waits until every rank has called it."""
        self._handle.barrier()

    def split(self, color: int, key: int = 0) -> Communicator:
        """Returns a communicator of the ranks with this `color`, ordered by `key`, then rank."""
        return Communicator(self._handle.split(color, key), self._timeout)

    def recent_calls(self) -> list[CallRecord]:
        """Returns this rank's last calls, the oldest first. Any thread may call it."""
        return [
            CallRecord(call, algorithm, began, _CALL_STATES[state])
            for call, algorithm, began, state in self._handle.recent_calls()
        ]

    def abort(self, reason: str = "the program aborted the communicator") -> None:
        """Fails the pending call and all later ones, on every rank, with `reason`. Thread-safe."""
        self._handle.abort(reason)


class ExactSum:
    """A sum of float32 arrays whose bits do not depend on order, or on which rank added what.

    Args:
        size: The number of elements.
        max_terms: The most values that all ranks together add to one element between two clears.
        fraction_bits: Each value is rounded once to a multiple of `2**-fraction_bits`, and added as
            an integer.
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
