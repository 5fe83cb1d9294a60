"""A communicator's calls on arrays, which either block or go on in the background."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Generic, TypeVar

from muster._arguments import OPS, ORDERS, Duration, Op, Order, choice, flag, lengths, seconds

if TYPE_CHECKING:
    from muster import _core

_Result = TypeVar("_Result")


class Work:
    """A call in the background, from `Communicator.start`. Leave its arrays alone until it is done.

    It may be dropped: the call goes on, and a failure shows in the communicator's next call.
    """

    def __init__(self, communicator: object, handle: _core.Work) -> None:
        self._communicator = communicator  # Which would abort the call if it were collected.
        self._handle = handle

    def done(self) -> bool:
        """Returns whether the call has ended, with or without an error. It never waits."""
        return self._handle.done()

    def wait(self, timeout: Duration | None = None) -> bool:
        """Waits for the call, and raises its error. Returns False if `timeout` runs out first."""
        return self._handle.wait(seconds("timeout", timeout, optional=True))


class Calls(Generic[_Result]):
    """The calls on arrays.

    An array is contiguous and in host memory: NumPy's, torch's, or any with DLPack or the buffer
    protocol. Its shape does not matter, and one that this rank only reads may be read-only. A
    failure leaves the output unspecified.
    """

    _handle: _core.Communicator
    _wrap: Callable[[_core.Work], _Result] | None

    def allreduce(
        self, array: object, op: Op = "sum", *, order: Order = "fixed", quantized: bool = False
    ) -> _Result:
        """Reduces `array` in place, to the same bits on every rank.

        `op` is "sum", "average", "product", "min" or "max". With `order="fast"`, the bits may
        depend on which ranks share a node. `quantized` sends 8 bits for each element of a sum or
        average of float32, float16 or bfloat16.
        """
        # The usual values skip the checks, a good part of what Python adds to a short call.
        return self._handle.allreduce(
            self._wrap,
            array,
            0 if op == "sum" else choice("op", op, OPS),
            0 if order == "fixed" else choice("order", order, ORDERS),
            False if quantized is False else flag("quantized", quantized),
        )

    def reduce(self, array: object, root: int, op: Op = "sum") -> _Result:
        """Gives the root's array what `allreduce` with `op` would. The others' are only read."""
        return self._handle.reduce(self._wrap, array, root, choice("op", op, OPS))

    def reduce_scatter(self, input: object, output: object, op: Op = "sum") -> _Result:
        """Gives `output` this rank's `Communicator.chunk` of an `allreduce` with `op`."""
        return self._handle.reduce_scatter(self._wrap, input, output, choice("op", op, OPS))

    def allgather(
        self, input: object, output: object, counts: Iterable[int] | None = None
    ) -> _Result:
        """`output` gets every rank's input, by rank. `counts` has their lengths, if they differ."""
        return self._handle.allgather(self._wrap, input, output, lengths("counts", counts))

    def broadcast(self, array: object, root: int) -> _Result:
        """Every rank's array gets the root's elements."""
        return self._handle.broadcast(self._wrap, array, root)

    def gather(self, input: object, output: object, root: int) -> _Result:
        """The root's `output` gets every rank's input, by rank. The others' may be None."""
        return self._handle.gather(self._wrap, input, output, root)

    def scatter(self, input: object, output: object, root: int) -> _Result:
        """Each rank gets its part of the root's `input`. The others' may be None."""
        return self._handle.scatter(self._wrap, input, output, root)

    def all_to_all(
        self,
        input: object,
        output: object,
        input_counts: Iterable[int] | None = None,
        output_counts: Iterable[int] | None = None,
    ) -> _Result:
        """Sends part r of `input` to rank r, and receives part r of `output` from it.

        The parts lie end to end. They are of equal length, unless both `input_counts` and
        `output_counts` give their lengths.
        """
        sent = lengths("input_counts", input_counts)
        received = lengths("output_counts", output_counts)
        return self._handle.all_to_all(self._wrap, input, output, sent, received)

    def send(self, array: object, to: int) -> _Result:
        """Sends the array to rank `to`.

        It may wait until the peer receives, so ranks that send to each other use `send_receive`.
        """
        return self._handle.send(self._wrap, array, to)

    def receive(self, array: object, source: int) -> _Result:
        """Fills the array with the next message from `source`, of the same type and length."""
        return self._handle.receive(self._wrap, array, source)

    def send_receive(self, input: object, to: int, output: object, source: int) -> _Result:
        """Sends and receives at once."""
        return self._handle.send_receive(self._wrap, input, to, output, source)


class Background(Calls[Work]):
    """The calls on arrays, each of which returns a `Work` at once."""

    def __init__(self, handle: _core.Communicator, communicator: object) -> None:
        self._handle = handle
        self._wrap = functools.partial(Work, communicator)
