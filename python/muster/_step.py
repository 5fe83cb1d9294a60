"""One attempt at one training step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from muster._arguments import OPS, ORDERS, Op, Order, choice, flag
from muster._arrays import pinned
from muster._errors import FailureError
from muster._outline import encode
from muster._shared_work import Visit, visit_items

if TYPE_CHECKING:
    from muster import _core
    from muster._replica import Replica
    from muster._store import Value


def _options(op: Op, order: Order, quantized: bool) -> tuple[int, int, bool]:
    return choice("op", op, OPS), choice("order", order, ORDERS), flag("quantized", quantized)


class _NoLinks:
    def allreduce(self, *_: object) -> None:
        pass

    start_allreduce = allreduce

    def allgather_bytes(self, _: object) -> list[bytes]:
        return []


class Step:
    """One attempt at one training step, which `Replica.steps` yields.

    The program must end each attempt with exactly one of `commit`, `skip` and `veto`.
    """

    def __init__(self, replica: Replica, attempt: _core._Attempt) -> None:
        self._replica = replica
        self._enter(attempt)
        self._open = True
        self._applied = False
        self._is_skipped = False  # A member has said so, and will make no further call.
        self._has_begun = False  # The program has used the members, so they must stay.

    def _enter(self, attempt: _core._Attempt) -> None:
        self._number, self._members, self._member_index, self._active_members = attempt[:4]
        self._quorum, self._spare, self._learner, self._leads = attempt[4:8]
        self._starts_quorum, self._resumed, self._serves_state = attempt[8:11]
        self._has_learners = attempt[11]

    def __repr__(self) -> str:
        return (
            f"<muster.Step {self._number}, member {self._member_index} of {self._members}"
            f"{'' if self._open else ', ended'}>"
        )

    @property
    def number(self) -> int:
        """The step's number, from zero. A step that is redone has the same number again."""
        return self._number

    @property
    def members(self) -> int:
        """How many replicas take part in this attempt, hot spares included."""
        return self._members

    @property
    def member_index(self) -> int:
        """This replica's position among the members, from zero. It can change between steps."""
        return self._member_index

    @property
    def active_members(self) -> int:
        """How many members share the work. They come first, and the rest are hot spares."""
        return self._active_members

    @property
    def spare(self) -> bool:
        """Whether this is a hot spare or a learner with an empty `share`, who makes every call."""
        return self._spare

    @property
    def learner(self) -> bool:
        """Whether this process is new, and runs the step beside the members without being one.

        Its calls get the members' results. Its first attempt has one micro-batch and does not
        commit, and later ones have none. `members` leaves it out, and its `member_index` is not 0.
        """
        return self._learner

    @property
    def quorum(self) -> int:
        """The quorum's id. All members see the same one, and it changes whenever they reconnect."""
        return self._quorum

    @property
    def failed(self) -> bool:
        """Whether this attempt cannot commit: true as soon as a member is known to be gone."""
        return self._handle("failed").failed() or self._is_skipped

    @property
    def _call_failed(self) -> bool:
        """The result of a call that has succeeded holds, whoever has gone since."""
        return self._handle("failed").call_failed() or self._is_skipped

    def share(self, count: int) -> range:
        """Returns this member's part of `range(count)`. The parts cover it exactly once.

        They are equal, unless the replica has `shares_by_speed=True`, and any may be empty.
        """
        return self._share(count, self._replica._shares_by_speed is True)

    def _share(self, count: int, by_speed: bool = True) -> range:
        """Only a loop that weights each member's result by its share may have them by speed."""
        self._has_begun = True
        return range(*self._handle("share").share(count, by_speed))

    def allreduce(
        self, array: object, op: Op = "sum", *, order: Order = "fixed", quantized: bool = False
    ) -> None:
        """Reduces `array` in place over the members.

        `op`, `order` and `quantized` are as in `Communicator.allreduce`. If a peer fails, this call
        does not raise: the array's contents are unspecified, and `commit` returns False.
        """
        self._use("allreduce").allreduce(array, *_options(op, order, quantized))

    def start_allreduce(
        self, array: object, op: Op = "sum", *, order: Order = "fixed", quantized: bool = False
    ) -> None:
        """Starts an `allreduce`, with the same `op`, `order` and `quantized`, in the background.

        Leave the array alone until `wait` returns or the step ends.
        """
        self._use("start_allreduce").start_allreduce(pinned(array), *_options(op, order, quantized))

    def wait(self) -> None:
        """Waits for the reductions that `start_allreduce` started."""
        self._handle("wait").wait()

    def allgather_bytes(self, data: Value) -> list[bytes]:
        """Returns every member's bytes, by `member_index`. After a failure the list is empty."""
        self._replica._kept.note_gather(self)
        return self._use("allgather_bytes").allgather_bytes(data)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Returns `function(item)` for each item, in order. The members share the calls.

        Call it on every member, at the start of the step, as for an evaluation. If a member dies,
        the others take over its items before the call returns. A result may hold arrays and plain
        values, in dicts, lists and tuples.
        """
        return self._map("map", function, visit_items(items))

    def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Has one member call `function(*args, **kwargs)`, as for logging and saving.

        Call it on every member, before the commit. If that member dies first, another makes the
        call, and a step that is redone does not repeat it. Every member gets the result, if `map`
        could return it. Otherwise they get None, as they do if the step is about to be redone.
        """

        def call(_: None) -> object:
            result = function(*args, **kwargs)
            with contextlib.suppress(TypeError):
                encode(result)
                return result
            return None

        self._before_commit("once")
        name = f"step.once({getattr(function, '__name__', '...')})"
        results = self._replica._shared.run(self, name, call, visit_items([None]))
        return results and results[0]

    def _map(self, call: str, function: Callable[[Any], Any], visit: Visit) -> list[Any]:
        self._before_commit(call)
        if self._has_begun:
            raise FailureError(
                f"{call}() must come first in a step, before its micro-batches and reductions"
            )
        shared = self._replica._shared
        results = shared.run(self, f"step.{call}()", function, visit)
        return shared.finish_alone(function, visit) if results is None else results

    def _before_commit(self, call: str) -> None:
        if not self._open:
            raise FailureError(
                f"{call}() was called after step {self._number} had ended, when a death could not "
                "be made up for; call it before the commit, or at the start of the next step"
            )

    def commit(self) -> bool:
        """Votes for the step, and returns whether it committed.

        If it returns True, apply the update now. If it returns False, leave the state alone: the
        loop yields the same step again, unless a member skipped it.
        """
        if reason := self._replica._kept.veto_reason(self):
            self._end("commit").veto(reason)
            return False
        self._applied = self._end("commit").commit()
        return self._applied

    def skip(self) -> None:
        """Has every member go to the next step with no update, as for a batch that gave NaN."""
        self._end("skip").skip()

    def veto(self, reason: str) -> None:
        """Has every member redo the step. Five vetoes in a row fail the job, and show `reason`."""
        if not self._call_failed:
            self._replica._kept.vetoed = self._number
        self._end("veto").veto(str(reason))

    def stop(self) -> None:
        """Makes this step the last one, for every member.

        Call it before or after the commit, on one member or on all. It has no effect if the attempt
        is redone.
        """
        self._replica._handle.stop()

    def _handle(self, call: str) -> _core.Replica:
        if not self._open:
            raise FailureError(f"{call}() was called after step {self._number} had ended")
        return self._replica._handle

    def _use(self, call: str) -> _core.Replica | _NoLinks:
        self._has_begun = True
        handle = self._handle(call)
        return _NoLinks() if self._is_skipped else handle

    def _end(self, call: str) -> _core.Replica:
        handle = self._handle(call)
        self._replica._in_place.check()
        self._open = False
        return handle
