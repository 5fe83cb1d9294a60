"""The forward and backward passes of all ranks between two updates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muster._outline import decode, encode
from muster.torch._buffers import Buffers
from muster.torch._data_plane import DataPlane
from muster.torch._names import buffer_names
from muster.torch._world.attributes import Key
from muster.torch._world.channel import Supply
from muster.torch._world.gradients import Gradients
from muster.torch._world.rounds import Round
from muster.torch._world.states import States
from muster.torch._world.step_channel import StepChannel

_STEP = "a step's micro-batches"

_Values = Mapping[str, Tensor]  # Of buffers, by name.


class GlobalBatch:
    """It is one round, unless it has to *pause* for other rounds, such as an evaluation's."""

    def __init__(
        self, states: States, channel: StepChannel, modules: dict[str, Any], plane: DataPlane
    ) -> None:
        self._states, self._world, self._channel = states, states.world, channel
        self._names: dict[tuple[nn.Module, str], str] = buffer_names(modules)
        self._buffers = Buffers(self._names, [states.device], exact=False)
        self.with_buffers = list(dict.fromkeys(module for module, _ in self._names))
        self.gradients = Gradients(list(modules.values()), self._world.size, plane)
        channel.before_exchange = self.gradients.before_exchange
        channel.on_quorum.append(self.gradients.enter)
        self.is_reduced = False  # Since this was last set to False.
        self.follows_publishing = False  # No attribute has changed since the ranks' last round.
        self._earlier: list[Round] = []  # Those that have ended in a pause.
        self._at_pause: dict[int, _Values] = {}  # What each rank had changed by then.
        self._at_start: _Values | None = None
        self._is_pausing = False
        self._first_buffers: list[dict[str, Any]] | None = None  # Those of a hosted rank 0.

    @property
    def is_paused(self) -> bool:
        return bool(self._earlier)

    def begin(self) -> None:
        self.gradients.begin()
        self._buffers.remember()
        self._at_pause, self._at_start, self._first_buffers = {}, None, None

    def open_round(
        self, work: Callable[[], object], private: Callable[[], Iterable[object]]
    ) -> Round:
        """`work` makes a hosted rank's forward and backward passes."""
        if not self.is_paused:
            self.begin()
        at_pause = self._at_pause

        def work_on_buffers() -> object:
            self._copy_buffers(at_pause.get(self._world.current, {}))
            result = work()
            self.keep_buffers()
            return self._changed_buffers() if self._is_pausing else result

        def objects() -> list[object]:
            return [*private(), *self.with_buffers]

        inherited: dict[Key, Any] | None = {} if self.follows_publishing else None
        self.follows_publishing = False
        return Round(self._states, _STEP, work_on_buffers, objects, inherited, self._earlier)

    def pause(self, one: Round) -> None:
        """Ends it before the gradients are complete. The next one goes on from here."""
        self._is_pausing = True
        one.keep_start()
        self._at_pause = dict(enumerate(one.finish(self._changed_buffers())))
        self._is_pausing = False
        self._earlier = [*self._earlier, one]

    def drop(self) -> None:
        """Where an epoch or the training ends in a pause, all workers get rank 0's buffers."""
        if self.is_paused:
            self._copy_buffers(self._at_pause[0], in_place=True)
            self._earlier = []

    def _start_buffers(self) -> _Values:
        if self._at_start is None:
            before = self._buffers.stand_ins() or {}
            live = {name: id(module._buffers[key]) for (module, key), name in self._names.items()}
            self._at_start = {name: before[each] for name, each in live.items() if each in before}
        return self._at_start

    def _changed_buffers(self) -> _Values:
        start = self._start_buffers()
        live: dict[str, Any] = {name: m._buffers[key] for (m, key), name in self._names.items()}
        return {name: live[name] for name in start if not torch.equal(live[name], start[name])}

    @torch.no_grad()
    def _copy_buffers(self, changed: _Values, in_place: bool = False) -> None:
        start = self._start_buffers()
        for module in () if in_place else self.with_buffers:
            vars(module)["_buffers"] = dict(module._buffers)
        for (module, key), name in self._names.items():
            if name in start:
                target: Any = module._buffers[key] if in_place else torch.empty_like(start[name])
                module._buffers[key] = target.copy_(changed.get(name, start[name]))

    def reset_buffers(self) -> None:
        """Gives a hosted rank copies of its buffers, as they were before this round."""
        self._copy_buffers(self._at_pause.get(self._world.current, {}))

    @contextlib.contextmanager
    def first_buffers(self) -> Iterator[None]:
        """For a checkpoint in a pause, where each rank has its own. DDP would save rank 0's."""
        own = [module._buffers for module in self.with_buffers]
        self._copy_buffers(self._at_pause[0])
        try:
            yield
        finally:
            for module, buffers in zip(self.with_buffers, own, strict=True):
                vars(module)["_buffers"] = buffers

    def restore_buffers(self) -> None:
        """This worker's own, for a batch that it does again."""
        self._buffers.restore()
        self._buffers.remember()

    def keep_buffers(self) -> None:
        """After a hosted rank's batches. As under DDP, those of rank 0 count."""
        if self._world.current == 0:
            self._first_buffers = [module._buffers for module in self.with_buffers]

    def before_backward(self, is_last: bool) -> None:
        is_alone = not self._channel.hosted and len(self._channel.present) == self._world.size
        self.gradients.before_backward(self._channel.step if is_last and is_alone else None)

    def close_round(self, one: Round, result: object = None) -> list[Any]:
        """Averages the gradients, and returns every rank's result."""
        while True:
            for rank in self._channel.hosted:
                self.gradients.set_aside(is_last=False)
                one.report_of(rank)
            if (reports := self.try_reduce(lambda v: one.report_of(v, result))) is not None:
                return one.publish(reports)

    @torch.no_grad()
    def try_reduce(self, report_of: Supply) -> list[bytes] | None:
        """Once this worker has every gradient of its ranks. None: it may have more ranks now."""
        step, rank = self._channel.step, self._world.rank
        if self._first_buffers is not None:
            for module, first in zip(self.with_buffers, self._first_buffers, strict=True):
                for name, buffer in module._buffers.items():
                    if buffer is not None and buffer is not first[name]:
                        buffer.copy_(first[name])
        self._buffers.start_agreeing(step, step.member_index == 0)
        note = self.gradients.reduce(step)
        self._buffers.agree(step)
        own = b"" if note is None else encode(note)

        def supply(each: int) -> bytes:
            head = b"%d\n%s" % (len(own), own) if each == rank else b"\n"
            return head + report_of(each)

        if (parts := self._channel.attempt(f"the end of {_STEP}", supply)) is None:
            return None
        notes, reports = [], []
        for size, _, rest in (each.partition(b"\n") for each in parts):
            if size:
                notes.append(decode(rest[: int(size)]) if int(size) else None)
            reports.append(rest[int(size or 0) :])
        if not self.gradients.hand_out(notes):
            return None
        self._buffers.apply()
        self.is_reduced = True
        self._earlier = []
        return reports
