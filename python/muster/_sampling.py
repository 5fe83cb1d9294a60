"""The order of a data set's samples, and how far a job has come in it."""

from __future__ import annotations

import abc
import gc
import itertools
import operator
import os
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from muster._arguments import at_least, flag
from muster._errors import FailureError
from muster._seeds import mix


class _Orders(threading.local):
    """Those that this thread has made, the oldest first."""

    def __init__(self) -> None:
        self.alive: weakref.WeakValueDictionary[int, SampleOrder] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()


_orders = _Orders()


class SampleOrder(abc.ABC):
    """The epochs' samples, end to end. A seed of None stands for the job's."""

    def __init__(
        self, dataset: Sized, batch_size: int, micro_batches: int, shuffle: bool, seed: int | None
    ) -> None:
        self._size = at_least("the length of the dataset", len(dataset), 1)
        self.batch_size = at_least("batch_size", batch_size, 1)
        self.micro_batches = at_least("micro_batches", micro_batches, 1)
        self._shuffle = flag("shuffle", shuffle)
        self._seed = None if seed is None else operator.index(seed)
        self._job_seed = 0
        self._shards: int | None = None  # Once a step has read it.
        self._shards_in_length: int | None = None
        self._order: tuple[int, Any] | None = None
        self._dataset = dataset
        self._rival = 0  # Tells apart the orders that would otherwise be one.
        _orders.alive[next(_orders.numbers)] = self

    def __len__(self) -> int:
        """The steps in one epoch, rounded up."""
        # There may be no replica yet. `Positions.place` checks this.
        self._shards_in_length = self._shards or self._guess_shards()
        return -(-self._size // (self.batch_size * self.micro_batches * self._shards_in_length))

    def _guess_shards(self) -> int:
        """How many ranks of a replica get a batch of their own."""
        return int(os.environ.get("MUSTER_RANKS_PER_REPLICA", "").strip() or 1)

    @abc.abstractmethod
    def _permutation(self, seed: int) -> Any:
        """An array of `range(self._size)`, in a random order."""

    def _order_seed(self) -> int:
        if self._seed is not None:
            return self._seed
        return mix(self._job_seed, "sampler", self._rival) if self._rival else self._job_seed

    def _name(self) -> str:
        """Orders of one name have one position."""
        order = f"shuffled with seed {self._order_seed()}" if self._shuffle else "not shuffled"
        which = f", sampler {self._rival + 1} of that kind" if self._rival else ""
        return f"{self._size} samples, {order}{which}"

    def _kind(self) -> tuple[object, ...]:
        return self._size, self._shuffle, self._shuffle and self._seed

    def _batch_at(self, first: int) -> list[int]:
        """The dataset's indices of the batch that follows `first` samples."""
        found: list[int] = []
        while (missing := self.batch_size - len(found)) > 0:
            epoch, begin = divmod(first + len(found), self._size)
            end = min(begin + missing, self._size)
            found += self._epoch(epoch)[begin:end].tolist() if self._shuffle else range(begin, end)
        return found

    def _epoch(self, epoch: int) -> Any:
        seed = mix(self._order_seed(), epoch)
        if self._order is None or self._order[0] != seed:
            self._order = seed, self._permutation(seed)
        return self._order[1]


def number_rivals() -> list[SampleOrder]:
    """Every process has made the same orders before its loop, although it may read other ones.

    Two on one data set with batches of different sizes are taken for stages of one reading.
    """
    if len(_orders.alive) > 1:
        gc.collect()  # Garbage must not count, as another process may have freed it.
    orders = list(_orders.alive.values())
    readings: dict[tuple[object, ...], dict[object, int]] = {}
    twins: Counter[object] = Counter()
    for each in orders:
        data = each._dataset if isinstance(each._dataset, range) else id(each._dataset)
        twin = each._kind(), data, each.batch_size, each.micro_batches
        rivals = readings.setdefault(each._kind(), {})
        each._rival = rivals.setdefault((data, twins[twin]), len(rivals))
        twins[twin] += 1
    return orders


class Cursor(NamedTuple):
    """Step `step` began after `first` samples of an order, and so did each later one in turn."""

    step: int
    first: int
    per_step: int
    size: int
    moving: bool = True  # Otherwise the steps since have read other data.

    def at(self, step: int) -> int:
        return self.first + (step - self.step) * self.per_step * self.moving


class Positions:
    """A part of the job's state, which changes only when a step reads otherwise than the last.

    Call `begin` for each attempt, and `place` for each order that it reads. If the step counts,
    every member must `apply` the same `changes`.
    """

    def __init__(self) -> None:
        self.cursors: dict[str, Cursor] = {}  # Those of the last step that read any come first.
        self._first_orders: list[SampleOrder] | None = None
        self._start(0)

    def state_dict(self) -> dict[str, list[int]]:
        return {name: list(cursor) for name, cursor in self.cursors.items()}

    def load_state_dict(self, state: Mapping[str, list[Any]]) -> None:
        self.cursors = {name: Cursor(*fields) for name, fields in state.items()}

    def begin(self, step: int) -> None:
        if self._first_orders is None:
            self._first_orders = number_rivals()
        self._start(step)

    def _start(self, step: int) -> None:
        self._step = step
        self._read: dict[str, tuple[SampleOrder, Cursor]] = {}
        self.notes: list[str] = []  # What the user should be told, if the step counts.

    def epoch(self, step: int) -> int:
        """How many whole epochs came before `step`, which is this attempt's or the one before."""
        cursor = next(iter(self.cursors.values()), None)
        return 0 if cursor is None else cursor.at(step) // cursor.size

    def place(
        self, order: SampleOrder, job_seed: int, shards: int = 1, step: int | None = None
    ) -> int:
        """Returns how many samples of the order come before this step's, or a later `step`'s."""
        if order._shards_in_length not in (None, shards):
            raise FailureError(
                f"the sampler's length was taken as if a replica had {order._shards_in_length} "
                f"ranks with batches of their own, and it has {shards}; set "
                "MUSTER_RANKS_PER_REPLICA, and take the length after the model has been sharded"
            )
        order._shards = shards
        order._job_seed = job_seed
        if order not in (first := self._first_orders or []):  # The loop has made it.
            same = (o for o in first if o._dataset is order._dataset and o._kind() == order._kind())
            order._rival = next(same, order)._rival
        name = order._name()
        while name in self._read and self._read[name][0] is not order:
            name += "'"
        if name not in self._read:
            per_step = order.batch_size * order.micro_batches * shards
            self._read[name] = order, self._cursor(name, per_step, order._size)
        return self._read[name][1].at(self._step if step is None else step)

    def _cursor(self, name: str, per_step: int, size: int) -> Cursor:
        known = self.cursors.get(name)
        if not self.cursors:  # The steps before may have been made without Muster.
            return Cursor(0, 0, per_step, size)
        if known is None:
            epoch = self.epoch(self._step)
            self.notes.append(
                f"the job reads data that is new to it, from its start, as epoch {epoch}: {name}. "
                f"It has read {next(iter(self.cursors))}"
            )
            return Cursor(self._step, epoch * size, per_step, size)
        if known.moving and known.per_step == per_step:
            return known
        first = known.at(self._step)
        if known.per_step != per_step:
            self.notes.append(
                f"a step now has {per_step} samples, and had {known.per_step}; epoch "
                f"{first // size} goes on after its first {first % size} samples. A number of "
                "steps now covers other epochs than before, so end the loop by step.epoch"
            )
        return Cursor(self._step, first, per_step, size)

    def reads(self) -> list[tuple[str, int]]:
        """The orders that this attempt reads, and how many samples of each."""
        return [(name, cursor.per_step) for name, (_, cursor) in self._read.items()]

    def changes(self) -> dict[str, list[int]] | None:
        """The state after this step, or None if that is the same."""
        after = {name: cursor for name, (_, cursor) in self._read.items()}
        for name, cursor in self.cursors.items():
            if name not in after and cursor.moving:
                cursor = cursor._replace(step=self._step, first=cursor.at(self._step), moving=False)
            after.setdefault(name, cursor)
        if not self._read or after == self.cursors:
            return None
        return {name: list(cursor) for name, cursor in after.items()}

    def apply(self, changes: Mapping[str, list[int]] | None) -> None:
        if changes is not None:
            self.load_state_dict(changes)
