"""The step loop that survives failures."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from muster import _events
from muster._arguments import (
    HOSTINGS,
    OPS,
    TRANSPORTS,
    Duration,
    Hosting,
    Op,
    Transport,
    choice,
    flag,
    seconds,
    texts,
)
from muster._errors import FailureError, InvalidArgumentError, MusterError
from muster._lifetime import Resource, report_exit_status
from muster._loop_exit import LoopExit
from muster._native import core
from muster._state import Callbacks, InPlace, address_of, flatten, pinned

if TYPE_CHECKING:
    from muster import _core
    from muster._store import Value

_Attempt = TypeVar("_Attempt")


class Step:
    """One attempt at one step. It must end in exactly one of `commit`, `skip` and `veto`."""

    def __init__(
        self,
        replica: Replica,
        number: int,
        members: int,
        member_index: int,
        active_members: int,
        quorum: int,
    ) -> None:
        self._replica = replica
        self._number = number
        self._members = members
        self._member_index = member_index
        self._active_members = active_members
        self._quorum = quorum
        self._open = True
        self._applied = False

    def __repr__(self) -> str:
        return (
            f"<muster.Step {self._number}, member {self._member_index} of {self._members}"
            f"{'' if self._open else ', ended'}>"
        )

    @property
    def number(self) -> int:
        """Counts from zero. A step that does not commit comes again with the same number."""
        return self._number

    @property
    def members(self) -> int:
        """How many replicas take part in this attempt, hot spares included."""
        return self._members

    @property
    def member_index(self) -> int:
        """This replica's position among them."""
        return self._member_index

    @property
    def active_members(self) -> int:
        """How many of the first members share the work. The rest are hot spares."""
        return self._active_members

    @property
    def spare(self) -> bool:
        """A spare's `share` is empty, but it makes the same calls and updates as the others."""
        return self._member_index >= self._active_members

    @property
    def quorum(self) -> int:
        """The same on every member, and new whenever the members have linked up anew."""
        return self._quorum

    @property
    def failed(self) -> bool:
        """Whether a call has failed, so that this attempt cannot commit."""
        return self._handle("failed").failed()

    def share(self, count: int) -> range:
        """This member's part of `range(count)`. The members' parts cover it exactly once."""
        return range(*self._handle("share").share(count))

    def allreduce(self, array: object, op: Op = "sum", *, quantized: bool = False) -> None:
        """As `Communicator.allreduce`, over the members. A peer's failure shows in `commit`."""
        self._handle("allreduce").allreduce(
            array, choice("op", op, OPS), flag("quantized", quantized)
        )

    def start_allreduce(self, array: object, op: Op = "sum", *, quantized: bool = False) -> None:
        """The same, in the background. The array is in use until `wait` or the step's end."""
        self._handle("start_allreduce").start_allreduce(
            pinned(array), choice("op", op, OPS), flag("quantized", quantized)
        )

    def wait(self) -> None:
        """For the reductions that were started."""
        self._handle("wait").wait()

    def allgather_bytes(self, data: Value) -> list[bytes]:
        """Every member's bytes, by position. After a failure the list is empty."""
        return self._handle("allgather_bytes").allgather_bytes(data)

    def commit(self) -> bool:
        """True: every member's results are whole, so apply the update now.

        False: leave the state alone. The step comes again, unless a member skipped it.
        """
        self._applied = self._end("commit").commit()
        return self._applied

    def skip(self) -> None:
        """Moves on without an update, on every member: for a batch that gave NaN."""
        self._end("skip").skip()

    def veto(self, reason: str) -> None:
        """Has every member redo the step. Five in a row fail the job, with the last reason."""
        self._end("veto").veto(str(reason))

    def stop(self) -> None:
        """Ends the job for every member after this step, as if it were the last.

        Call it before or after the commit, on one member or on all. It has no effect if the
        attempt is redone.
        """
        self._replica._handle.stop()

    def _handle(self, call: str) -> _core.Replica:
        if not self._open:
            raise FailureError(f"{call}() was called after step {self._number} had ended")
        return self._replica._handle

    def _end(self, call: str) -> _core.Replica:
        handle = self._handle(call)
        self._replica._in_place.check()
        self._open = False
        return handle


class Steps(Generic[_Attempt]):
    """The attempts of a replica. Each `for` loop gets its own iterator, which a `break` ends."""

    def __init__(self, attempts: Callable[[], Iterator[_Attempt]]) -> None:
        self._attempts = attempts
        self._by_hand = attempts()

    def __iter__(self) -> Iterator[_Attempt]:
        return self._attempts()

    def __next__(self) -> _Attempt:
        return next(self._by_hand)


class Replica(Resource["_core.Replica"]):
    """One copy of the training state, which stays equal to the others while processes die.

    `state` is all that a step changes and later steps depend on. It may change only after a
    `Step.commit` that returned True. It is one of:

    - a dict of arrays, perhaps nested, which are healed in place;
    - a pair of callbacks `(save, load)`, for a state whose parts come and go. `save()` returns
      arrays and plain values in dicts, lists and tuples, and `load(state)` gets a copy of that.
      With `in_place`, the arrays that `save()` returned are overwritten where they fit, so that
      healing needs no memory for a copy.

    `buffers` are the arrays that the forward pass changes, such as BatchNorm's statistics: names
    from `state`, or a dict of further arrays. They are put back when a step does not commit, and
    are made equal on all members when it does.

    With a `checkpoint_dir` that all replicas share, the loop resumes from its newest whole
    checkpoint. One is written every `checkpoint_every` steps or `checkpoint_interval` seconds.
    Without it, `muster run` provides a folder for the one run.

    What is not given comes from the process's `Job` if it has one, and else from the launcher. With
    neither, the replica trains alone.
    """

    _exit_order = 1

    def __init__(
        self,
        state: Mapping[str, object] | tuple[Callable[[], object], Callable[[Any], object]],
        *,
        buffers: Mapping[str, object] | Iterable[str] = (),
        coordinator: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        token: str | None = None,
        transport: Transport = "auto",
        initial_step: int = 0,
        hash_interval: int = 100,
        connect_timeout: Duration = 300.0,
        collective_timeout: Duration = 300.0,
        quorum_timeout: Duration = 1800.0,
        coordinator_timeout: Duration = 30.0,
        shutdown_timeout: Duration = 300.0,
        hosting: Hosting = "auto",
        bind_address: str | None = None,
        in_place: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        checkpoint_interval: Duration = 60.0,
        checkpoints_kept: int = 3,
        ranks_per_replica: int | None = None,
        leave_on_sigterm: bool = True,
        leave_timeout: Duration = 120.0,
    ) -> None:
        arrays: dict[str, object] = {}
        self._callbacks: Callbacks | None = None
        if isinstance(state, Mapping):
            arrays = flatten(state, "state")
        elif isinstance(state, tuple | list) and len(state) == 2 and all(map(callable, state)):
            self._callbacks = Callbacks(state[0], state[1], flag("in_place", in_place))
        else:
            raise TypeError("state must be a dict of arrays, or a pair of callbacks (save, load)")
        changing = _take_buffers(buffers, arrays)
        self._in_place = InPlace(*(tree for tree in (state, buffers) if isinstance(tree, Mapping)))
        arrays, changing = (
            {name: pinned(each) for name, each in part.items()} for part in (arrays, changing)
        )
        options = {
            "coordinator": coordinator,
            "rank": rank,
            "world_size": world_size,
            "token": token,
            "transport": choice("transport", transport, TRANSPORTS),
            "initial_step": initial_step,
            "hash_interval": hash_interval,
            "connect_timeout": seconds("connect_timeout", connect_timeout),
            "collective_timeout": seconds("collective_timeout", collective_timeout),
            "quorum_timeout": seconds("quorum_timeout", quorum_timeout),
            "coordinator_timeout": seconds("coordinator_timeout", coordinator_timeout),
            "shutdown_timeout": seconds("shutdown_timeout", shutdown_timeout),
            "hosting": choice("hosting", hosting, HOSTINGS),
            "bind_address": bind_address,
            "in_place": flag("in_place", in_place),
            "checkpoint_dir": None if checkpoint_dir is None else os.fspath(checkpoint_dir),
            "checkpoint_every": checkpoint_every,
            "checkpoint_interval": seconds("checkpoint_interval", checkpoint_interval),
            "runtime_handles_sigint": signal.getsignal(signal.SIGINT) is signal.default_int_handler,
            "checkpoints_kept": checkpoints_kept,
            "ranks_per_replica": ranks_per_replica,
            "leave_on_sigterm": flag("leave_on_sigterm", leave_on_sigterm),
            "leave_timeout": seconds("leave_timeout", leave_timeout),
        }
        report_exit_status()
        _events.start()
        super().__init__(core.create_replica(arrays, changing, self._callbacks, options))
        self._rank = self._handle.rank
        self._world_size = self._handle.world_size
        self._ranks_per_replica = self._handle.ranks_per_replica
        self._left = False
        self._finished = False
        self._loop: LoopExit | None = None  # While one is under way.

    def __repr__(self) -> str:
        return f"<muster.Replica rank {self._rank} of {self._world_size}{' closed' * self.closed}>"

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def ranks_per_replica(self) -> int:
        """So many consecutive ranks make one replica, and each has a shard of its state."""
        return self._ranks_per_replica

    @property
    def shard(self) -> int:
        """This rank's position in its replica."""
        return self._rank % self._ranks_per_replica

    def steps(self, total: int) -> Steps[Step]:
        """Yields attempts until `total` steps are done, joining and healing as needed.

        When the loop ends normally, the state is the job's final one, in a restarted worker too.
        A `break` by all members ends the job there. One member's, or an exception, drops out.
        """
        return Steps(lambda: self._attempts(total))

    def _attempts(self, total: int) -> Generator[Step, None, None]:
        if self._finished:
            raise FailureError(
                "this replica's loop has ended; steps(total) counts the whole job's steps"
            )
        loop = self._loop = LoopExit()
        step = None
        try:
            if self._callbacks:
                self._callbacks.save()  # A fault in it should show now, not at the first heal.
            while not self._left:
                self._in_place.check()
                if not (attempt := self._handle.next(total)):
                    self._finished = True
                    break
                step = Step(self, *attempt)
                yield step
                if step._open and not self._left:
                    raise FailureError(
                        f"step {step.number} was not ended: call commit(), skip() or veto() on "
                        "every attempt"
                    )
        except GeneratorExit:
            self._end_loop(
                loop.is_break(step is not None and step.number + 1 == total and step._applied)
            )
            raise
        except MusterError as error:
            # The program may have changed the state, so nobody may heal from it or save it.
            if not self._left:
                with contextlib.suppress(MusterError):
                    self._handle.abandon(str(error))
            raise
        except BaseException:
            self._end_loop(by_break=False)
            raise
        finally:
            self._loop = None

    def _end_loop(self, by_break: bool) -> None:
        if self._loop is None or self._left or self.closed:
            return
        self._loop = None
        try:
            self._undo_attempt()
            self._in_place.check()
            if by_break:
                self._handle.break_loop()
            else:
                self._handle.fail("the program left its step loop")
        except Exception as error:
            # Python lets nothing be raised from here, in a loop that is being left.
            _events.logger.error("rank %d could not end its loop: %s", self._rank, error)
            with contextlib.suppress(MusterError):
                self._handle.abandon(str(error))

    def _undo_attempt(self) -> None:
        """Puts back what a step that is still open has changed."""

    def leave(self) -> bool:
        """Leaves a job that goes on, and ends the loop. Call it once the last update is applied.

        Returns whether another replica has the job's state. If not, save it if it matters.
        """
        self._in_place.check()
        self._left = True
        return self._handle.leave()

    def leave_after_step(self) -> None:
        """Has the loop raise `Left` once its next step has ended, so that no member redoes one.

        Safe on any thread, and in a signal handler.
        """
        self._handle.leave_after_step()

    def close(self) -> None:
        """Frees the sockets and threads. In the loop, it counts as a `break`. Safe to repeat."""
        self._end_loop(by_break=True)
        super().close()

    def _close_after_error(self) -> None:
        self._end_loop(by_break=False)
        self._handle.close_at_once()

    def _before_exit(self, crashed: bool) -> None:
        self._end_loop(not crashed and self._loop is not None and self._loop.script_has_ended())


def _take_buffers(
    buffers: Mapping[str, object] | Iterable[str], state: dict[str, object]
) -> dict[str, object]:
    """The arrays that `buffers` means, which are taken out of `state`."""
    if isinstance(buffers, Mapping):
        arrays = flatten(buffers, "buffers")
        for name, array in arrays.items():
            if name in state and address_of(state[name]) == address_of(array):
                del state[name]
        return arrays
    names = dict.fromkeys(texts("buffers", buffers))
    if missing := [name for name in names if name not in state]:
        raise InvalidArgumentError(
            f"buffers names {missing[0]!r}, which is not an array of state; to give further "
            "arrays, make buffers a dict"
        )
    return {name: state.pop(name) for name in names}
