"""Work that the members share, and whose results all get: evaluation, logging and saving."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from muster._errors import FailureError
from muster._outline import decode, encode

if TYPE_CHECKING:
    from muster._step import Step

# Calls `run(index, item)` for the items that `is_own(index)`. Returns how many there are in all,
# and a checksum that tells whether all members have the same ones.
Visit = Callable[[Callable[[int], bool], Callable[[int, Any], None]], tuple[int, int]]


def visit_items(items: Iterable[Any]) -> Visit:
    """Of a sequence, a member fetches only its own items."""
    if isinstance(items, Iterator):  # After a failure, the items are needed again.
        items = list(items)

    def visit(is_own: Callable[[int], bool], run: Callable[[int, Any], None]) -> tuple[int, int]:
        if isinstance(items, Sequence):
            for index in filter(is_own, range(len(items))):
                run(index, items[index])
            return len(items), 0
        count = 0
        for count, item in enumerate(items, 1):
            if is_own(count - 1):
                run(count - 1, item)
        return count, 0

    return visit


def exchange(step: Step, purpose: str, message: object) -> list[Any] | None:
    """Every member's message, by position. None if the attempt has failed."""
    if step._call_failed:
        return None
    parts = step._handle(purpose).allgather_bytes(purpose.encode() + b"\0" + encode(message))
    if step._call_failed:
        return None
    split = [part.partition(b"\0") for part in parts]
    if any(theirs != purpose.encode() for theirs, _, _ in split):
        raise FailureError(
            f"in step {step.number}, this member is at {purpose} and another is not; every member "
            "must make the same calls"
        )
    return [decode(data) for _, _, data in split]


class SharedWork:
    """Keeps one step's results through its attempts, so that none is worked out twice."""

    def __init__(self) -> None:
        self._number = -1
        self._results: dict[str, dict[int, bytes]] = {}  # By call, and then by item.
        self._finished: set[str] = set()

    def begin(self, step: Step) -> None:
        if step.number != self._number:
            self._results, self._finished = {}, set()
        # A learner's next attempt must make the calls that the members made.
        self._number = -1 if step.learner else step.number
        self._calls = 0
        self._in_sync = False
        self._veto_reason: str | None = None  # A member that raised would leave the others wrong.

    def run(
        self, step: Step, name: str, function: Callable[[Any], object], visit: Visit
    ) -> list[Any] | None:
        """After a failure, this goes on in the next quorum. None if the attempt is too far on."""
        self._calls += 1
        self._call = call = f"{name}, its shared call {self._calls}"
        while not self._try(step, call, function, visit):
            is_too_far = step._has_begun or step.learner
            if is_too_far or not (self._veto_reason or step._replica._can_serve_state()):
                return None
            step._replica._rejoin(step, self._veto_reason)
            self._in_sync, self._veto_reason = False, None
        return [decode(result) for _, result in sorted(self._results[call].items())]

    def resume(self, step: Step) -> None:
        """For an attempt that goes on in a new quorum, in which others may start from the top."""
        self._in_sync = False
        if self._calls:
            self._sync(step)

    def finish_alone(self, function: Callable[[Any], object], visit: Visit) -> list[Any]:
        """The last call's results, in an attempt that has failed."""
        results = dict(self._results.get(self._call, {}))
        visit(
            lambda index: index not in results,
            lambda index, item: results.update({index: encode(function(item))}),
        )
        return [decode(result) for _, result in sorted(results.items())]

    def _exchange(self, step: Step, purpose: str, message: object) -> list[Any] | None:
        # The ranks of a replica must go on alike, although only some may have seen a failure.
        messages = exchange(step, purpose, message)
        return messages if step._replica._on_all_shards(messages is not None) else None

    def _sync(self, step: Step) -> bool:
        """Spreads what members have from earlier attempts, so all skip the same calls."""
        own = self._results, sorted(self._finished)
        if (messages := self._exchange(step, "step.map() or step.once()", own)) is None:
            return False
        for results, finished in messages:
            for call, some in results.items():
                self._results.setdefault(call, {}).update(some)
            self._finished.update(finished)
        self._in_sync = True
        return True

    def _try(self, step: Step, call: str, function: Callable[[Any], object], visit: Visit) -> bool:
        if not (self._in_sync or self._sync(step)):
            return False
        if call in self._finished:
            return True
        # What a failed attempt has computed must be neither logged nor saved.
        if not step._replica._on_all_shards(not step._call_failed):
            return False
        results = self._results.setdefault(call, {})
        new: dict[int, bytes] = {}

        def is_own(index: int) -> bool:
            is_turn = index % step.active_members == step.member_index and not step.learner
            return is_turn and index not in results

        def run(index: int, item: Any) -> None:
            results[index] = new[index] = encode(function(item))
            step._replica._note_progress()

        items = visit(is_own, run)
        if (messages := self._exchange(step, call, (items, new))) is None:
            return False
        if any(their_items != items for their_items, _ in messages):
            results.clear()
            self._veto_reason = (
                f"the members have different items for {call}; give each of them all the items, in "
                "the same order, and no DistributedSampler"
            )
            return False
        for _, theirs in messages:
            results.update(theirs)
        self._finished.add(call)
        return True
