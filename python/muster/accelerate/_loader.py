"""A loader that Accelerate has prepared, which can give any rank's batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from accelerate.utils import concatenate, find_batch_size, send_to_device, synchronize_rng_states

from muster._outline import decode, encode
from muster.torch._world import loaders
from muster.torch._world.data import END, RankData
from muster.torch._world.states import States


class Batch(NamedTuple):
    data: Any
    is_last: bool
    remainder: int | None = None  # The samples of all ranks that are no padding, if that is news.


class Loader:
    """It passes for `inner`, which may also be a plain loader that the script has divided.

    Accelerate has rank 0 read a stream and send out the batches. Here each worker reads it.
    """

    def __init__(self, states: States, name: str, inner: Any) -> None:
        self.inner, self.name, self._states, self._world = inner, name, states, states.world
        self._is_whole = type(inner) is DataLoaderDispatcher
        self._is_prepared = self._is_whole or type(inner) is DataLoaderShard
        source = inner.base_dataloader if self._is_prepared else inner
        combine = self._groups if self._is_whole else lambda each: iter(each[0])
        self._group = self._is_whole and (1 if inner.split_batches else self._world.size)
        self.data = RankData(states, name, [source], combine, self._for_rank, self._group)
        self.data.before_resume = self._set_epoch
        self.first = 0  # The batches before it are skipped.
        self.drive: Callable[[Loader], Iterator[Any]] = Loader.own_batches
        self.gathers = True  # The script's loop over it makes collective calls.
        self._is_open = False
        self._read: dict[tuple[int, int], Any] = {}  # By rank and index, for a later request.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.inner.__class__

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self) -> int:
        return len(self.inner) - self.first

    def __iter__(self) -> Iterator[Any]:
        return self.drive(self)

    def skipping(self, count: int) -> Loader:
        twin = object.__new__(Loader)
        vars(twin).update(vars(self), first=count, _read={})
        return twin

    def _groups(self, sources: list[Any]) -> Iterator[list[Any]]:
        batches, count = iter(sources[0]), self._group
        while group := list(itertools.islice(batches, count)):
            if len(group) == count or not self.inner._drop_last:
                yield group

    def _for_rank(self, rank: int) -> list[Any] | None:
        own = getattr(self.inner, "dataset", None)
        whole: Any = getattr(self.inner, "whole_dataset", own)
        if whole is own or isinstance(own, IterableDatasetShard):
            return None
        twin = loaders.copy_of(self.inner.base_dataloader)
        vars(twin)["dataset"] = whole.shard(num_shards=self._world.size, index=rank)
        twin.dataset.set_epoch(self.inner.iteration)
        return [twin]

    def _set_epoch(self) -> None:
        if self._is_prepared:
            self.inner.set_epoch(getattr(self._states.record, f"{self.name} epoch"))

    def open(self, resumes: bool = False) -> None:
        """A new pass on all workers, or else the one that the job is in."""
        inner = self.inner
        if self._is_prepared and not resumes:
            if self.data.skip_missed_passes() and not inner.iteration:
                inner.iteration = getattr(self._states.record, f"{self.name} epoch") + 1
            if getattr(inner, "rng_types", None):
                synchronize_rng_states(inner.rng_types, inner.synchronized_generator)
            setattr(self._states.record, f"{self.name} epoch", inner.iteration)
            self._set_epoch()
        (self.data.resume if resumes else self.data.begin)()
        self._is_open, self._read = True, {}

    def passing(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Keeps Accelerate's books on the pass that `batches` makes."""
        if not self._is_open:
            self.open()
        self._is_open = False
        if self._is_prepared:
            self.inner.begin()
        try:
            yield from batches
            if self._is_prepared:
                self.inner.iteration += 1
        finally:
            self.data.close()
            self._read = {}
            if self._is_prepared:
                self.inner.end()

    def own_batches(self) -> Iterator[Any]:
        return self.passing(map(self.announce, self.batches(self.first)))

    def announce(self, batch: Batch) -> Any:
        """Tells Accelerate where the loop is, and returns the batch's data."""
        if self._is_prepared:
            self.inner.end_of_dataloader = batch.is_last
            if batch.remainder is not None:
                self.inner.remainder = batch.remainder
        return batch.data

    def batches(self, start: int) -> Iterator[Batch]:
        for index in itertools.count(start):
            if (batch := self.batch(index)) is None:
                return
            yield batch
            if batch.is_last:
                return

    def release(self, index: int) -> None:
        """No rank will ask for an earlier batch."""
        self._read = {key: each for key, each in self._read.items() if key[1] >= index}

    def batch(self, index: int) -> Batch | None:
        """The current rank's. As Accelerate does, it reads one more to know which is the last."""
        rank = self._world.current
        if not self._is_prepared:
            return None if (data := self.data.get(index)) is END else Batch(data, False)
        key = -1 if self._is_whole else rank
        for each in (index, index + 1):
            if (key, each) not in self._read or not self.data.has_read(each):
                self._read[key, each] = self.data.get(each)
            if self._read[key, index] is END:
                return None
        data, is_last = self._read[key, index], self._read[key, index + 1] is END
        if self._is_whole:
            if index == 0:
                self.data.draw_as_reader()
            batch = self._part(data, index, is_last)
        else:
            batch = Batch(self._read.pop((key, index)), is_last)
        device = self.inner.state.device if self._is_whole else self.inner.device
        if device is None:
            return batch
        return batch._replace(data=send_to_device(batch.data, device, self.inner._non_blocking))

    def _part(self, group: list[Any], index: int, is_last: bool) -> Batch:
        """The current rank's, as Accelerate divides a batch that rank 0 has read."""
        inner, rank, size = self.inner, self._world.current, self._world.size
        record, key = vars(self._states.record), f"{self.name} padding"

        def rows(batch: Any, start: int, count: int) -> Any:
            part = slice(start, start + count)
            return inner.slice_fn(batch, part, process_index=rank, num_processes=size)

        if index == 0 and not inner._drop_last:
            enough = -(-size // find_batch_size(group[0]))
            record[key] = encode(rows(concatenate(group[:enough]), 0, size))
        sizes = list(map(find_batch_size, group))
        remainder = sum(sizes) if is_last else None
        if len(group) == size and len(set(sizes)) == 1:
            return Batch(group[rank], is_last, remainder)
        whole, share = concatenate(group), sum(sizes) // size
        if is_last and not inner._drop_last and sum(sizes) % size:
            padding = decode(record[key]) if key in record else rows(whole, 0, size)
            whole, share = concatenate([whole, padding]), share + 1
        return Batch(rows(whole, rank * share, share), is_last, remainder)
