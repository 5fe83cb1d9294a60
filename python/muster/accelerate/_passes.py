"""Runs the body of a script's own loop once for each rank that this worker does the work of.

That body is no function that a stand-in could call. So the loader yields a hosted rank's batches
too, in a further *pass*. All workers make as many passes, and one with no rank left repeats one.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from muster.accelerate._loader import Batch, Loader
from muster.torch._world import generators
from muster.torch._world.channel import Supply
from muster.torch._world.refusals import refuse
from muster.torch._world.rounds import read_report, report
from muster.torch._world.states import HostedRank, RankView, States
from muster.torch._world.training import Training

_GATHERS = ("all_", "gather", "reduce")
_IDLE = -1


class Passes:
    """For one batch of an evaluation, or for the micro-batches of one step.

    It is a step once the body calls `backward`. `training` is given if that is expected.
    """

    def __init__(
        self,
        states: States,
        loader: Loader,
        index: int,
        training: Training | None,
        before_repeat: Callable[[], None],
    ) -> None:
        self._states, self._world, self.loader = states, states.world, loader
        self._training, self._before_repeat = training, before_repeat
        self.start = self.index = index
        self.is_last = self.is_done = False
        self.has_backward = False  # For the batch that the body has now.
        self._rank = _IDLE
        self._view: HostedRank | None = None
        # By rank. Rank 0's are with the generators as they were after each was read.
        self._batches: dict[int, list[tuple[Batch, generators.State | None]]] = {}
        self._source = _IDLE  # The rank whose batches this pass has.
        self._calls: Counter[str] = Counter()
        self.has_gradients = self._pass_is_over = False

        # In a step.
        self._known: dict[tuple[str, int], dict[int, bytes]] = {}  # Each call's parts, by rank.
        self._tries: Counter[int] = Counter()
        self._is_guess = False  # This pass has been answered for a rank that has had none yet.
        self._random: generators.State = {}  # The rest of the body draws from it for nothing.
        self._finished: dict[int, tuple[bytes, RankView]] = {}

        # In an evaluation.
        self._next_rank = 0  # Those before it are done.
        self._given: dict[int, int] = {}  # For each gather, how many ranks the script has had.
        self._gathers = 0
        self._present: set[int] = set()

        if training is not None:
            training.batch.begin()

    @property
    def is_step(self) -> bool:
        return self._training is not None

    @property
    def awaits_others(self) -> bool:
        """Whether the body would have made its update by now, if no rank were gone."""
        return self._pass_is_over and not self.is_done

    @property
    def is_logged(self) -> bool:
        """Of a step's passes, one has the values that the body would have logged."""
        if self._pass_is_over or not self.is_step:
            return self.is_done or not self.is_step
        return self._rank == self._world.role and not self._is_guess

    def __iter__(self) -> Iterator[Any]:
        try:
            while not self.is_done:
                self._begin(self._plan())
                for offset in itertools.count():
                    if (batch := self._batch(offset)) is None:
                        self.is_last = True
                        return
                    self.index, self.is_last = self.start + offset, batch.is_last
                    self.has_backward = False
                    self._show(self.is_step)
                    yield self.loader.announce(batch)
                    if self._pass_is_over or not self.has_gradients:
                        break
                if not self.has_gradients:
                    self._end_evaluation()
                elif not self.is_done:
                    generators.restore(self._random, self._states.device)
                    self._before_repeat()
        finally:
            self._leave()
            if self.has_gradients and not self.is_done and self._training is not None:
                self._training.batch.gradients.discard()

    def _own_ranks(self) -> list[int]:
        """That of the worker's role is last, as its values are the ones that the script logs."""
        world = self._world
        return sorted([world.rank, *world.channel.hosted], key=lambda rank: rank == world.role)

    def _plan(self) -> int:
        world = self._world
        if self.is_step:
            left = [rank for rank in self._own_ranks() if rank not in self._finished]
            return min(left, key=self._tries.__getitem__, default=_IDLE)
        if not self.loader.gathers:
            return next(rank for rank in self._own_ranks() if rank not in self._tries)
        # In order, so that what the script gathers is in the order of the data.
        rank = self._next_rank + world.channel.present.index(world.rank)
        return rank if rank < world.size else _IDLE

    def _begin(self, rank: int) -> None:
        states, world, training = self._states, self._world, self._training
        self._rank, self._gathers = rank, 0
        self._calls.clear()
        self._tries[rank] += 1
        self._is_guess = self._pass_is_over = self.has_gradients = False
        if rank != _IDLE:
            self._source, self._batches[rank] = rank, []
        elif self.is_step and world.role in self._batches:
            self._source = world.role
        if rank != world.rank:
            self._view = HostedRank(states, world.rank) if rank == _IDLE else states.host(rank)
            self._view.begin({}, training.batch.with_buffers if training else ())
            self._view.enter()
            if training is not None:
                training.batch.reset_buffers()

    def _leave(self) -> None:
        if self._view is not None:
            self._view.leave()
            self._view = None

    def _show(self, as_rank: bool) -> None:
        world = self._world
        world.show(self._rank if as_rank and self._rank != _IDLE else world.role)

    def _batch(self, offset: int) -> Batch | None:
        batches, device = self._batches[self._source], self._states.device
        if offset == len(batches):
            if self._rank == _IDLE or (read := self.loader.batch(self.start + offset)) is None:
                return None
            may_repeat = self._rank == 0 and self.is_step
            batches.append((read, generators.capture(device) if may_repeat else None))
        batch, random = batches[offset]
        if self._rank == _IDLE and random is not None:
            generators.restore(random, device)
        # The body may take entries out of it.
        is_open = isinstance(batch.data, MutableMapping | list)
        return batch._replace(data=copy.copy(batch.data)) if is_open else batch

    def collect(self, label: str, supply: Supply) -> list[bytes]:
        """Answers a collective call of the body."""
        world = self._world
        if not label.startswith(_GATHERS):
            return world.channel.exchange(label, supply)
        own = b"%d\n" % self._rank + supply(max(self._rank, 0))
        parts = world.channel.exchange(label, lambda v: own if v == world.rank else b"", True)
        pairs = [(int(head), data) for head, _, data in (p.partition(b"\n") for p in parts if p)]
        self._calls[label] += 1
        key = f"{self.index} {label}", self._calls[label]
        known = self._known.setdefault(key, {}) if self.is_step else {}
        known.update(pairs)
        self._present &= set(known)
        ranks = range(world.size)
        if any(rank not in known for rank in ranks) and not self._pass_is_over:
            self._is_guess |= self._tries[self._rank] == 1
        if not self.is_step or self.has_backward:
            self._show(as_rank=False)
        return [known.get(rank, pairs[0][1]) for rank in ranks]

    def gather(self, call: Callable[[], Any]) -> tuple[Any, range]:
        """In an evaluation: also returns the ranks whose parts the script has yet to get."""
        self._present = set(range(self._world.size))
        result = call()
        start = stop = max(self._next_rank, self._given.get(self._gathers, 0))
        while stop in self._present:
            stop += 1
        self._given[self._gathers] = stop
        self._gathers += 1
        return result, range(start, stop)

    def _end_evaluation(self) -> None:
        states, world, view = self._states, self._world, self._view
        self.loader.gathers = bool(self._calls)
        if self.is_step or not self._calls:  # The workers need not even have as many batches.
            self._leave()
            if view is not None and self._rank != _IDLE:
                states.keep(view)
            self.is_done = self.is_step or set(self._own_ranks()) <= set(self._tries)
            return
        own = b"" if self._rank == _IDLE else report((view or states.own).changes(), self._rank)
        self._leave()
        label = "the end of a batch of evaluation"
        parts = world.channel.exchange(label, lambda v: own if v == world.rank else b"", True)
        changes = {rank: each for each, rank in (read_report(part) for part in parts if part)}
        first = self._next_rank
        while self._next_rank in changes:
            rank, self._next_rank = self._next_rank, self._next_rank + 1
            states.publish(
                rank, changes[rank], (view or states.own) if rank == self._rank else None
            )
        is_counted = first <= world.rank < self._next_rank
        if is_counted != (self._rank == world.rank) and states.has_begun:
            states.take_own()
        self.is_done = self._next_rank == world.size

    def backward(self, training: Training, run: Callable[[], None], is_last: bool) -> bool:
        """Returns whether the gradients are now the mean over all ranks."""
        world = self._world
        if self.has_backward:
            raise refuse(
                "a loop with two backward passes for one batch, or one that reads batches ahead",
                "; add the losses up, and use accelerator.accumulate()",
            )
        if self._training is None:  # Its rank was chosen for an evaluation.
            self._training = training
            training.batch.begin()
            self._is_guess = len(world.channel.present) < world.size
        self.has_backward = self.has_gradients = True
        counts = self._rank != _IDLE and not self._is_guess
        if counts:
            training.batch.before_backward(is_last)
            run()
        if is_last:
            self._end_pass(training, counts)
            self.is_done = self._reduce(training)
            if not self.is_done:
                self._random = generators.capture(self._states.device)
        self._show(as_rank=False)
        return self.is_done

    def _end_pass(self, training: Training, counts: bool) -> None:
        self._pass_is_over = True
        view = self._view or self._states.own
        if counts:
            training.batch.gradients.set_aside(is_last=not training.channel.hosted)
            if self._view is not None:
                training.batch.keep_buffers()
            self._finished[self._rank] = report(view.changes(), None), view
        else:
            training.batch.gradients.discard()
        self._leave()
        if not counts and self._rank == self._world.rank:  # It starts over.
            training.batch.restore_buffers()
            self._states.take_own()

    def _reduce(self, training: Training) -> bool:
        channel, finished = training.channel, self._finished

        def is_ready(rank: int) -> bytes:
            # The script logs the last pass's loss, so the main worker ends with rank 0's.
            return b"1" * (rank in finished and (rank != 0 or self._source == 0))

        while True:
            if len(channel.present) < channel.size:
                ready = channel.attempt("the end of a pass", is_ready)
                if ready is not None and not all(ready):
                    return False
                if channel.was_passed_on:
                    continue
            if (reports := training.batch.try_reduce(lambda rank: finished[rank][0])) is not None:
                break
        for rank, data in enumerate(reports):
            view = finished[rank][1] if rank in finished else None
            self._states.publish(rank, read_report(data)[0], view)
        return True
