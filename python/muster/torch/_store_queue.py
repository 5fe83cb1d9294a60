"""A first-in, first-out queue that many processes share through the job's store."""

from __future__ import annotations

import contextlib
import time

from muster._errors import DeadlineError
from muster._store import Store

# How long an item that has its number may take to appear, and how long a wait may watch an item
# that another consumer has already taken.
_GRACE_SECONDS = 1.0
_ITEM, _SKIPPED = b"+", b"-"


class Queue:
    """The counters "pushed" and "popped", and a key for each item between them.

    A producer takes a number and then writes its item. If it dies in between, a consumer marks the
    place as skipped. If it was only slow, it finds the mark and takes another number.
    Deadlines are on the clock of `time.monotonic`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        popped = self._count("popped")  # First, so that it cannot pass the other.
        return self._count("pushed") - popped

    def _count(self, name: str) -> int:
        return int(self._store.try_get(name) or 0)

    def push(self, value: bytes) -> None:
        written = False
        while not written:
            number = self._store.add("pushed") - 1
            written, _ = self._store.compare_and_set(str(number), None, _ITEM + value)

    def wait(self, deadline: float) -> bool:
        """Returns whether there is an item by `deadline`."""
        return self._front(deadline) is not None

    def pop(self, deadline: float) -> bytes | None:
        """Returns None if there is no item by `deadline`."""
        while front := self._front(deadline):
            number, value = front
            if self._advance(number):
                self._store.delete(str(number))
                return value
        return None

    def _advance(self, number: int) -> bool:
        """Only one consumer succeeds."""
        return self._store.compare_and_set(
            "popped", str(number) if number else None, str(number + 1)
        )[0]

    def _front(self, deadline: float) -> tuple[int, bytes] | None:
        while True:
            number = self._count("popped")
            entry = self._store.try_get(str(number))
            if entry is None and number == self._count("popped"):
                promised = number < self._count("pushed")
                left = _GRACE_SECONDS if promised else deadline - time.monotonic()
                if left <= 0:
                    return None
                with contextlib.suppress(DeadlineError):
                    entry = self._store.get(str(number), min(left, _GRACE_SECONDS))
                if entry is None and promised:
                    _, entry = self._store.compare_and_set(str(number), None, _SKIPPED)
            if entry == _SKIPPED:
                self._advance(number)
            elif entry is not None:
                return number, entry.removeprefix(_ITEM)
