"""Muster for Hugging Face Transformers: a `Trainer` whose workers may die."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from typing_extensions import override

from muster.accelerate._loader import Loader
from muster.accelerate._setup import adapt, enter_world, refuse_sharding
from muster.torch._world.attributes import Part
from muster.torch._world.refusals import refuse
from muster.torch._world.rounds import Round, for_each_rank
from muster.torch._world.states import States
from muster.torch._world.training import Training
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap

__all__ = ["Seq2SeqTrainer", "Trainer"]

# What the script's arguments or a worker's role decide, and the job's state must not replace.
_SETTINGS = {
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
    *("is_local_process_zero", "is_world_process_zero"),
}
# Stands for a checkpoint's folder, so that the Trainer skips the batches that are done.
_FROM_PEERS = "<Muster's other workers>"

enter_world()


def _is_reporter(callback: object) -> bool:
    """It holds a progress bar, a file or a connection, which only the main worker has."""
    return isinstance(callback, transformers.ProgressCallback) or any(
        kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__
    )


class _Step:
    """One rank's micro-batches between two updates."""

    def __init__(self, one: Round, count: int) -> None:
        self.round, self.left = one, count
        self.loss: Tensor | float = 0.0
        self.flos = 0.0


class _Adapter:
    """Its methods go around those of one Trainer, and get the Trainer's as their first argument."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._options, self._world = trainer, options, the_world()
        self._training: Training | None = None
        self._states: States | None = None
        self._loader: Loader | None = None
        self._step: _Step | None = None
        self._skipped_checkpoint = self._resumes = self._is_reporting = False
        self._epoch_offset = self._epoch = self._batch = 0
        self._count_tokens, self._run_step = trainer._track_num_input_tokens, trainer.training_step
        wrap(trainer, "_track_num_input_tokens", self._track_tokens)
        for name in (
            *("train", "_run_epoch", "get_resumed_dataloader", "_load_rng_state"),
            *("get_batch_samples", "training_step", "_finalize_training"),
            *("evaluation_loop", "log", "_save_checkpoint"),
        ):
            wrap(trainer, name, getattr(self, name.lstrip("_")))

    @property
    def states(self) -> States:
        """Not before the subclasses' constructors have ended, whose attributes are settings."""
        trainer, world = self._trainer, self._world
        if self._states is None:
            self._states = States(
                world, trainer.args.device, lambda: {"trainer": Part(trainer)}, self._shared_parts
            )
            wrap(trainer.callback_handler, "on_log", self._on_log)
        world.on_show["transformers"], world.on_role["transformers"] = self._show, self._on_role
        self._show()
        return self._states

    def _shared_parts(self) -> dict[str, Part]:
        trainer = self._trainer
        parts = {"state": Part(trainer.state, skipped=_SETTINGS), "control": Part(trainer.control)}
        counts: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            if not _is_reporter(callback):
                counts[name := type(callback).__name__] += 1
                parts[f"{name} {counts[name]}"] = Part(callback)
        return parts

    def _private(self) -> list[object]:
        trainer = self._trainer
        return [trainer.state, trainer.control, trainer.callback_handler]

    def _show(self) -> None:
        state = self._trainer.state
        state.is_world_process_zero = self._world.shown == 0
        state.is_local_process_zero = self._world.shown_local_rank == 0

    def _on_role(self, is_main: bool) -> None:
        """Callbacks open their files and progress bars as training begins, on rank 0 alone."""
        trainer = self._trainer
        self._show()
        if not is_main or self._is_reporting or not trainer.is_in_train:
            return
        self._is_reporting = True
        for callback in filter(_is_reporter, trainer.callback_handler.callbacks):
            if hasattr(callback, "_initialized"):
                callback._initialized = False
        with self.states.shared_preserved():
            trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)

    def train(self, train: Any, resume_from_checkpoint: Any = None, *args: Any, **more: Any) -> Any:
        # A restarted worker gets a newer state from the others, who may be writing that one.
        has_state = self.states.world.job_has_state()
        self._skipped_checkpoint = has_state and bool(resume_from_checkpoint)
        self._training, self._epoch_offset = None, 0
        try:
            return train(None if has_state else resume_from_checkpoint, *args, **more)
        finally:
            self._cancel_step()
            self._loader = None
            if self._training is not None:
                self._training.abandon()

    def _join(self, epoch: int, batch: int) -> bool:
        """Returns whether the job has begun without this worker."""
        trainer, states = self._trainer, self.states
        self._is_reporting = self._world.shown == 0
        states.record.place, states.record.unlogged = (epoch, batch), None
        others = trainer.optimizer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler
        steps = trainer.state.global_step, trainer.state.max_steps
        self._training = training = Training(states, trainer.model, others, self._options, *steps)
        if is_restored := training.join(self._skipped_checkpoint):
            training.state.restore()
        training.start(is_restored)
        return is_restored

    def run_epoch(self, run: Any, **given: Any) -> None:
        trainer, states = self._trainer, self.states
        if self._loader is None:
            self._loader = Loader(states, "training", given["train_dataloader"])
        is_first = given["epoch"] == given["epochs_trained"]
        skipped = given["steps_trained_in_current_epoch"] if is_first else 0
        is_restored = self._training is None and self._join(given["epoch"], skipped)
        assert self._training is not None
        if is_restored or self._training.is_finished:
            trainer.control.should_training_stop = self._training.is_finished
            if self._training.is_finished:
                return
            epoch, skipped = states.record.place
            self._epoch_offset, self._resumes = epoch - given["epoch"], True
            given |= {"resume_from_checkpoint": _FROM_PEERS, "epochs_trained": epoch}
            given["steps_trained_in_current_epoch"] = skipped
        elif self._epoch_offset:
            given["resume_from_checkpoint"] = None
        self._epoch = given["epoch"] = given["epoch"] + self._epoch_offset
        self._reading, self._batch = self._loader, 0
        self._is_open = self._has_ended = False
        self._ignores_skip = trainer.args.ignore_data_skip
        trainer.args.ignore_data_skip &= not (self._resumes and skipped)
        run(**given | {"train_dataloader": self._loader})
        self._cancel_step()
        states.record.place = self._epoch, self._batch

    def get_resumed_dataloader(self, _: Any, loader: Loader, num_batches: int) -> Loader:
        self._trainer.args.ignore_data_skip = self._ignores_skip
        self._reading, self._batch = loader.skipping(num_batches), num_batches
        return self._reading

    def load_rng_state(self, load: Any, checkpoint: str | None) -> None:
        if checkpoint != _FROM_PEERS:
            load(checkpoint)

    def _cancel_step(self) -> None:
        if self._step is not None:
            self._step.round.close()
            self._step = None

    def get_batch_samples(self, get: Any, batches: Any, count: int, device: Any) -> Any:
        trainer, training, loader, start = self._trainer, self._training, self._reading, self._batch
        assert training is not None
        if self._has_ended:  # The Trainer goes on asking a stream, up to its last step.
            return [], None
        if not self._is_open:
            loader.open(self._resumes)
            self._is_open, self._resumes = True, False
        self.states.record.place = self._epoch, start
        training.next_step(loader.data, start)
        loader.release(start)

        def work() -> tuple[Any, float]:
            step = _Step(one, 0)
            with one.segment():
                samples, items = get((each.data for each in loader.batches(start)), count, device)
            trainer.current_gradient_accumulation_steps = len(samples)
            trainer.callback_handler.callbacks = []
            for inputs in samples:
                self._micro_batch(step, self._run_step, trainer.model_wrapped, inputs, items)
            return step.loss, step.flos

        one = training.batch.open_round(work, self._private)
        self._step = _Step(one, 0)
        with one.segment():
            samples, items = get(map(self._counted, batches), count, device)
        self._step.left = len(samples)
        if not samples:
            self._has_ended = True
            self._cancel_step()
        return samples, items

    def _counted(self, batch: Any) -> Any:
        self._batch += 1
        return batch

    def _micro_batch(self, step: _Step, run: Any, model: Any, inputs: Any, *args: Any) -> Tensor:
        trainer = self._trainer
        with step.round.segment():
            loss: Tensor = run(model, inputs, *args)
            self._count_tokens(inputs)
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        step.loss = step.loss + loss
        step.flos += float(trainer.floating_point_ops(inputs))
        return loss

    def training_step(self, run: Any, model: Any, inputs: Any, *args: Any, **more: Any) -> Any:
        step, training = self._step, self._training
        if step is None or training is None or self._world.collector is not None:
            return run(model, inputs, *args, **more)
        earlier = step.loss
        step.left -= 1
        training.batch.before_backward(is_last=not step.left)
        loss = self._micro_batch(step, functools.partial(run, **more), model, inputs, *args)
        if step.left:
            return loss
        losses, flos = zip(
            *training.batch.close_round(step.round, (step.loss, step.flos)), strict=True
        )
        self._step = None
        self._note_unlogged(losses[0])
        # The Trainer's sums become the means over the ranks, and then any worker has any rank's.
        self._trainer.current_flos += sum(flos) / len(flos) - step.flos
        return torch.stack(losses).mean(0).to(loss) - earlier

    def _note_unlogged(self, loss: Tensor) -> None:
        """The final `train_loss` has rank 0's own losses since the last log, and not the means."""
        record, logged = self.states.record, self._trainer._globalstep_last_logged
        since, total = record.unlogged or (None, 0.0)
        record.unlogged = logged, loss.item() + (total if since == logged else 0.0)

    def _track_tokens(self, count: Any, inputs: Any) -> None:
        """They have been counted with their micro-batch."""

    def finalize_training(self, finalize: Any, *args: Any, **more: Any) -> Any:
        if self._training is None:
            self._join(self._trainer.state.num_train_epochs, 0)
        assert self._training is not None
        self._training.finish()
        since, total = self.states.record.unlogged or (None, 0.0)
        if since == self._trainer._globalstep_last_logged:
            self._trainer._tr_loss.fill_(total)
        return finalize(*args, **more)

    def evaluation_loop(self, loop: Any, dataloader: Any, *args: Any, **more: Any) -> Any:
        trainer, states = self._trainer, self.states
        if self._world.collector is not None or self._world.size == 1:
            return loop(dataloader, *args, **more)
        settings = dict(zip(("description", "prediction_loss_only"), args, strict=False)) | more

        def work(index: int) -> None:
            trainer.callback_handler.callbacks, trainer.compute_metrics = [], None
            with self._world.segment():
                batches = [each.data for each in itertools.islice(loader.batches(index), 1)]
                transformers.Trainer.evaluation_loop(trainer, batches, **settings)

        def drive(loader: Loader) -> Iterator[Any]:
            loader.open()
            own = loader.own_batches()
            for index in itertools.count():
                loader.release(index)
                one = Round(states, "an evaluation", functools.partial(work, index), self._private)
                with contextlib.closing(one):
                    with one.segment():
                        if (batch := next(own, None)) is None:
                            return
                        yield batch
                    one.finish()

        loader = Loader(states, "evaluation", dataloader)
        loader.drive, loader.data.is_kept = drive, False
        return loop(loader, *args, **more)

    def log(self, log: Any, *args: Any, **more: Any) -> None:
        world = self._world
        repeats = self._training is None and self._trainer.is_in_train and world.is_behind()
        if world.current == world.rank and not repeats:
            log(*args, **more)

    def _on_log(
        self, on_log: Any, args: Any, state: Any, control: Any, logs: Any, **more: Any
    ) -> Any:
        def repeat(logs: dict[str, Any] = dict(logs)) -> None:  # noqa: B006
            with self.states.shared_preserved():
                on_log(args, state, control, logs, **more)

        self._world.if_main_is_lost(repeat)
        return on_log(args, state, control, logs, **more)

    def save_checkpoint(self, save: Any, *args: Any, **more: Any) -> None:
        self._trainer.store_flos()  # Or a stand-in would add them a second time.
        for_each_rank(self.states, "a checkpoint", lambda: save(*args, **more), self._private)


class Trainer(transformers.Trainer):
    """Transformers' `Trainer`, with workers that may die.

    To give another subclass the same, derive from both, with this one first.

    Args:
        args: As for Transformers' own.
        muster_options: Options of `muster.Replica`, such as `checkpoint_dir`, and `backend`.
        kwargs: As for Transformers' own.
    """

    def __init__(
        self, *args: Any, muster_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._muster = _Adapter(self, dict(muster_options or {}))
        super().__init__(*args, **kwargs)

    @override
    def create_accelerator_and_postprocess(self) -> None:
        refuse_sharding(lambda name: getattr(self.args, name, None))
        if self.args.auto_find_batch_size:
            raise refuse("auto_find_batch_size", ", as one rank alone may start over")
        enter_world()
        super().create_accelerator_and_postprocess()
        adapt(self.accelerator)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Transformers' `Seq2SeqTrainer`, with workers that may die. It is also a `Trainer`."""
