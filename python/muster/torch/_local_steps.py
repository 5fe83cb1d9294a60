"""LocalSGD, DiLoCo and streaming DiLoCo: members train apart, and now and then average.

A step of Muster's is here one *round*: some local steps, and then one fragment's average. The
replica's state is the global model, which all members share; the program's model is a local copy.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from muster import _events, _replica, _step
from muster._arguments import at_least, flag
from muster._errors import FailureError, InvalidArgumentError
from muster._native import core
from muster._shared_work import exchange
from muster.torch import _discovery
from muster.torch._base import TorchReplica, refuse_options
from muster.torch._data import BatchSource
from muster.torch._global_model import GlobalModel
from muster.torch._local_state import LocalCheckpoints
from muster.torch._names import object_names
from muster.torch._objects import Objects
from muster.torch._round_shares import RoundShares, Share
from muster.torch._seeds import Seeds
from muster.torch._shards import local
from muster.torch._state import State
from muster.torch._stream import Stream
from muster.torch._trees import portable


class LocalStep:
    """One step that this member takes by itself, which `DiLoCo.steps` yields. It needs no commit.

    `number` counts local steps from zero. `members` is the number of members that began the round,
    and `member_index` is the position among them of the one whose share this is.
    """

    def __init__(
        self, number: int, share: Share, model: nn.Module, source: BatchSource, seeds: Seeds
    ) -> None:
        self.number = number
        self.member_index, self.members = share
        self._share, self._model, self._source, self._seeds = share, model, source, seeds
        self._weight = 1
        self._stops = False

    def stop(self) -> None:
        """Ends the job for every member once the round of this step has been averaged."""
        self._stops = True

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yields this member's part of `range(count)`. Afterwards the gradients are their mean."""
        return self._loop(at_least("count", count, 1), lambda index: index)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yields this member's micro-batches from a loader whose `batch_sampler` is a `Sampler`."""
        if isinstance(loader, Stream):
            raise InvalidArgumentError(
                "DiLoCo's members cannot share a Stream, as they meet only once in a round; use a "
                "Sampler, or choose the data from step.number and step.micro_batches()"
            )
        return self._loop(*self._source.open(loader, self.number, self._share.of))

    def _loop(self, count: int, fetch: Callable[[int], Any]) -> Iterator[Any]:
        share = self._share.of(count)
        self._weight = len(share)
        for index in share:
            batch = fetch(index)
            self._seeds.set(self.number, index)
            yield batch
        if len(share) > 1:
            for parameter in self._model.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(len(share))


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


class DiLoCo(TorchReplica):
    """A `muster.Replica` whose members train apart, and then take one outer optimizer's step.

    Args:
        model: The model that this member trains.
        outer_optimizer: A function that makes an optimizer from the global parameters. Their
            gradient is the members' mean distance from them.
        sync_every: The local steps between two averages of a parameter.
        scheduler: The local optimizer's scheduler. Step it once in each step, and Muster brings it
            up to date after a restart. By default Muster finds it.
        fragments: For streaming DiLoCo: modules or lists of parameters that take turns to be
            averaged, each once in `sync_every` steps. The default is the whole model.
        delay: How many local steps run while a fragment's average is in flight.
        alpha: The fraction of its local value that a fragment keeps after an average.
        quantized: Sends 8 bits for each element of an average.
        seed: As in `Replica`.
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
        seed: int | Literal["auto"] | None = "auto",
        checkpoint_every: int = 1000,
        **options: Any,
    ) -> None:
        _discovery.check_model(model)
        _discovery.own_memory([model])
        refuse_options(options, "initial_step")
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
        self._scheduler = scheduler
        self._stops = False  # A round that is redone makes no local steps again.
        self._outer = outer_optimizer(self._global.parameters)
        self._rounds_done: int | None = None  # Unless the member is in the middle of a round.
        rounds = -(-at_least("checkpoint_every", checkpoint_every, 1) // self._round_steps)
        devices = [local(each).device for each in model.parameters()]
        # A learner could not replay a round without taking local steps.
        own = {"checkpoint_every": rounds, "heal_in_background": False}
        super().__init__(model, devices, seed, {**options, **own})

    def steps(self, total: int) -> _replica.Steps[LocalStep]:  # type: ignore[override]
        """Yields this member's steps, each with no gradients. The model ends as the global one."""
        return _replica.Steps(lambda: self._local_steps(total))

    def _prepare(self) -> State:
        found = _discovery.Survey().left_out(self._model, [])
        schedulers = [each for each in found if isinstance(each, LRScheduler)]
        if odd := [each for each in schedulers if each is not self._scheduler]:
            if len(schedulers) > 1:
                raise InvalidArgumentError(
                    "DiLoCo brings one scheduler up to date after a restart, and the script has "
                    f"{len(schedulers)}; join them in a ChainedScheduler or a SequentialLR"
                )
            self._schedule = _Schedule(odd[0])
        optimizers = [each for each in found if isinstance(each, Optimizer)]
        self._inner = Objects(object_names(self._model, list(optimizers)))
        self._local = None
        if folder := self._handle.checkpoint_folder():
            place = folder, self.rank, self.ranks_per_replica
            self._local = LocalCheckpoints(*place, self._local_state)
        given = {
            "round": _RoundLength(self._round_steps),
            "model": self._global,
            "outer": self._outer,
        }
        objects = Objects({**given, "fragments": self._global.partition}, self._global.names)
        state = State(objects, self._seeds, optional=frozenset(["fragments"]))
        state.before_save = (
            self._write_local
        )  # Every member saves, to compare, before a checkpoint.
        self._use(state, given, [])
        self._source = BatchSource(self._seeds, state.data, lambda: None)
        return state

    def _local_state(self) -> object:
        state = {name: self._inner.save(name) for name in self._inner.optimizers}
        if self._alpha or len(self._global.fragments) > 1:  # It is then not the global one.
            state |= {"model": self._inner.save("model"), "weights": self._global.weights}
        return portable(state)

    def _write_local(self, only_if_cheap: bool = False) -> None:
        if self._local and self._rounds_done:
            self._local.write(self._rounds_done, only_if_cheap)

    def _read_local(self, rounds: int) -> None:
        state, is_current = (self._local and self._local.read(rounds)) or ({}, False)
        for name, optimizer in self._inner.optimizers.items():
            if name in state:  # The script's settings hold, and its scheduler brings the rates.
                optimizer.load_state_dict({**state[name], "param_groups": optimizer.groups()})
            elif self._local:
                _events.logger.warning("rank %d's %s begins with no moments", self.rank, name)
        if is_current and "model" in state:
            self._inner.load("model", state["model"])
            self._global.weights = state["weights"]

    def _local_steps(self, total: int) -> Iterator[LocalStep]:
        self._check_not_finished()
        state, shares, loads = self._prepare(), RoundShares(), None
        assert self._callbacks is not None
        rounds = self._attempts(-(-total // self._round_steps))
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, state, "before_save", None)
            stack.enter_context(self._seeds.preserved())
            stack.callback(self._write_local)
            stack.enter_context(contextlib.closing(self._source))
            for round_ in stack.enter_context(contextlib.closing(rounds)):
                if loads != self._callbacks.loads:
                    shares.forget()
                    if round_.number and (loads is None or self._callbacks.source):
                        self._read_local(round_.number)
                    loads = self._callbacks.loads
                state.log_notes(round_.member_index == 0 and self.shard == 0)
                yield from self._run(round_, total, state, shares)
            if loads is None:
                self._log_idle_run(state)
        self._global.overwrite_local()

    def _run(
        self, round_: _step.Step, total: int, state: State, shares: RoundShares
    ) -> Iterator[LocalStep]:
        first = round_.number * self._round_steps
        end = min(first + self._round_steps, total)
        fragments = self._global.fragments
        # The last round averages all, and at its end, or training would be left out of the result.
        due = fragments if end == total else [fragments[round_.number % len(fragments)]]
        unsent = list(due)
        if not (had_trained := shares.has_trained(round_)):
            state.data.begin(first)
        own = shares.claim(round_, self._on_all_shards)
        if had_trained and not shares.has_trained(round_):
            self._global.overwrite_local()
        for share in own:
            self._rounds_done = None
            if shares.has_trained(round_):  # This share begins where its member would have.
                self._global.set_aside()
            for number in range(first, end):
                if number == end - self._delay and end < total and share == own[-1]:
                    unsent.pop().send(round_, self._quantized)
                if self._schedule:
                    self._schedule.move_to(number)
                self._model.zero_grad()
                yield (step := LocalStep(number, share, self._model, self._source, self._seeds))
                if self._left:
                    return
                self._stops |= step._stops
                for each in fragments:
                    each.weight += step._weight
            shares.finish(share)
        self._global.check_frozen()
        if own and self.ranks_per_replica == 1:
            _discovery.check_no_sync_batch_norm(_discovery.sync_batch_norms([self._model]))
        for each in unsent:
            each.send(round_, self._quantized)
        changes = exchange(round_, "the end of the round", state.changes(False)) or []
        if reason := state.data.veto_reason(changes):
            return round_.veto(reason)
        if self._stops:
            round_.stop()
        if round_.commit():
            for each in due:
                each.update(self._outer, self._alpha)
            state.apply(changes, first)
            state.log_notes(round_.member_index == 0 and self.shard == 0)
            self._rounds_done = round_.number + 1
            self._write_local(only_if_cheap=not core.is_signal_pending())
        return None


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
