"""Data that can only be read in order, as shards that any member can take over."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from muster._arguments import at_least
from muster._errors import InvalidArgumentError
from muster.torch._sampler import Sampler

_SPLIT_STAGES = (
    *("BufferShuffled", "Filtered", "Formatted", "InterleavedShards", "Mapped", "Rebatched"),
    *("Repeat", "SelectColumns", "ShuffledDataSources", "VerticallyConcatenated"),
)


def unchanged(value: Any) -> Any:
    return value


@dataclasses.dataclass
class Source:
    """One shard of a stream, and how its samples become batches, as in a `DataLoader`."""

    samples: Any
    worker: tuple[int, int] = (0, 1)  # What `get_worker_info` says in a worker: id and number.
    batch_size: int | None = None
    collate_fn: Callable[[Any], Any] = unchanged
    drop_last: bool = False
    pin_memory: bool = False
    num_workers: int = 0
    worker_init_fn: Callable[[int], object] | None = None
    timeout: float = 0
    multiprocessing_context: Any = None
    prefetch_factor: int | None = None

    @classmethod
    def of(cls, source: Any) -> Source:
        """Muster batches the samples of an `IterableDataset` itself, so that it can count them."""
        dataset = getattr(source, "dataset", None)
        if not (isinstance(source, DataLoader) and isinstance(dataset, IterableDataset)):
            return cls(source)
        settings = {each.name: getattr(source, each.name) for each in dataclasses.fields(cls)[2:]}
        return cls(dataset, **settings)

    def epoch_for(self, epoch: int) -> int:
        """What its `set_epoch` is told."""
        return 0 if any(map(_counts_samples, _stages(self.samples))) else epoch


def _has_own_shards(dataset: object) -> bool:
    """As Hugging Face's have."""
    return hasattr(dataset, "shard") and isinstance(getattr(dataset, "num_shards", None), int)


def _stages(examples: Any) -> Iterator[Any]:
    """Those of a Hugging Face pipeline that work on another's output."""
    inner = [getattr(examples, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner = [each for each in (*inner, *getattr(examples, "ex_iterables", ())) if each is not None]
    if inner and not hasattr(examples, "_ex_iterable"):
        yield examples
    for each in inner:
        yield from _stages(each)


def _counts_samples(stage: Any) -> bool:
    """It would choose other samples, such as those held out, if they came in another order."""
    return type(stage).__name__.startswith(("Skip", "Take")) or getattr(
        stage, "with_indices", False
    )


def _can_be_split(stage: Any) -> bool:
    """Whether its shards together give what it gives as a whole."""
    if getattr(stage, "stopping_strategy", None) == "all_exhausted_without_replacement":
        return True
    return type(stage).__name__.startswith(_SPLIT_STAGES) and not _counts_samples(stage)


class Stream:
    """Data for `Step.batches` that has no indices, such as an `IterableDataset`'s.

    Muster reads it as several data shards, and keeps the position of each in the job's state. Every
    sample comes once in each epoch, whoever dies.

    Args:
        source: A `DataLoader` or another iterable of batches, with all the data and not one rank's
            part. Or a function `(shard, shards)` that returns the one for that data shard.
        micro_batches: The micro-batches in one step, over all members together.
        shuffle: Shuffles each shard's samples in blocks of so many. Unlike a data set's own
            shuffle buffer, this lets a member find a position without reading up to it.
    """

    def __init__(
        self,
        source: Iterable[Any] | Callable[[int, int], Iterable[Any]],
        micro_batches: int,
        *,
        shuffle: int = 0,
    ) -> None:
        if isinstance(shuffle, bool):
            raise TypeError(f"shuffle is {shuffle}; give the number of samples to mix, or 0")
        self.micro_batches = at_least("micro_batches", micro_batches, 1)
        self.shuffle = at_least("shuffle", shuffle, 0)
        self._make = None if isinstance(source, Iterable) else source
        self._whole = source
        if isinstance(source, Iterator) and not isinstance(source, IterableDataset):
            raise InvalidArgumentError(
                f"a {type(source).__name__} can be read only once; give the stream a function "
                "(shard, shards) that makes one"
            )
        if self._make is None or not callable(source):
            _check_source(source)

    def _shards(self) -> int:
        """As many as DDP would have readers. Each micro-batch then has as many as any other."""
        if self._make is not None:
            return self.micro_batches
        source = Source.of(self._whole)
        dataset, workers = source.samples, source.num_workers
        wanted = self.micro_batches * max(workers, 1)
        if not _has_own_shards(dataset):
            return wanted if workers > 1 else 1
        most = min(wanted, dataset.num_shards) if all(map(_can_be_split, _stages(dataset))) else 1
        count = self.micro_batches
        return max(n for n in range(1, most + 1) if n % count == 0 or count % n == 0)

    def _source(self, shard: int, shards: int) -> Source:
        whole: Any = self._whole
        if self._make is not None:
            whole = _check_source(self._make(shard, shards))
            shard, shards = 0, 1
        source = Source.of(whole)
        if shards > 1 and _has_own_shards(source.samples):
            source.samples = source.samples.shard(shards, shard, contiguous=False)
        elif shards > 1:
            if not source.num_workers:
                raise InvalidArgumentError(
                    f"this epoch of the job's stream has {shards} data shards, which its data set "
                    "tells apart by get_worker_info(); keep the loader's num_workers above 1"
                )
            source.worker = shard, shards
        return source


def _check_source(source: Any) -> Any:
    if not isinstance(source, Iterable):
        raise TypeError(f"a stream is made of a DataLoader or an iterable, not of {source!r}")
    if isinstance(getattr(source, "batch_sampler", None), Sampler):
        raise InvalidArgumentError("a loader with a Sampler needs no Stream; give it as it is")
    return source
