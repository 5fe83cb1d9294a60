"""One run of a framework's training loop, as the steps of a replica."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from muster import _events
from muster._errors import FailureError, InvalidArgumentError, JobFinished, Left
from muster._outline import decode, encode
from muster._replica import Replica
from muster.torch import _discovery
from muster.torch._attributes import Attributes
from muster.torch._base import refuse_options
from muster.torch._buffers import Buffers
from muster.torch._names import Stateful, buffer_names, object_names
from muster.torch._objects import Objects
from muster.torch._state import RECORD, check_same_objects
from muster.torch._trees import conform, portable
from muster.torch._world.attributes import Key
from muster.torch._world.channel import Supply
from muster.torch._world.data import RankData
from muster.torch._world.gradients import Gradients
from muster.torch._world.read_ahead import ReadAhead
from muster.torch._world.rounds import Round
from muster.torch._world.states import States
from muster.torch._world.step_channel import StepChannel

NO_END = 2**60
_WORLD = "world"
_FORMAT = 1
_STEP = "a step's micro-batches"


def refuse(what: str, advice: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(f"Muster cannot keep {what} running through failures{advice}")


def _check(model: nn.Module, others: Iterable[object]) -> None:
    _discovery.check_model(model)
    if _discovery.sync_batch_norms([model]):
        raise refuse("SyncBatchNorm", "; use BatchNorm or GroupNorm")
    if any(type(each).__name__ in ("DTensor", "FlatParameter") for each in model.parameters()):
        raise refuse("a framework's sharded model", "; use muster.torch.Replica for FSDP2")
    for each in others:
        if (name := type(each).__name__).startswith(("ZeroRedundancy", "LBFGS", "LayerWise")):
            raise refuse(name, "; choose another optimizer")
        if name.endswith("Lomo"):
            raise refuse(name, ", as it updates the weights in the backward pass")


def _held_objects(states: States, known: list[Any]) -> list[Stateful]:
    """Those with a state that a callback holds, such as a moving average of the model."""
    parameters = {p for each in known if isinstance(each, nn.Module) for p in each.parameters()}
    found: dict[int, Any] = {}
    for part in states.shared_parts().values():
        for _, value in part.items() if part.names is None else ():
            if isinstance(value, nn.Module):
                own = set(value.parameters())
                is_new = bool(own) and own.isdisjoint(parameters)
            else:
                is_new = hasattr(type(value), "load_state_dict") and not isinstance(
                    value, DataLoader | IterableDataset | Optimizer
                )
            if is_new and not any(value is each for each in known):
                found[id(value)] = value
    return list(found.values())


class Training:
    """A step runs from one global batch to the next, with the update, logs and saves between.

    A newcomer is let in only between two steps, where the framework is about to read a batch.
    `step` is how many the framework has done, if it has resumed from a checkpoint of its own.
    """

    def __init__(
        self,
        states: States,
        model: nn.Module,
        others: Iterable[Stateful | None],
        options: Mapping[str, Any],
        step: int = 0,
        total: int = NO_END,
    ) -> None:
        self.states, self._world, self._model = states, states.world, model
        given = [each for each in others if each is not None]
        _check(model, given)
        refuse_options(options, "buffers", "in_place", "initial_step", "ranks_per_replica")
        modules = [model, *(each for each in given if isinstance(each, nn.Module))]
        named = object_names(model, [*given, *_held_objects(states, [model, *given])])
        self.objects = Objects(named)
        _discovery.own_memory(self.objects.modules.values())
        trained = {name: each for name, each in named.items() if any(each is m for m in modules)}
        self._buffers = Buffers(names := buffer_names(trained), [states.device], exact=False)
        self.with_buffers = list(dict.fromkeys(module for module, _ in names))
        self._first_buffers: list[dict[str, Any]] | None = None  # Those of a hosted rank 0.
        self.gradients = Gradients(modules, self._world.size)
        self._attributes = Attributes(self.objects.modules)
        self._first_step = step
        self.is_finished = self._is_closed = self._has_trained = self._is_published = False

        self._world.before_training()
        self._read_ahead = ReadAhead(states)
        self._read_ahead.catch_up()
        states.forget()
        states.publish_shared(states.shared_changes(), -1)
        own = weakref.proxy(self)
        self._replica = Replica(
            (lambda: own._save(), lambda state: own._load(state)),
            in_place=True,
            initial_step=step,
            **options,
        )
        if self._replica.ranks_per_replica > 1:
            self.abandon()
            raise refuse("a framework with --ranks-per-replica", "; use muster.torch.Replica")
        self.channel = StepChannel(
            self._replica, max(total, step), self._world.start, self._attributes.share
        )
        self.channel.before_exchange = self.gradients.before_exchange

    def _weight_copies(self) -> dict[str, Any]:
        """The callbacks' attributes that have a tensor for each weight, and are too large to send
        in every step."""
        weights = list(self._model.parameters())
        trained = sum(each.requires_grad for each in weights)
        sizes = {len(weights), trained, len(self._model.state_dict())}
        found = {}
        for name, part in self.states.shared_parts().items():
            for attribute, value in part.items():
                if isinstance(value, list | dict) and len(value) in sizes:
                    values = list(value.values() if isinstance(value, dict) else value)
                    if all(isinstance(each, Tensor) for each in values) and any(
                        each.ndim > 1 and each.shape == weight.shape
                        for each in values
                        for weight in weights[:4]
                    ):
                        found[json.dumps([name, attribute])] = value
        return found

    def _save(self) -> dict[str, Any]:
        objects = self.objects
        world = {
            "format": _FORMAT,
            "states": self.states.state_dict(),
            "size": self._world.size,
            "frozen": sorted(name for p, name in objects.names.items() if not p.requires_grad),
            "copies": portable(self._weight_copies()),
        }
        saved = {name: portable(objects.save(name)) for name in objects.objects}
        return {RECORD: {"format": 2}, _WORLD: world, **saved}

    def _load(self, state: dict[str, Any]) -> None:
        objects = self.objects
        check_same_objects({RECORD, _WORLD, *objects.objects}, set(state))
        world = state[_WORLD]
        if world["format"] != _FORMAT:
            raise FailureError(
                f"the checkpoint's ranks have format {world['format']}, and this release reads up "
                f"to {_FORMAT}. Use the release of Muster that wrote it, or a later one"
            )
        if world["size"] != self._world.size:
            raise FailureError(
                f"the job's state is that of {world['size']} ranks, and this run has "
                f"{self._world.size}, which changes the global batch. To go on with that, give "
                "Muster another folder, and resume from the framework's own checkpoint"
            )
        for name in (*objects.modules, *objects.optimizers, *objects.others):
            objects.load(name, state[name])
        for parameter, name in objects.names.items():
            parameter.requires_grad_(name not in world["frozen"])
        self.states.load_state_dict(world["states"])
        self._copies = world["copies"]

    def join(self, expects_state: bool = False) -> bool:
        """Returns whether the job has begun already. The framework must then `restore`.

        `expects_state` says that the framework's own checkpoint was left unread, for the job's.
        """
        self._save()  # A fault in it should show now, and not at the first heal.
        self._begin_step()
        has_begun, channel = self.states.has_begun, self.channel
        if not (has_begun or self.is_finished) and (
            channel.step.number != self._first_step or (expects_state and len(channel.present) == 1)
        ):
            raise FailureError(
                "the job begins from another of the framework's checkpoints than this worker has "
                "read, so it must start again"
            )
        self._world.use(channel)
        self._world.note_training()
        return has_begun

    def restore(self, before_own: Callable[[], None] = lambda: None) -> None:
        """Gives the framework's objects the job's values. `before_own` may add such objects."""
        self.states.take_shared()
        parts = self.states.shared_parts()
        for key, value in self._copies.items():
            name, attribute = json.loads(key)
            values = vars(parts[name].owner)
            on_device = torch.utils._pytree.tree_map(lambda t: t.to(self.states.device), value)
            values[attribute] = conform(on_device, values.get(attribute))
        before_own()
        self.states.take_own()

    def start(self, is_restored: bool) -> None:
        """After `join`, and any `restore`."""
        if self.is_finished:
            self._close(took_part=False)
        else:
            self._world.update_main(again=is_restored)
            if not self.states.has_begun:
                self._publish()

    def _begin_step(self) -> None:
        try:
            self.is_finished = not self.channel.begin_step()
        except (Left, JobFinished) as error:
            _events.logger.warning("%s", error)
            raise SystemExit(0) from error  # The rest of the script would save other weights.

    def _publish(self) -> None:
        """All that has changed outside rounds, so that a newcomer can go on from here."""
        world, states = self._world, self.states
        changes = Round(states, "a step", lambda: None)
        shared: list[bytes] = []

        def supply(rank: int) -> bytes:
            if rank == 0 and not shared:
                states.record.main = world.rank
                shared.append(json.dumps([world.rank, states.shared_changes()]).encode())
            return (shared[0] if rank == 0 else b"") + b"\n" + changes.report_of(rank)

        parts = [each.partition(b"\n") for each in self.channel.exchange("the next step", supply)]
        changes.publish([own for _, _, own in parts])
        sender, entries = json.loads(parts[0][0].decode())
        states.publish_shared(entries, sender)
        self._is_published = True

    def next_step(self, data: RankData, index: int) -> None:
        """Before each global batch is read, which begins with the batches of that index."""
        self.states.record.reading = data.name, index
        if not self._has_trained:
            return
        self._has_trained = False
        number = self._end_step(stop=False)
        if self.is_finished or self.channel.step.number != number + 1:
            raise FailureError(
                f"the job is no longer at this worker's step {number + 1}, so it must start again"
            )
        self._world.update_main()
        self._read_ahead.post(data)

    def _end_step(self, stop: bool) -> int:
        self._publish()
        number = self.channel.step.number
        self.channel.commit(stop)
        self._attributes.is_current = True
        self._begin_step()
        return number

    def finish(self) -> None:
        if not self._is_closed:
            self._end_step(stop=True)
            if not self.is_finished:
                raise FailureError("the job goes on after this worker's training has ended")
            self._close(took_part=True)

    def _close(self, took_part: bool) -> None:
        self._is_closed = True
        self.gradients.close()
        self._replica.close()
        if took_part:
            self._world.after_training(self.channel.starts, self.channel.main)
        else:
            self._world.after_training({}, self.states.record.main or 0)

    def abandon(self) -> None:
        """After an exception. It does nothing once the training has finished."""
        if not self._is_closed:
            self._is_closed = True
            self.gradients.close()
            self._replica._close_after_error()
            self._world.drop_out()

    def begin_batch(self) -> None:
        self.gradients.begin()
        self._buffers.remember()
        self._first_buffers = None

    def open_round(
        self, work: Callable[[], object], private: Callable[[], Iterable[object]]
    ) -> Round:
        """For a global batch. `work` makes a hosted rank's forward and backward passes."""

        def work_on_buffers() -> object:
            self.reset_buffers()
            result = work()
            self.keep_buffers()
            return result

        self.begin_batch()
        inherited: dict[Key, Any] | None = {} if self._is_published else None
        self._is_published = False
        return Round(
            self.states, _STEP, work_on_buffers, lambda: [*private(), *self.with_buffers], inherited
        )

    def reset_buffers(self) -> None:
        """Gives the current rank copies of the buffers, as they were before this batch."""
        before = self._buffers.stand_ins() or {}
        for module in self.with_buffers:
            vars(module)["_buffers"] = {
                name: before[id(each)].clone() if id(each) in before else each
                for name, each in module._buffers.items()
            }

    def restore_buffers(self) -> None:
        """This worker's own, for a batch that it does again."""
        self._buffers.restore()
        self._buffers.remember()

    def keep_buffers(self) -> None:
        """After a hosted rank's batches. As under DDP, those of rank 0 count."""
        if self._world.current == 0:
            self._first_buffers = [module._buffers for module in self.with_buffers]

    def before_backward(self, is_last: bool) -> None:
        is_alone = not self.channel.hosted and len(self.channel.present) == self._world.size
        self.gradients.before_backward(self.channel.step if is_last and is_alone else None)

    def close_round(self, batch: Round, result: object = None) -> list[Any]:
        """Averages the gradients, and returns every rank's result."""
        while True:
            for rank in self.channel.hosted:
                self.gradients.set_aside(is_last=False)
                batch.report_of(rank)
            if (reports := self.try_reduce(lambda v: batch.report_of(v, result))) is not None:
                return batch.publish(reports)

    @torch.no_grad()
    def try_reduce(self, report_of: Supply) -> list[bytes] | None:
        """Once this worker has every gradient of its ranks. None: it may have more ranks now."""
        step, rank = self.channel.step, self._world.rank
        note = self.gradients.reduce(step)
        if self._first_buffers is not None:
            for module, first in zip(self.with_buffers, self._first_buffers, strict=True):
                for name, buffer in module._buffers.items():
                    if buffer is not None and buffer is not first[name]:
                        buffer.copy_(first[name])
        self._buffers.agree(step)
        own = b"" if note is None else encode(note)

        def supply(each: int) -> bytes:
            head = b"%d\n%s" % (len(own), own) if each == rank else b"\n"
            return head + report_of(each)

        if (parts := self.channel.attempt(f"the end of {_STEP}", supply)) is None:
            return None
        notes, reports = [], []
        for size, _, rest in (each.partition(b"\n") for each in parts):
            if size:
                notes.append(decode(rest[: int(size)]) if int(size) else None)
            reports.append(rest[int(size or 0) :])
        if not self.gradients.hand_out(notes):
            return None
        self._buffers.apply()
        self._has_trained = True
        return reports
