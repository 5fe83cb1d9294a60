"""Reads one data shard of a stream, from any position in it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from muster import _events
from muster._errors import FailureError
from muster._outline import decode, encode
from muster._seeds import host_preserved, mix, seed_host
from muster.torch import _workers
from muster.torch._batches import checksum, copy_of, for_epoch
from muster.torch._stream import Source, unchanged

_TELLING_SAMPLES = 8
_FAR_SAMPLES = 1000  # Opening a data set anew costs about as much.
_PROGRESS_SECONDS = 1.0
_SLOW_REPLAY_SECONDS = 5.0


class Mark(NamedTuple):
    """A point at which the data set has given its `state_dict`."""

    read: int = 0
    checksum: int = 0
    state: bytes | None = None


class Position(NamedTuple):
    """After `read` samples. The checksum is of them all, so it proves a way back to here."""

    read: int = 0
    checksum: int = 0
    mark: Mark = Mark()
    ended: bool = False


class Batch(NamedTuple):
    data: Any
    end: Position


class Plan(NamedTuple):
    """What fixes a shard's samples, and this rank's part of each batch."""

    seed: int
    epoch: int
    shard: int
    shuffle: int = 0
    rank: int = 0
    ranks: int = 1


def _state_of(holders: list[Any]) -> bytes | None:
    states = [each.state_dict() if hasattr(each, "load_state_dict") else None for each in holders]
    with contextlib.suppress(TypeError):  # Reading up to a position needs no state.
        return encode(states) if any(each is not None for each in states) else None
    return None


class _Batches(IterableDataset[Any]):
    """Yields each `Batch` after `start`, and None now and then while it looks for that."""

    def __init__(self, source: Source, plan: Plan, start: Position) -> None:
        self._source, self._plan, self._start = source, plan, start
        self._batch_size = (source.batch_size or 1) * plan.ranks  # Of all ranks together.
        self._trusts_state = True

    def _seed(self, *key: int | str) -> None:
        plan = self._plan
        seed_host(mix(plan.seed, plan.epoch, plan.shard, *key))

    def _open(self, mark: Mark) -> tuple[Any, Iterator[Any]]:
        self._seed("open")
        source, samples = self._source, self._source.samples
        if isinstance(samples, IterableDataset) or not isinstance(samples, Iterator):
            samples = for_epoch(samples, source.epoch_for(self._plan.epoch))
        if source.num_workers:
            worker, workers = source.worker
            torch_worker._worker_info = torch_worker.WorkerInfo(
                id=worker, num_workers=workers, seed=torch.initial_seed(), dataset=samples
            )
            if source.worker_init_fn:
                source.worker_init_fn(worker)
        own, of_iterator = decode(mark.state) if mark.state else (None, None)
        if own is not None:
            samples.load_state_dict(own)
        iterator: Any = (
            _workers.start(samples) if isinstance(samples, DataLoader) else iter(samples)
        )
        if of_iterator is not None:
            iterator.load_state_dict(of_iterator)
        return samples, iterator

    def _read(self, mark: Mark) -> Iterator[tuple[Any, Position]]:
        samples, iterator = self._open(mark)
        # A loader's state has that of its iterator.
        holders = [
            samples,
            None if iterator is samples or isinstance(samples, DataLoader) else iterator,
        ]
        count, total = mark.read, mark.checksum
        size = self._plan.shuffle or self._batch_size
        while True:
            block: list[Any] = []
            for number in range(count, count + size):
                self._seed(number)
                block += itertools.islice(iterator, 1)
                if len(block) <= number - count:
                    break
            if self._plan.shuffle:
                random.Random(mix(*self._plan[:3], count)).shuffle(block)
            for sample in block:
                count, total = count + 1, checksum(sample, total)
                yield sample, Position(count, total, mark)
            if len(block) < size:
                return
            # No position before the start is asked for.
            if self._trusts_state and count + size > self._start.read:
                mark = Mark(count, total, _state_of(holders))

    def _seek(self) -> Iterator[Iterator[tuple[Any, Position]] | None]:
        """Ends with the samples after the start. A `state_dict` is tried, and not trusted."""
        start = self._start
        noted = began = time.monotonic()
        for mark in [start.mark, Mark()] if start.mark.state else [Mark()]:
            samples = self._read(mark)
            reached = Position(*mark[:2])
            with _quiet("datasets"):  # It warns of the loss that this makes up for.
                for _, reached in itertools.islice(samples, start.read - mark.read):  # noqa: B007
                    if time.monotonic() > noted + _PROGRESS_SECONDS:
                        noted = time.monotonic()
                        yield None
            if reached[:2] != start[:2]:
                self._trusts_state = False
                continue
            if not mark.state and (taken := time.monotonic() - began) > _SLOW_REPLAY_SECONDS:
                _events.logger.warning(
                    "it took %.0f s to read data shard %d up to sample %d again. A data set with a "
                    "state_dict() and no shuffle buffer needs none of that; see Stream's shuffle",
                    *(taken, self._plan.shard, start.read),
                )
            yield samples
            return
        raise FailureError(
            f"the first {start.read} samples of the stream's data shard {self._plan.shard} are "
            "not those that the job has trained on. If the data has changed, read the checkpoint "
            "with muster.torch.load(), and give the replica initial_step and a new checkpoint_dir"
        )

    def _own_part(self, samples: list[Any], count: int) -> Any:
        self._seed("collate", count, self._plan.rank)
        rank, ranks = self._plan.rank, self._plan.ranks
        own = samples[rank::ranks] or [samples[rank % len(samples)]]  # Every rank must compute.
        return self._source.collate_fn(own if self._source.batch_size else own[0])

    def __iter__(self) -> Iterator[Batch | None]:
        for samples in self._seek():
            if samples is None:
                yield None
        assert samples is not None
        size = self._batch_size
        least = size if self._source.drop_last else 1
        # One is held back, so that the last is known to be the last.
        held = None
        while len(taken := list(itertools.islice(samples, size))) >= least:
            if held is not None:
                yield held
            end = taken[-1][1]
            held = Batch(self._own_part([sample for sample, _ in taken], end.read), end)
        if held is not None:
            yield Batch(held.data, held.end._replace(ended=True))


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _FirstSamples(_Batches):
    def __iter__(self) -> Iterator[Any]:
        ends = [end for _, end in itertools.islice(self._read(Mark()), _TELLING_SAMPLES)]
        yield ends[-1].checksum if ends else None


def _run(batches: _Batches, source: Source) -> Iterator[Any]:
    """In a process of its own, if the program's loader has workers."""
    if not source.num_workers:
        return iter(batches)
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=1,
        collate_fn=unchanged,
        timeout=source.timeout,
        multiprocessing_context=source.multiprocessing_context,
        prefetch_factor=source.prefetch_factor,
    )
    return _workers.start(loader)


def first_checksum(source: Source, plan: Plan) -> int | None:
    """Of the stream's first samples, which tell it from another. None if it has none."""
    with host_preserved():
        found: int | None = next(_run(_FirstSamples(source, plan, Position()), source))
    return found


class Reader:
    """Keeps the batches that it has read until the job is past them, as a step may be redone."""

    def __init__(
        self, source: Source, plan: Plan, start: Position, note_progress: Callable[[], None]
    ) -> None:
        self.plan, self._note_progress = plan, note_progress
        self._pin_memory = source.pin_memory and torch.accelerator.is_available()
        with host_preserved():
            self._batches = _run(_Batches(source, plan, start), source)
        self._start = start
        self._kept: deque[Batch] = deque()

    def _read_one(self) -> bool:
        with host_preserved():
            for batch in self._batches:
                self._note_progress()
                if batch is not None:
                    self._kept.append(batch)
                    return True
        return False

    def move_to(self, start: Position) -> bool:
        """Whether it could. It reads on, unless the data set's state is a quicker way there."""
        while self._start.read < start.read:
            if not self._kept:
                is_far = start.mark.state and start.mark.read > self._start.read + _FAR_SAMPLES
                if is_far or not self._read_one():
                    return False
            self._start = self._kept.popleft().end
        return self._start[:2] == start[:2]

    def batch(self, skipped: int) -> Batch | Position:
        """The one that follows `skipped` others, or else the position of the shard's end."""
        while len(self._kept) <= skipped:
            if not self._read_one():
                return (self._kept[-1].end if self._kept else self._start)._replace(ended=True)
        data, end = self._kept[skipped]
        return Batch(copy_of(data, self._pin_memory), end)
