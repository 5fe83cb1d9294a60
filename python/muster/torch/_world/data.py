"""Reads any rank's batches of a framework's loader, from any place in an epoch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from muster._errors import FailureError
from muster._outline import decode, encode
from muster.torch._batches import checksum
from muster.torch._world import generators, loaders
from muster.torch._world.states import HostedRank, States, Values

END = object()
# A framework may read this far ahead of the batch that it trains on.
_MARKS = 2
# To skip more batches than this, it is quicker to open the loader anew.
_NEAR = 2


@dataclasses.dataclass
class _Reader:
    batches: Iterator[Any]
    index: int  # Of the batch that comes next.
    holder: Any = None
    draws: bool = True  # Reading a batch may use the global generators.


class RankData:
    """One pass at a time over some loaders, which `combine` reads together.

    A rank's *cursor* is among the attributes that it publishes. It has the rank's generators from
    the start of the pass, and what leads back to the last batches that it has read.

    With `whole`, every worker reads the same groups of so many batches, and draws as rank 0 would.
    """

    def __init__(
        self,
        states: States,
        name: str,
        sources: Sequence[Any],
        combine: Callable[[list[Any]], Iterator[Any]] = lambda each: iter(each[0]),
        for_rank: Callable[[int], Sequence[Any] | None] = lambda rank: None,
        whole: int = 0,
    ) -> None:
        self._states, self._world, self.name = states, states.world, name
        self._sources, self._combine, self._for_rank = list(sources), combine, for_rank
        self._whole = whole
        self._readers: dict[int, _Reader] = {}
        self._random: generators.State | None = None  # That of a whole stream.
        self._pass = -1
        self.is_kept = name not in states.data  # The job has had the same loaders all along.
        self.before_resume: Callable[[], None] = lambda: None
        states.data[name] = self
        for source in () if whole else sources:  # The worker may have been shown as rank 0.
            loaders.set_rank(source, self._world.rank, self._world.size)

    def _get(self, holder: Values, key: str) -> Any:
        return getattr(holder, f"{self.name} {key}")

    def _set(self, holder: Values, **values: Any) -> None:
        vars(holder).update({f"{self.name} {key}": value for key, value in values.items()})

    @property
    def _cursor(self) -> Values:
        return self._states.record if self._whole else self._states.cursors

    def _named(self, find: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        found = enumerate(map(find, self._sources))
        return {f"{index} {name}": each for index, named in found for name, each in named.items()}

    def _samplers(self) -> dict[str, Any]:
        states = {n: generators.state_of(g) for n, g in self._named(loaders.generators_of).items()}
        return states | {n: each.epoch for n, each in self._named(loaders.epoch_holders).items()}

    def _set_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self._named(loaders.generators_of).items():
            if name in states:
                generators.set_state(generator, states[name])

    def skip_missed_passes(self) -> bool:
        """Returns whether the job has made any that this worker has not."""
        record = self._states.record
        if (passes := self._get(record, "passes")) in (None, self._pass) or not self.is_kept:
            return False
        if (ended := self._get(record, "ended")) is not None:
            self._set_generators(decode(ended))
        self._pass = passes
        return True

    def begin(self) -> None:
        """A new pass, on all workers. The samplers have been told its epoch."""
        self.skip_missed_passes()
        record, states = self._states.record, self._samplers()
        if self._world.size > 1 and self._whole:
            own = generators.capture(self._states.device)

            def supply(rank: int) -> bytes:
                is_hosted = rank != self._world.rank
                random = is_hosted and HostedRank(self._states, rank).published_random()
                return b"" if rank else encode((states, random or own))

            states, random = decode(self._world.exchange("a stream", supply)[0])
            self._set(record, start=random, marks={}, read=0)
        self._readers = {}
        self._set(record, passes=(self._get(record, "passes") or 0) + 1, samplers=encode(states))
        self.resume()

    def resume(self) -> None:
        """The pass that the job is in."""
        record = self._states.record
        if self._pass == (number := self._get(record, "passes")) and self._readers:
            return  # It has been read ahead.
        self.before_resume()
        states = decode(self._get(record, "samplers"))
        self._set_generators(states)
        for name, each in self._named(loaders.epoch_holders).items():
            if states.get(name, each.epoch) != each.epoch:
                each.set_epoch(states[name])
        self._pass, self._readers, self._is_unread = number, {}, True
        self._at_start = list(map(loaders.copy_of, self._sources))
        self._random = self._get(record, "start") if self._whole else None

    def close(self) -> None:
        if self._readers and self._named(loaders.generators_of):
            self._set(self._states.record, ended=encode(self._samplers()))
        self._readers = {}

    @property
    def must_read_through(self) -> bool:
        """Whether the only way to a batch is through all those before it."""
        source, *others = self._sources
        return bool(others) or not (loaders.is_indexed(source) or loaders.position_holder(source))

    def get(self, index: int) -> Any:
        """The current rank's batch with that index in the pass, or END."""
        with self._drawing():
            return self._get_batch(index)

    def move_to(self, index: int) -> None:
        with self._drawing():
            self._reader_at(index)

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        """A whole stream has generators of its own, which are the same on all workers."""
        if self._random is None:
            yield
            return
        with generators.replaced(self._random, self._states.device):
            yield
            self._random = generators.capture(self._states.device)

    def has_read(self, index: int) -> bool:
        """Whether the current rank has. It has not if its work has been undone since."""
        return self._whole > 0 or index < (self._get(self._cursor, "read") or 0)

    def draw_as_reader(self) -> None:
        """After a whole stream's first batches. Only rank 0 would have read those."""
        if self._world.current:
            torch.empty((), dtype=torch.int64).random_()  # The seed for a loader's workers.
        elif self._random is not None:
            generators.restore(self._random, self._states.device)

    def read(self, start: int = 0) -> Iterator[Any]:
        for index in itertools.count(start):
            if (batch := self.get(index)) is END:
                return
            yield batch

    def _reader_at(self, index: int) -> _Reader:
        rank, cursor, device = self._world.current, self._cursor, self._states.device
        key = -1 if self._whole else rank
        if not self._whole and self._get(cursor, "pass") != self._pass:
            self._readers.pop(key, None)
            self._set(cursor, start=generators.capture(device), marks={}, read=0, first=None)
            self._set(cursor, **{"pass": self._pass})
        reader = self._readers.get(key)
        behind = -1 if reader is None else index - reader.index
        if reader is None or behind < 0 or (behind > _NEAR and not self.must_read_through):
            reader = self._readers[key] = self._open(rank, index)
        if reader.index < index:
            with self._replay(None):
                self._skip(reader, index)
        return reader

    def _get_batch(self, index: int) -> Any:
        reader, cursor, device = self._reader_at(index), self._cursor, self._states.device
        marks, count = self._get(cursor, "marks") or {}, self._get(cursor, "read") or 0
        reader.index += 1
        if index < count and not self._whole:  # The rank's generators have been through this.
            with generators.replaced(marks.get(index, (None, None))[1], device):
                return next(reader.batches, END)

        before = generators.capture(device) if reader.draws else None
        batch = next(reader.batches, END)
        if before is not None:
            before = generators.drawn_from(before, device) or None
            reader.draws = before is not None
        if before is not None or reader.holder is not None:
            marks = {i: mark for i, mark in marks.items() if i > index + 1 - _MARKS}
            marks[index] = marks.get(index, (None,))[0], before
            marks[index + 1] = self._position(reader.holder), None
            self._set(cursor, marks=marks)
        self._set(cursor, read=index + 1)
        if index == 0 and not self._whole and batch is not END:
            self._set(cursor, first=checksum(batch))
        return batch

    def _position(self, holder: Any) -> bytes | None:
        with contextlib.suppress(TypeError):  # Reading through needs no state.
            return None if holder is None else encode(holder.state_dict())
        return None

    def _replay(self, random: generators.State | None) -> contextlib.AbstractContextManager[None]:
        """For what the rank has done once already."""
        if self._whole:
            return contextlib.nullcontext()
        return generators.replaced(random, self._states.device)

    def _skip(self, reader: _Reader, index: int) -> None:
        while reader.index < index:
            next(reader.batches, None)
            reader.index += 1
            self._world.channel.note_progress()

    def _open(self, rank: int, index: int) -> _Reader:
        cursor, device = self._cursor, self._states.device
        start, is_again = self._get(cursor, "start"), bool(self._get(cursor, "read"))
        state, random = (self._get(cursor, "marks") or {}).get(index, (None, None))
        if self._whole and start is not None:
            generators.restore(start, device)
        with self._replay(start) if is_again else contextlib.nullcontext():
            sources = self._sources_of(rank)
            holder = loaders.position_holder(sources[0]) if len(sources) == 1 else None
            if state is not None and holder is not None:
                holder.load_state_dict(decode(state))
                reader = _Reader(self._combine(sources), index, holder)
                if self._whole and random is not None:
                    generators.restore(random, device)
            elif index and holder is None and not self.must_read_through:
                later = loaders.from_batch(sources[0], index * (self._whole or 1))
                reader = _Reader(self._combine([later]), index)
            else:
                reader = _Reader(self._combine(sources), 0, holder)
                self._skip(reader, index)
        if state is not None and holder is not None and hasattr(holder, "_starting_state_dict"):
            reader.batches = _forgetting_start(reader.batches, holder)
        return reader

    def _sources_of(self, rank: int) -> list[Any]:
        is_own = self._whole or rank == self._world.rank
        # The originals, whose generators go on from one epoch to the next.
        if is_own and self._is_unread:
            self._is_unread = False
            return self._sources
        with generators.replaced(None, self._states.device):
            given = None if is_own else self._for_rank(rank)
            sources = list(given or map(loaders.copy_of, self._at_start))
            ranked = [is_own or loaders.set_rank(each, rank, self._world.size) for each in sources]
            if not all(ranked):
                self._check_differs(rank, list(map(loaders.copy_of, sources)))
        return sources

    def _check_differs(self, rank: int, sources: list[Any]) -> None:
        key = "cursors", f"{self.name} first"
        own, theirs = (self._states.value(each, key, None) for each in (self._world.rank, rank))
        if None not in (own, theirs) and own != theirs:
            with generators.replaced(self._get(self._cursor, "start"), self._states.device):
                found = checksum(next(self._combine(sources), None))
            if found == own:
                raise FailureError(
                    f"this worker cannot read the data of rank {rank}, which is gone, because the "
                    "script has given each rank another data set. Give them all the same one, and "
                    "let the framework, a DistributedSampler or the data set's __iter__ divide it"
                )


def _forgetting_start(batches: Iterator[Any], dataset: Any) -> Iterator[Any]:
    """Hugging Face's streams would start every later pass from the state that they were given."""
    yield from itertools.islice(batches, 1)
    dataset._starting_state_dict = None
    yield from batches
