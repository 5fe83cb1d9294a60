"""The batches of a data set that has a length, which do not depend on the members."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from muster._errors import FailureError, InvalidArgumentError
from muster._sampling import SampleOrder
from muster.torch import _workers
from muster.torch._batches import checksum
from muster.torch._seeds import Seeds
from muster.torch._tensor_parallel import batches_in_process


class Sampler(SampleOrder):
    """The `batch_sampler` of a `DataLoader` that is given to `Step.batches`.

    The epochs' samples form one stream, of which each step takes the next `micro_batches` batches
    of `batch_size`. In a replica of several ranks, each rank gets a batch for each micro-batch,
    and the ranks of a tensor-parallel group get the same one. Its length, and so the loader's, is
    the number of steps in an epoch.

    Args:
        dataset: The loader's dataset. The sampler uses only its length.
        batch_size: The samples in one micro-batch.
        micro_batches: The micro-batches in one step, over all members together.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes those orders. It must be the same on every worker. The default is the job's.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        micro_batches: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, micro_batches, shuffle, seed)
        self._job_seed = torch.initial_seed()
        self._offset = 0  # Where step 0 would be, if all steps had had this size.
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        if self._batches is None:
            raise FailureError("a loader with Muster's Sampler is read by step.batches(loader)")
        return self._batches

    def samples(self, step: int, micro_batch: int, shard: int = 0, shards: int = 1) -> list[int]:
        """Returns the dataset's indices of one micro-batch, for one `shard` of `shards`."""
        batch = (step * self.micro_batches + micro_batch) * shards + shard
        return self._batch_at(self._offset + batch * self.batch_size)

    def _guess_shards(self) -> int:
        return batches_in_process(super()._guess_shards())

    def _permutation(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randperm(self._size, generator=generator, device="cpu")


class Place(NamedTuple):
    """Where a member is to read."""

    step: int
    share: Sequence[int]
    first: int  # The samples before this step's.
    seeds: tuple[int, int]


def sampler_of(loader: object) -> Sampler:
    sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(sampler, Sampler):
        raise InvalidArgumentError(
            "the loader's batch_sampler must be a muster.torch.Sampler; for an IterableDataset or "
            "another sampler, give step.batches() a muster.torch.Stream(loader, micro_batches)"
        )
    if not getattr(loader, "in_order", True):
        raise InvalidArgumentError("the loader must give its batches in order")
    return sampler


class SampledLoader:
    """Reads ahead for as long as the member's share stays the same."""

    def __init__(self, loader: DataLoader[Any], seeds: Seeds, exact: bool) -> None:
        self.sampler = sampler_of(loader)
        self._loader, self._seeds, self._shards = loader, seeds, seeds.data_ranks
        self._unchecked = exact
        self._batches: Iterator[Any] = iter(())
        self._due: Place | None = None

    def open(self, place: Place) -> Callable[[int], Any]:
        """Returns what fetches the micro-batches of the share, one after the other."""
        sampler = self.sampler
        per_step = sampler.batch_size * sampler.micro_batches * self._shards
        sampler._offset = place.first - place.step * per_step
        if place.share and place != self._due:
            self._start(place)
        self._due = None
        # As a plain loop's do, new workers see what the script has set in its data set since.
        ends_epoch = (place.first + per_step) // sampler._size > place.first // sampler._size
        restarts = ends_epoch and self._loader.num_workers and not self._loader.persistent_workers

        def fetch(index: int) -> Any:
            batch = next(self._batches)
            if index == place.share[-1] and not restarts:
                self._due = place._replace(step=place.step + 1, first=place.first + per_step)
            return batch

        return fetch

    def _start(self, place: Place) -> None:
        self._batches = iter(())  # Its workers end first.
        # Once more than there are workers, so that one of them loads it twice.
        trials = max(self._loader.num_workers + 1, 2) if self._unchecked else 0
        wanted = itertools.chain(
            [(place.step, place.share[0])] * trials,
            ((step, index) for step in itertools.count(place.step) for index in place.share),
        )
        # Nothing in it may refer to this object, or the workers would outlast their use.
        seeds, sampler, loader, shards = self._seeds, self.sampler, self._loader, self._shards
        sampler._batches = (
            _workers.seeded(
                sampler.samples(step, index, seeds.data_rank, shards),
                seeds.of("load", step, index),
                loader,
            )
            for step, index in wanted
        )
        seeds.set("workers", place.step, place.share[0])  # For generators that they make.
        try:
            self._batches = _workers.start(self._loader)
        finally:
            self.sampler._batches = None
        if len({checksum(next(self._batches)) for _ in range(trials)}) > 1:
            raise FailureError(
                "exact mode needs a batch to be the same whenever it is loaded, and this loader's "
                "is not; draw its random numbers from the global generators of torch, NumPy or "
                "random, and not from one of its own, and do not give the replica seed=None"
            )
        self._unchecked = False
