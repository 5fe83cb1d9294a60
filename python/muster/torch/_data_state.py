"""How far the job has come in its data. Every member has all of it, so any can take over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muster._arrays import to_bytes
from muster._errors import FailureError
from muster._outline import decode, encode
from muster._sampling import Positions
from muster.torch._stream_reader import Mark, Position


class Progress(NamedTuple):
    """In one stream. There are no shards until a step has read from this epoch."""

    epoch: int
    began: int  # The step with which the epoch did.
    shards: list[Position]


def _position(fields: Any) -> Position:
    return Position(fields[0], fields[1], Mark(*fields[2]), fields[3])


def _fields(position: Position) -> list[Any]:
    return [*position[:2], list(position.mark), position.ended]


def _furthest(*positions: Position) -> Position:
    return max(positions, key=lambda each: (each.read, each.ended))


def assign(shards: list[Position], micro_batches: int) -> list[tuple[int, int]]:
    """For each micro-batch: its data shard, and how many batches of that come before it.

    A micro-batch keeps to its own shards, so that they stay with one member. Once those have ended,
    it takes from the nearest that has not.
    """
    live = [index for index, each in enumerate(shards) if not each.ended]
    taken: Counter[int] = Counter()
    result = []
    for micro_batch in range(micro_batches):
        first = micro_batch * len(shards) // micro_batches
        last = max(first, (micro_batch + 1) * len(shards) // micro_batches - 1)
        if own := [each for each in range(first, last + 1) if not shards[each].ended]:
            shard = min(own, key=lambda each: shards[each].read)
        else:
            shard = min(live, key=lambda each: abs(each - first))
        result.append((shard, taken[shard]))
        taken[shard] += 1
    return result


class DataState:
    """In an attempt, a member notes what it reads. If the step counts, all `apply` all of that."""

    def __init__(self) -> None:
        self.positions = Positions()
        self._streams: dict[str, Progress] = {}
        self._last_stream: str | None = None  # Unless a sampler has been read since.
        self._own: dict[int, Tensor] = {}  # What the program keeps for each micro-batch, encoded.
        self._own_count = 0
        self._start(0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "samplers": self.positions.state_dict(),
            "streams": {
                name: [each.epoch, each.began, [_fields(shard) for shard in each.shards]]
                for name, each in sorted(self._streams.items())
            },
            "last_stream": self._last_stream,
            "own": dict(sorted(self._own.items())),
            "own_count": self._own_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.positions.load_state_dict(state["samplers"])
        self._streams = {
            name: Progress(epoch, began, [_position(each) for each in shards])
            for name, (epoch, began, shards) in state["streams"].items()
        }
        self._last_stream = state["last_stream"]
        self._own, self._own_count = state["own"], state["own_count"]

    def begin(self, step: int) -> None:
        self.positions.begin(step)
        self._start(step)

    def _start(self, step: int) -> None:
        self._step = step
        self._opened: dict[str, tuple[object, Progress]] = {}
        self._reached: dict[str, dict[int, Position]] = {}
        self._changing: dict[int, dict[Any, Any]] = {}
        self._count = 0
        self.notes = self.positions.notes

    def epoch(self) -> int:
        if self._last_stream is None:
            return self.positions.epoch(self._step)
        return self._streams[self._last_stream].epoch

    def starts_epoch(self) -> bool:
        if self._last_stream is None:
            return self._step == 0 or self.epoch() > self.positions.epoch(self._step - 1)
        return self._streams[self._last_stream].began == self._step

    def open_stream(self, stream: object, name: str, shards: int) -> tuple[str, Progress]:
        """Returns the name that it has in this step, and where the step begins in it."""
        while name in self._opened and self._opened[name][0] is not stream:
            name += "'"
        if name not in self._opened:
            progress = self._streams.get(name) or Progress(self.epoch(), self._step, [])
            if name not in self._streams and self._streams:
                self.notes.append(
                    "the job reads a stream that is new to it, by its first samples, from its "
                    f"start, as epoch {progress.epoch}"
                )
            self._opened[name] = (
                stream,
                progress._replace(shards=progress.shards or [Position()] * shards),
            )
            self._reached[name] = {}
        return name, self._opened[name][1]

    def reach(self, stream: str, shard: int, position: Position) -> None:
        reached = self._reached[stream]
        reached[shard] = _furthest(position, reached.get(shard, position))

    def own(self, micro_batch: int, count: int) -> dict[Any, Any]:
        if self._own and count != self._own_count:
            raise FailureError(
                f"the job has a data_state for each of {self._own_count} micro-batches, and this "
                f"step has {count}; keep that number as it was"
            )
        self._count = count
        if micro_batch not in self._changing:
            stored = self._own.get(micro_batch)
            self._changing[micro_batch] = {} if stored is None else decode(to_bytes(stored))
        return self._changing[micro_batch]

    def has_changes(self) -> bool:
        leaves_stream = self._last_stream is not None and self.positions.reads()
        return bool(self._opened or self._changing or leaves_stream or self.positions.changes())

    def _reads(self) -> list[tuple[str, int]]:
        return [*self.positions.reads(), *((name, 0) for name in self._opened)]

    def changes(self) -> dict[str, Any]:
        return {
            "samplers": self.positions.changes(),
            "reads": self._reads(),
            "streams": {
                name: [
                    *progress[:2],
                    len(progress.shards),
                    {shard: _fields(each) for shard, each in self._reached[name].items()},
                ]
                for name, (_, progress) in self._opened.items()
            },
            "own": [self._count, {index: encode(each) for index, each in self._changing.items()}],
        }

    def veto_reason(self, changes: list[dict[str, Any]]) -> str | None:
        """If the members read different data. Raises on one that strays from a running job's."""
        reads = [each["reads"] for each in changes if each["reads"]]
        if all(each == reads[0] for each in reads):
            return None
        known = {(name, each.per_step) for name, each in self.positions.cursors.items()}
        known |= {(name, 0) for name in self._streams}
        reason = (
            f"the members' data differ: {' or '.join(sorted({each[0][0] for each in reads})[:2])}. "
            "Every worker must be given all the data, in the same order and batches. Do not split "
            "it by rank, and give a shuffle a fixed seed"
        )
        if any(map(known.issuperset, reads)) and not known.issuperset(self._reads()):
            raise FailureError(reason)
        return reason

    def apply(self, changes: list[dict[str, Any]]) -> None:
        streams: dict[str, Progress] = {}
        for change in changes:
            self.positions.apply(change["samplers"])
            for name, (epoch, began, count, reached) in change["streams"].items():
                known = self._streams.get(name, Progress(0, 0, [])).shards
                fresh = Progress(epoch, began, list(known) or [Position()] * count)
                shards = streams.setdefault(name, fresh).shards
                for shard, fields in reached.items():
                    shards[shard] = _furthest(_position(fields), shards[shard])
            count, own = change["own"]
            for index, data in own.items():
                self._own[index] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
                self._own_count = count
        for name, progress in streams.items():
            ended = all(each.ended for each in progress.shards)
            self._streams[name] = (
                Progress(progress.epoch + 1, self._step + 1, []) if ended else progress
            )
        if any(each["reads"] for each in changes):
            self._last_stream = next(iter(streams), None)
