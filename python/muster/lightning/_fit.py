"""Makes each optimizer step of Lightning's training loop a step of Muster's."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from lightning.pytorch.loops import fit_loop
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from muster.lightning._fetcher import Fetcher
from muster.lightning._parts import Parts
from muster.torch._world.data import END
from muster.torch._world.global_batch import GlobalBatch
from muster.torch._world.refusals import refuse
from muster.torch._world.rounds import Round
from muster.torch._world.training import Training
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap


class _HasEnded(BaseException):
    """The job has no step left for this worker."""


class Fit:
    """Its methods go around those of the loops, and get the loop's as their first argument."""

    parts: Parts

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._options, self._world = trainer, options, the_world()
        self._training: Training | None = None
        self._round: Round | None = None
        self._batches: list[tuple[int, int]] = []  # The round's: in the pass, and by Lightning.
        self._skipped_checkpoint = False
        loop = trainer.fit_loop
        wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        wrap(loop, "setup_data", self._setup_data)
        wrap(loop, "run", self._run)
        wrap(loop, "on_run_end", self._on_run_end)
        wrap(loop.epoch_loop, "advance", self._advance)
        wrap(loop.epoch_loop.val_loop, "run", self._after_pause)
        wrap(loop, "on_advance_end", self._after_pause)
        loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # Muster handles that signal.

    def check(self) -> None:
        module = self._trainer.lightning_module
        if not module.automatic_optimization:
            raise refuse("manual optimization", "; write that loop with muster.torch.Replica")
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            raise refuse("a training_step that takes dataloader_iter")

    def _restore(self, restore: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """A restarted worker gets a newer state from the others, who may remove that file."""
        is_fit = self._trainer.state.fn == "fit"
        self._skipped_checkpoint = is_fit and bool(path) and self._world.job_has_state()
        restore(None if self._skipped_checkpoint else path, *args, **kwargs)

    def _setup_data(self, setup: Any) -> None:
        fetcher = Fetcher(self._trainer, self.parts.states)
        choice = mock.patch.object(fit_loop, "_select_data_fetcher", lambda *_: fetcher)
        with choice, self._world.as_current_rank():
            setup()

    def _run(self, run: Any) -> None:
        self._training = None
        try:
            run()
        except _HasEnded:
            self._trainer.fit_loop.on_run_end()
        self._finish()

    def _on_run_end(self, end: Any) -> None:
        self._finish()
        end()

    def _finish(self) -> None:
        self._cancel()
        if self._training is None:
            self._join()
        assert self._training is not None
        for data in self.parts.states.data.values():
            data.close()
        self.parts.states.record.batch = None
        self.parts.before_step()
        self._training.finish()

    def abandon(self) -> None:
        self._cancel()
        if self._training is not None:
            self._training.abandon()

    def _after_pause(self, run: Any) -> Any:
        """A validation or an epoch's end may come between the micro-batches of a step."""
        if self._round is not None and self._training is not None:
            one, self._round = self._round, None
            with mock.patch.object(self._trainer.state, "stage", RunningStage.TRAINING):
                self._training.batch.pause(one)
            self.parts.after_round()
        return run()

    @property
    def paused_batch(self) -> GlobalBatch | None:
        batch = self._training and self._training.batch
        return batch if batch and batch.is_paused else None

    def _cancel(self) -> None:
        if self._round is not None:
            self._round.close()
            self._round = None

    def _join(self) -> bool:
        """Returns whether the job has begun without this worker."""
        trainer, parts = self._trainer, self.parts
        trainer._signal_connector.teardown()  # Lightning's handler would end a step midway.
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        others = *trainer.optimizers, *schedulers, getattr(trainer.precision_plugin, "scaler", None)
        parts.find_metrics()
        parts.before_step()
        self._training = training = Training(
            parts.states, trainer.lightning_module, others, self._options, trainer.global_step
        )
        if is_restored := training.join(self._skipped_checkpoint):
            training.state.restore(parts.after_restore)
        training.start(is_restored)
        return is_restored

    def _go_to_job(self) -> None:
        """Lightning's counters are the job's by now."""
        loop, batch = self._trainer.fit_loop, self.parts.states.record.batch
        epoch_loop = loop.epoch_loop
        assert self._training is not None
        loop.on_iteration_done()
        epoch_loop.on_iteration_done()
        epoch_loop.val_loop.on_iteration_done()
        if batch is None:  # That training has ended, and this one may be longer.
            self._trainer.should_stop = False
            if self._training.is_finished or loop.done:
                raise _HasEnded
            loop.on_advance_start()
            epoch_loop.reset()
        loop.setup_data()
        fetcher = iter(loop._data_fetcher)
        fetcher.open(batch)
        fetcher.fetched = epoch_loop.batch_progress.current.ready

    def _advance(self, advance: Any, _: object) -> None:
        loop, record = self._trainer.fit_loop, self.parts.states.record
        if self._training is None:
            record.batch = None
            if self._join():
                self._go_to_job()
        training, fetcher = self._training, loop._data_fetcher
        assert training is not None
        if fetcher.is_due:
            training.batch.drop()
            fetcher.open()
        if self._round is None:
            record.batch = fetcher.index
            self.parts.before_step()
            training.next_step(fetcher.data, fetcher.index)
            self._batches = []
            work = functools.partial(self._work, self._batches)
            self._round = training.batch.open_round(work, self.parts.private)
        index = fetcher.index
        self._batches.append((index, loop.epoch_loop.batch_idx + 1))
        try:
            advance(fetcher)
        finally:
            if fetcher.index == index:  # It has only dealt with a resume, or the data has ended.
                self._batches.pop()
                if not self._batches:
                    self._cancel()

    def _work(self, numbers: list[tuple[int, int]]) -> None:
        """A hosted rank's micro-batches. The list grows while this waits in a collective call."""
        trainer, module = self._trainer, self._trainer.lightning_module
        loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
        self.parts.enter_stand_in()
        for index, number in numbers:
            if (batches := fetcher.data.get(index)) is END:
                raise refuse("ranks that have different numbers of training batches")
            batch = trainer.precision_plugin.convert_input(fetcher.whole(batches))
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            trainer._logger_connector._first_loop_iter = False  # Or it would reset the sums.
            trainer._logger_connector.on_batch_start(batch)
            arguments = loop._build_kwargs(OrderedDict(), batch, number)
            result = loop.automatic_optimization._training_step(arguments)
            trainer.strategy.backward(result.closure_loss, trainer.optimizers[0])

    def backward(self, run: Callable[[], None]) -> None:
        training, one, world = self._training, self._world.round, self._world
        if training is None or one is None:
            raise refuse("an optimizer that calls its closure more than once")
        is_own = world.current == world.rank
        is_last = is_own and not self._trainer.fit_loop._should_accumulate()
        if is_own:
            training.batch.before_backward(is_last)
        with one.segment():
            run()
        if is_last:
            training.batch.close_round(one)
            self._round = None
            self.parts.after_round()
