"""A replica's open loaders and streams."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from muster._errors import FailureError, InvalidArgumentError
from muster._shared_work import Visit, visit_items
from muster.torch import _workers
from muster.torch._batches import for_epoch
from muster.torch._data_state import DataState, assign
from muster.torch._sampler import Place, SampledLoader
from muster.torch._seeds import Seeds
from muster.torch._stream import Stream
from muster.torch._stream_reader import Batch, Plan, Reader, first_checksum

# What a fetch gives for a micro-batch that the end of an epoch leaves empty.
NO_BATCH = object()
# A program may make a loader anew for each epoch, and the old ones' workers must end.
_MOST_OPEN = 8

Fetch = Callable[[int], Any]


class _OpenStream:
    def __init__(self, stream: Stream, seed: int) -> None:
        self.seed = seed
        plan = Plan(seed, 0, 0)
        first, again = (first_checksum(stream._source(0, 1), plan) for _ in range(2))
        if first is None:
            raise InvalidArgumentError("the stream has no samples")
        if first != again:
            raise FailureError(
                "the stream gives other samples each time it is read, so no member could take over "
                "from another. Draw its random numbers from the global generators of torch, NumPy "
                "or random, or from one with a fixed seed"
            )
        self.name = f"a stream with checksum {first:08x}, shuffled in blocks of {stream.shuffle}"
        self.readers: dict[int, Reader] = {}


class BatchSource:
    def __init__(
        self,
        seeds: Seeds,
        data: DataState,
        note_progress: Callable[[], None],
        exact: bool = False,
    ) -> None:
        self._seeds, self._data = seeds, data
        self._note_progress, self._exact = note_progress, exact
        self._open: dict[object, Any] = {}  # By loader or stream, the one in use last.

    def open(
        self, loader: DataLoader[Any] | Stream, step: int, share: Callable[[int], Sequence[int]]
    ) -> tuple[int, Fetch]:
        """Returns the step's number of micro-batches, and what fetches this member's in turn."""
        if isinstance(loader, Stream):
            return loader.micro_batches, self._from_stream(loader)
        seeds = self._seeds
        opened = self._keep(loader, lambda: SampledLoader(loader, seeds, self._exact))
        count = opened.sampler.micro_batches
        first = self._data.positions.place(opened.sampler, seeds.order, seeds.data_ranks, step)
        return count, opened.open(Place(step, share(count), first, (seeds.seed, seeds.order)))

    def _keep(self, key: object, make: Callable[[], Any]) -> Any:
        self._open[key] = self._open.pop(key, None) or make()
        if len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]
        return self._open[key]

    def _from_stream(self, stream: Stream) -> Fetch:
        seed = self._seeds.order
        if stream in self._open and self._open[stream].seed != seed:
            del self._open[stream]
        opened = self._keep(stream, lambda: _OpenStream(stream, seed))
        name, progress = self._data.open_stream(stream, opened.name, stream._shards())
        assigned = assign(progress.shards, stream.micro_batches)
        readers = opened.readers
        for shard, reader in list(readers.items()):
            if reader.plan.epoch != progress.epoch or progress.shards[shard].ended:
                del readers[shard]

        def fetch(index: int) -> Any:
            shard, skipped = assigned[index]
            start = progress.shards[shard]
            if shard not in readers or not readers[shard].move_to(start):
                readers.pop(shard, None)
                part = self._seeds.data_rank, self._seeds.data_ranks
                plan = Plan(seed, progress.epoch, shard, stream.shuffle, *part)
                source = stream._source(shard, len(progress.shards))
                readers[shard] = Reader(source, plan, start, self._note_progress)
            found = readers[shard].batch(skipped)
            self._data.reach(name, shard, found.end if isinstance(found, Batch) else found)
            return found.data if isinstance(found, Batch) else NO_BATCH

        return fetch

    def visit(self, items: Iterable[Any]) -> Visit:
        """For an evaluation. Of a loader with a sampler, a member loads only its own batches."""
        if not isinstance(items, DataLoader) or isinstance(items.dataset, IterableDataset):
            return visit_items(items)

        def visit(
            is_own: Callable[[int], bool], run: Callable[[int, Any], None]
        ) -> tuple[int, int]:
            loader = for_epoch(items, 0)
            kind = "sampler" if loader.batch_sampler is None else "batch_sampler"
            batches = list(getattr(loader, kind))
            own = list(filter(is_own, range(len(batches))))
            seeded = (
                _workers.seeded(batches[i], self._seeds.of("evaluate", i), loader) for i in own
            )
            vars(loader).update({kind: seeded, "persistent_workers": False, "in_order": True})
            for index, batch in zip(own, _workers.start(loader) if own else (), strict=True):
                run(index, batch)
            return len(batches), zlib.crc32(repr(batches).encode())

        return visit

    def close(self) -> None:
        self._open.clear()
