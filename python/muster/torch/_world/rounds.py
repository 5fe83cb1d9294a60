"""Work that each rank does for itself, such as a step's micro-batches or a batch of evaluation."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from muster._errors import FailureError
from muster._outline import decode, encode
from muster.torch._world.attributes import Entries, Key
from muster.torch._world.channel import Supply
from muster.torch._world.stand_in import StandIn
from muster.torch._world.states import HostedRank, RankView, States

_Result = TypeVar("_Result")


def report(changes: Entries, result: object) -> bytes:
    """What a rank says at the end of a round."""
    return json.dumps(changes).encode() + b"\n" + (b"" if result is None else encode(result))


def read_report(data: bytes) -> tuple[Entries, Any]:
    changes, _, result = data.partition(b"\n")
    return json.loads(changes.decode()), decode(result) if result else None


class Round:
    """The framework does this worker's part, in *segments*. `work` does that of a hosted rank.

    If a rank is lost, its host starts `work` from what the rank published after the last round,
    and answers its collective calls from the round's log until it has caught up. Before that it
    redoes the rank's `earlier` rounds, whose gradients are lost too.
    """

    def __init__(
        self,
        states: States,
        name: str,
        work: Callable[[], object],
        private: Callable[[], Iterable[object]] = tuple,
        inherited: Mapping[Key, Any] | None = None,
        earlier: Sequence[Round] = (),
    ) -> None:
        self._states, self._world, self.name = states, states.world, name
        self._work, self._private, self._earlier = work, private, earlier
        self._inherited = states.outside_changes() if inherited is None else inherited
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._log: list[tuple[str, list[bytes]]] = []
        self._stand_ins: dict[int, StandIn] = {}
        self._reports: dict[int, bytes] = {}
        self._outer, self._world.round = self._world.round, self

    def segment(self) -> AbstractContextManager[None]:
        """The collective calls that are made in it are those that `work` makes in its own."""
        return self._world.answered_by(self._collect, self._world.current)

    def _collect(self, label: str, supply: Supply) -> list[bytes]:
        world = self._world
        if world.current != world.rank:
            return self._replay(self._stand_ins[world.current], label, supply)

        def part(rank: int) -> bytes:
            if rank == world.rank:
                return supply(rank)
            stand_in = self._stand_in(rank)
            if stand_in.waiting is None or stand_in.calls < len(self._log):
                stand_in.advance()
            if stand_in.waiting is None or stand_in.waiting[0] != label:
                raise self._mismatch(stand_in, label)
            return stand_in.waiting[1](rank)

        self._log.append((label, world.channel.exchange(label, part, in_round=True)))
        return self._log[-1][1]

    def _replay(self, stand_in: StandIn, label: str, supply: Supply) -> list[bytes]:
        while stand_in.calls == len(self._log):
            stand_in.pause(label, supply)
        logged, parts = self._log[stand_in.calls]
        if logged != label:
            stand_in.waiting = label, supply
            raise self._mismatch(stand_in, logged)
        stand_in.calls += 1
        return parts

    def _mismatch(self, stand_in: StandIn, label: str) -> FailureError:
        theirs = stand_in.waiting[0] if stand_in.waiting else "its end"
        return FailureError(
            f"in {self.name}, rank {self._world.rank} is at {label} and rank {stand_in.view.rank} "
            f"is at {theirs}; every rank must make the same collective calls"
        )

    def _stand_in(self, rank: int) -> StandIn:
        if rank not in self._stand_ins:
            for each in self._earlier:
                each._redo(rank)
            self._start(self._states.host(rank))
        return self._stand_ins[rank]

    def _start(self, view: HostedRank) -> StandIn:
        def work() -> object:
            with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
                return self._work()

        view.begin(self._inherited, self._private())
        self._stand_ins[view.rank] = StandIn(self._world, view, work, self._states.device)
        return self._stand_ins[view.rank]

    def keep_start(self) -> None:
        """Before `finish`, if this is to be another round's `earlier`."""
        self._at_start = copy.deepcopy(self._states.by_rank)

    def _redo(self, rank: int) -> None:
        if rank not in self._reports:
            self._reports[rank] = b""
            self._outer, self._world.round = self._world.round, self
            with contextlib.closing(self):
                self._start(HostedRank(self._states, rank, self._at_start[rank])).advance()

    def report_of(self, rank: int, result: object = None) -> bytes:
        """`result` is that of this worker's own rank."""
        if rank in self._reports:
            return self._reports[rank]
        if rank == self._world.rank:
            changes = self._states.own.changes()
        else:
            stand_in = self._stand_in(rank)
            stand_in.advance()
            if not stand_in.ended:
                raise self._mismatch(stand_in, "its end")
            stand_in.view.enter()
            changes, result = stand_in.view.changes(), stand_in.result
            stand_in.view.leave()
        self._reports[rank] = report(changes, result)
        return self._reports[rank]

    def finish(self, result: object = None) -> list[Any]:
        """Returns every rank's result."""
        channel = self._world.channel
        label = f"the end of {self.name}"
        return self.publish(channel.exchange(label, lambda v: self.report_of(v, result), True))

    def publish(self, reports: list[bytes]) -> list[Any]:
        results = []
        for rank, data in enumerate(reports):
            changes, result = read_report(data)
            view: RankView | None = None
            if data == self._reports.get(rank):
                is_own = rank == self._world.rank
                view = self._states.own if is_own else self._stand_ins[rank].view
            self._states.publish(rank, changes, view)
            results.append(result)
        self.close()
        return results

    def close(self) -> None:
        """On every worker, as when a loop is left early. It does nothing after `finish`."""
        while self._stand_ins:
            rank, stand_in = next(iter(self._stand_ins.items()))
            stand_in.cancel()
            del self._stand_ins[rank]
        if self._world.round is self:
            self._world.round = self._outer


def for_each_rank(
    states: States,
    name: str,
    function: Callable[[], _Result],
    private: Callable[[], Iterable[object]] = tuple,
) -> _Result:
    """Calls `function` as a round of one segment, and returns this worker's own result."""
    world = states.world
    # It is part of a rank's work already, or in the middle of a round, where nothing is published.
    if world.collector is not None or world.round is not None:
        return function()

    def work() -> None:
        with world.segment():
            function()

    with contextlib.closing(Round(states, name, work, private)) as one:
        with one.segment():
            result = function()
        one.finish()
    return result
