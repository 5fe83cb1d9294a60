"""LocalSGD, DiLoCo and streaming DiLoCo: members train apart, and now and then average.

A step of Muster's is here one *round*: some local steps, and then one fragment's average. The
replica's state is the global model, which all members share; the program's model is a local copy.
"""

from __future__ import annotations

import array
import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from muster import _replica
from muster._arguments import flag
from muster._errors import FailureError, InvalidArgumentError
from muster.torch._data import BatchSource, at_least
from muster.torch._global_model import GlobalModel
from muster.torch._replica import check_model, refuse_options
from muster.torch._shards import local
from muster.torch._state import State


class LocalStep:
    """One step that this member takes by itself, which `DiLoCo.steps` yields. It needs no commit.

    `number` counts local steps from zero. `members` is the number of members that train, and
    `member_index` is this one's position among them.
    """

    def __init__(
        self, number: int, round_: _replica.Step, model: nn.Module, source: BatchSource
    ) -> None:
        self.number = number
        self.members = round_.active_members
        self.member_index = round_.member_index
        self._round, self._model, self._source = round_, model, source
        self._weight = 1
        self._stops = False

    def stop(self) -> None:
        """Ends the job for every member once the round of this step has been averaged."""
        self._stops = True

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yields this member's part of `range(count)`. Afterwards the gradients are their mean."""
        share = self._round.share(at_least("count", count, 1))
        self._weight = len(share)
        for index in share:
            self._source.seed(self.number, index)
            yield index
        if len(share) > 1:
            for parameter in self._model.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(len(share))

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yields this member's micro-batches from a loader whose `batch_sampler` is a `Sampler`."""
        return self._source.batches(loader, self.number, self._round.share, self.micro_batches)


class _Schedule:
    """Brings the local optimizer's scheduler to a step that this member has not reached itself."""

    def __init__(self, scheduler: LRScheduler) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InvalidArgumentError("the scheduler must go by the number of steps alone")
        self._scheduler = scheduler
        self._first = copy.deepcopy(scheduler.state_dict())
        self._settings = [
            copy.deepcopy({key: value for key, value in group.items() if key != "params"})
            for group in scheduler.optimizer.param_groups
        ]
        self._at = 0

    def move_to(self, number: int) -> None:
        if number < self._at:
            self._scheduler.load_state_dict(copy.deepcopy(self._first))
            groups = self._scheduler.optimizer.param_groups
            for group, settings in zip(groups, self._settings, strict=True):
                group.update(copy.deepcopy(settings))
            self._at = 0
        if number > self._at:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It wants the optimizer to have stepped.
                for _ in range(number - self._at):
                    self._scheduler.step()
        self._at = number + 1  # The program takes this step.


class _RoundLength:
    """A checkpoint counts rounds, which stand for other steps if their length changes."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def state_dict(self) -> int:
        return self._steps

    def load_state_dict(self, steps: int) -> None:
        if steps != self._steps:
            raise FailureError(
                f"this replica averages every {self._steps} steps, and the job every {steps}; keep "
                "sync_every and the number of fragments as they were"
            )


class DiLoCo(_replica.Replica):
    """A `muster.Replica` whose members train apart, and then take one outer optimizer's step.

    Args:
        model: The model that this member trains.
        outer_optimizer: A function that makes an optimizer from the global parameters. Their
            gradient is the members' mean distance from them.
        sync_every: The local steps between two averages of a parameter.
        scheduler: The local optimizer's scheduler. Step it once in each step, and Muster brings it
            up to date after a restart.
        fragments: For streaming DiLoCo: modules or lists of parameters that take turns to be
            averaged, each once in `sync_every` steps. The default is the whole model.
        delay: How many local steps run while a fragment's average is in flight.
        alpha: The fraction of its local value that a fragment keeps after an average.
        quantized: Sends 8 bits for each element of an average.
        seed: Seeds torch's generators for each micro-batch. None leaves them alone.
        checkpoint_every: The local steps between two checkpoints, rounded up to whole rounds.
        **options: The options of `muster.Replica`, apart from `buffers`, `in_place` and
            `initial_step`.
    """

    def __init__(
        self,
        model: nn.Module,
        outer_optimizer: Callable[[list[nn.Parameter]], Optimizer],
        *,
        sync_every: int,
        scheduler: LRScheduler | None = None,
        fragments: Sequence[nn.Module | Iterable[nn.Parameter]] | None = None,
        delay: int = 0,
        alpha: float = 0.0,
        quantized: bool = False,
        seed: int | None = 0,
        checkpoint_every: int = 1000,
        **options: Any,
    ) -> None:
        check_model(model)
        refuse_options(options, "buffers", "in_place", "initial_step")
        if not callable(outer_optimizer):
            raise TypeError(
                "outer_optimizer must make an optimizer from parameters, as does "
                "functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)"
            )
        self._global = GlobalModel(model, [model] if fragments is None else fragments)
        count = len(self._global.fragments)
        self._round_steps, rest = divmod(at_least("sync_every", sync_every, 1), count)
        if rest:
            raise InvalidArgumentError(
                f"sync_every is {sync_every}, no multiple of {count} fragments"
            )
        if not 0 <= delay < self._round_steps:
            raise InvalidArgumentError(
                f"delay is {delay}; it must be less than the {self._round_steps} steps between two "
                "fragments' turns"
            )
        if not 0 <= alpha <= 1:
            raise InvalidArgumentError(f"alpha is {alpha}; it must be from 0 to 1")
        self._model, self._delay, self._alpha = model, delay, alpha
        self._quantized = flag("quantized", quantized)
        self._schedule = None if scheduler is None else _Schedule(scheduler)
        self._stops = False  # A round that is redone makes no local steps again.
        self._outer = outer_optimizer(self._global.parameters)
        state = State(
            {"round": _RoundLength(self._round_steps), "model": self._global, "outer": self._outer}
        )
        rounds = -(-at_least("checkpoint_every", checkpoint_every, 1) // self._round_steps)
        super().__init__(
            (state.save, state.load), in_place=True, checkpoint_every=rounds, **options
        )
        devices = [local(each).device for each in model.parameters()]
        self._source = BatchSource(seed, devices, self.shard, self.ranks_per_replica)

    def steps(self, total: int) -> _replica.Steps[LocalStep]:  # type: ignore[override]
        """Yields this member's steps, each with no gradients. The model ends as the global one."""
        return _replica.Steps(lambda: self._local_steps(total))

    def _local_steps(self, total: int) -> Iterator[LocalStep]:
        rounds = self._attempts(-(-total // self._round_steps))
        with contextlib.closing(rounds), contextlib.closing(self._source):
            for round_ in rounds:
                yield from self._run(round_, total)
        self._global.overwrite_local()

    def _has_local_steps(self, round_: _replica.Step) -> bool:
        """If only the average failed, the others do not wait for a newcomer to make the steps."""
        done = self._global.trained_round == round_.number
        anyone = array.array("b", [done])
        round_.allreduce(anyone, "max")
        # The ranks of one replica must make the same steps, and only some may have seen a failure.
        pointless = (anyone[0] or round_.failed) and self.ranks_per_replica == 1
        return not (done or pointless or round_.spare)

    def _run(self, round_: _replica.Step, total: int) -> Iterator[LocalStep]:
        first = round_.number * self._round_steps
        end = min(first + self._round_steps, total)
        fragments = self._global.fragments
        # The last round averages all, and at its end, or training would be left out of the result.
        due = fragments if end == total else [fragments[round_.number % len(fragments)]]
        unsent = list(due)
        for number in range(first, end) if self._has_local_steps(round_) else ():
            if number == end - self._delay and end < total:
                unsent.pop().send(round_, self._quantized)
            if self._schedule:
                self._schedule.move_to(number)
            self._model.zero_grad()
            yield (step := LocalStep(number, round_, self._model, self._source))
            if self._left:
                return
            self._stops |= step._stops
            for each in fragments:
                each.weight += step._weight
            self._global.trained_round = round_.number
        self._global.check_frozen()
        for each in unsent:
            each.send(round_, self._quantized)
        if self._stops:
            round_.stop()
        if round_.commit():
            for each in due:
                each.update(self._outer, self._alpha)


class LocalSGD(DiLoCo):
    """A `DiLoCo` whose members all take the plain mean of their models.

    Args:
        model: The model that this member trains.
        sync_every: The local steps between two averages.
        **options: The other options of `DiLoCo`.
    """

    def __init__(self, model: nn.Module, *, sync_every: int, **options: Any) -> None:
        outer = functools.partial(torch.optim.SGD, lr=1.0)
        super().__init__(model, outer, sync_every=sync_every, **options)
