"""Follows a script's own loops over epochs and batches, and brings a newcomer to its place."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType
from typing import Any, NoReturn

import torch

from muster import _events
from muster._errors import FailureError
from muster._loop_exit import LoopExit, loop_frame
from muster.accelerate import _variables
from muster.accelerate._loader import Loader
from muster.accelerate._passes import Passes
from muster.torch._discovery import alive
from muster.torch._objects import Rollback
from muster.torch._world.refusals import refuse
from muster.torch._world.states import States
from muster.torch._world.training import Training


def _counter() -> str | None:
    """The name of an iterator that counts and is asking for a batch, perhaps through others."""
    for counter in alive(enumerate, zip, itertools.islice):
        held = gc.get_referents(counter)
        sources = [*held, *(each for part in held if type(part) is tuple for each in part)]
        if any(isinstance(each, GeneratorType) and each.gi_running for each in sources):
            return type(counter).__name__
    return None


def _start_again() -> NoReturn:
    """Nothing can be raised in a loop that is being left, and the script would save its weights."""
    _events.logger.error(
        "the loop was left before the batches of a rank that is gone, so the job must go back to "
        "its checkpoint for that step's update; put the break under `if accelerator.sync_gradients`"
    )
    _events.flush()
    os._exit(1)


class Loop:
    """`states.record` has the job's place: its epoch, its loader and its batch, and the script's
    variables as they were at the top of that epoch and of that step."""

    def __init__(
        self, states: States, modes: Callable[[], list[bool]], before_repeat: Callable[[], None]
    ) -> None:
        self._states, self._world, self._record = states, states.world, states.record
        self._modes, self._before_repeat = modes, before_repeat
        self.training: Training | None = None
        self.passes: Passes | None = None  # Those whose batch the body has.
        self.is_arriving = False  # A newcomer, between the top of the epoch and its loader.
        self.batch_index = 0
        self.has_second_loader = False
        self.has_loose_schedulers = False  # Which step in every pass.
        self._frames: list[FrameType] = []
        self._is_checked = False

    def epochs(self, training: Training, epochs: range, expects_state: bool) -> Iterator[int]:
        loop_exit, record = LoopExit(), self._record
        self._frames = frames = [loop_frame()]
        first = _variables.read(frames)
        outer: _variables.Snapshot = {}
        self.training, self._rollback = training, Rollback(training.state.objects)
        try:
            if is_restored := training.join(expects_state):
                training.state.restore()
                self._is_checked = True  # By the others, who would now wait for it.
                _variables.write(frames, outer := record.outer or {})
                epochs = range(record.epoch, epochs.stop, epochs.step)
                self.is_arriving = record.batch is not None and not training.is_finished
            if self.is_arriving:
                self._rollback.keep_settings()
                self._world.collector = self._world.answer_alone
            else:
                training.start(is_restored)
            for epoch in () if training.is_finished else epochs:
                now = _variables.read(frames)
                outer = {k: now[k] for k in outer if k in now} | _variables.changed(now, first)
                if not self.is_arriving:
                    record.epoch, record.outer = epoch, outer
                try:
                    yield epoch
                except GeneratorExit:
                    if not loop_exit.is_break(after_last_step=False):
                        raise
                    break
                finally:
                    record.epoch = epoch + epochs.step
                if self.is_arriving:
                    raise FailureError(f"epoch {epoch} has not come to the job's training loader")
            record.outer = outer | _variables.changed(_variables.read(frames), first)
            record.batch = record.inner = None
            training.finish()
        finally:
            self.training, self._frames = None, []
            training.abandon()

    def _arrive(self, training: Training, loader: Loader, frames: list[FrameType]) -> int:
        """Undoes what the top of the epoch has done a second time. Returns the job's batch."""
        self._rollback.undo()
        training.state.restore()
        self.is_arriving, self._world.collector = False, None
        _variables.write(frames, self._record.inner)
        loader.open(resumes=True)
        training.start(is_restored=True)
        index: int = self._record.batch
        return index

    def _expects_step(self, loader: Loader) -> bool:
        record = self._record
        return (
            self.training is not None
            and loader.name == record.loader
            and torch.is_grad_enabled()
            and self._modes() == record.modes
        )

    def read(self, loader: Loader) -> Iterator[Any]:
        frames = list(dict.fromkeys([loop_frame(), *self._frames]))
        before, index = _variables.read(frames), loader.first
        is_target = loader.name == self._record.loader and torch.is_grad_enabled()
        if self.is_arriving and is_target and self.training is not None:
            index = self._arrive(self.training, loader, frames)
            yield from loader.passing(self._rounds(loader, index, frames, before, True))
        elif self.is_arriving or (self.passes is not None and not self.passes.is_done):
            for batch in loader.own_batches():  # Inside another batch's work.
                self.has_second_loader = True
                yield batch
            self.has_second_loader = False
        else:
            yield from loader.passing(self._rounds(loader, index, frames, before, False))

    def _rounds(
        self,
        loader: Loader,
        index: int,
        frames: list[FrameType],
        before: _variables.Snapshot,
        has_arrived: bool,
    ) -> Iterator[Any]:
        record, world, loop_exit = self._record, self._world, LoopExit()
        inner = dict(record.inner) if has_arrived else {}
        first = record.first if has_arrived else loader.first
        while True:
            now: _variables.Snapshot = {}
            training = self.training if has_arrived or self._expects_step(loader) else None
            if training is not None:
                self._check_once()
                now = _variables.read(frames)
                inner = {k: now[k] for k in inner if k in now} | _variables.changed(now, before)
                record.batch, record.first, record.inner = index, first, inner
                training.next_step(loader.data, index)
                if self.has_loose_schedulers:
                    self._rollback.forget()
                    self._rollback.keep_settings()

            def before_repeat(now: _variables.Snapshot = now) -> None:
                _variables.write(frames, now)
                if self.has_loose_schedulers:
                    self._rollback.undo()
                    self._rollback.keep_settings()
                self._before_repeat()

            loader.release(index)
            passes = Passes(self._states, loader, index, training, before_repeat)
            outer, outer_collector = self.passes, world.collector
            try:
                with contextlib.closing(iter(passes)) as batches:  # type: ignore[type-var]
                    for batch in batches:
                        self.passes, world.collector = passes, passes.collect
                        self.batch_index, self.has_second_loader = passes.index - first, False
                        yield batch
            except GeneratorExit:
                if passes.awaits_others and loop_exit.is_break(after_last_step=False):
                    _start_again()
                raise
            finally:
                if self.passes is passes:
                    self.passes, world.collector = outer, outer_collector
                    world.show(world.role)
            if passes.is_last:
                return
            index, has_arrived = passes.index + 1, False

    def _check_once(self) -> None:
        if not self._is_checked and self._world.size > 1 and (counter := _counter()):
            raise refuse(
                f"a loop over {counter}(loader)",
                ", as it counts batches that are done again, and starts at 0 in a restarted "
                "worker. Write accelerator.enumerate(loader)",
            )
        self._is_checked = True

    def note_backward(self, passes: Passes) -> None:
        if self.has_second_loader:
            raise refuse("a step that reads two loaders", "; put both samples in one data set")
        self._record.loader, self._record.modes = passes.loader.name, self._modes()
