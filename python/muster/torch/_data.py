"""Which samples and which random numbers a micro-batch gets. Neither depends on the members."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from muster._arguments import at_least as at_least
from muster._errors import FailureError, InvalidArgumentError


def _mix(*numbers: int) -> int:
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class _Position(NamedTuple):
    step: int
    share: range
    shard: int
    shards: int


class Sampler:
    """The `batch_sampler` of a `DataLoader` that is given to `Step.batches`.

    The epochs' samples form one stream, of which each step takes the next `micro_batches` batches
    of `batch_size`. In a replica of several ranks, each rank gets a batch for each micro-batch.

    Args:
        dataset: The loader's dataset. The sampler uses only its length.
        batch_size: The samples in one micro-batch.
        micro_batches: The micro-batches in one step, over all members together.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes those orders. It must be the same on every worker.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        micro_batches: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self._size = at_least("the length of the dataset", len(dataset), 1)
        self.batch_size = at_least("batch_size", batch_size, 1)
        self.micro_batches = at_least("micro_batches", micro_batches, 1)
        self._shuffle, self._seed = shuffle, operator.index(seed)
        self._order: tuple[int, Tensor] | None = None
        self._start: _Position | None = None

    def __iter__(self) -> Iterator[list[int]]:
        if (start := self._start) is None:
            raise FailureError("a loader with Muster's Sampler is read by step.batches(loader)")
        return (
            self.samples(step, index, start.shard, start.shards)
            for step in itertools.count(start.step)
            for index in start.share
        )

    def samples(self, step: int, micro_batch: int, shard: int = 0, shards: int = 1) -> list[int]:
        """Returns the dataset's indices of one micro-batch, for one `shard` of `shards`."""
        first = ((step * self.micro_batches + micro_batch) * shards + shard) * self.batch_size
        found: list[int] = []
        while (missing := self.batch_size - len(found)) > 0:
            epoch, begin = divmod(first + len(found), self._size)
            end = min(begin + missing, self._size)
            found += self._epoch(epoch)[begin:end].tolist() if self._shuffle else range(begin, end)
        return found

    def _epoch(self, epoch: int) -> Tensor:
        if self._order is None or self._order[0] != epoch:
            generator = torch.Generator().manual_seed(_mix(self._seed, epoch))
            self._order = epoch, torch.randperm(self._size, generator=generator, device="cpu")
        return self._order[1]


def _start_worker(owner: int, own: Callable[[int], object] | None, worker: int) -> None:
    """A SIGTERM to the whole process group must leave the loader's workers for the last step."""

    def obey_owner_alone() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != owner:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_owner_alone, daemon=True).start()
    if own is not None:
        own(worker)


class BatchSource:
    """A replica's source of batches and seeds. A loader reads ahead until the share changes."""

    def __init__(
        self, seed: int | None, devices: Iterable[torch.device], shard: int, shards: int
    ) -> None:
        self._seed, self._shard, self._shards = seed, shard, shards
        self._devices = [each for each in set(devices) if each.type != "cpu"]
        # By loader: its batches, and where they go on.
        self._streams: dict[DataLoader[Any], tuple[Iterator[Any], _Position]] = {}

    def seed(self, step: int, micro_batch: int) -> None:
        if self._seed is None:
            return
        seed = _mix(self._seed, step, micro_batch, self._shard)
        torch.default_generator.manual_seed(seed)
        for device in self._devices:
            module = torch.get_device_module(device)
            with module.device(device):
                module.manual_seed(seed)

    def batches(
        self,
        loader: DataLoader[Any],
        step: int,
        share: Callable[[int], range],
        micro_batches: Callable[[int], Iterator[int]],
    ) -> Iterator[Any]:
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, Sampler):
            raise InvalidArgumentError("the loader's batch_sampler must be a muster.torch.Sampler")
        if not getattr(loader, "in_order", True):
            raise InvalidArgumentError("the loader must give its batches in order")
        position = _Position(step, share(sampler.micro_batches), self._shard, self._shards)
        # It is put back only once the whole share has been read.
        stream, due = self._streams.pop(loader, (iter(()), None))
        if due != position and position.share:
            del stream
            stream = self._open(loader, sampler, position)
        taken = 0
        for _ in micro_batches(sampler.micro_batches):
            taken += 1
            yield next(stream)
        if taken == len(position.share) > 0:
            self._streams[loader] = stream, position._replace(step=step + 1)

    def _open(self, loader: DataLoader[Any], sampler: Sampler, start: _Position) -> Iterator[Any]:
        own = loader.worker_init_fn
        sampler._start = start
        loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), own)
        try:
            return iter(loader)
        finally:
            sampler._start, loader.worker_init_fn = None, own

    def close(self) -> None:
        self._streams.clear()
