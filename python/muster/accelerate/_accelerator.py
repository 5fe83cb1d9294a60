"""Accelerate's `Accelerator`, on Muster's world."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import accelerate
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from typing_extensions import override

from muster._errors import FailureError
from muster.accelerate._loader import Loader
from muster.accelerate._loop import Loop
from muster.accelerate._setup import adapt, enter_world, refuse_sharding
from muster.torch._discovery import Survey
from muster.torch._names import parameters_of
from muster.torch._world.attributes import Part
from muster.torch._world.refusals import refuse
from muster.torch._world.states import States
from muster.torch._world.training import Training
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap

_Item = TypeVar("_Item")

enter_world()


def _rows_of(gathered: Any, own: Any, ranks: range) -> Any:
    """The part of what has been gathered that is from `ranks`. `own` is one rank's part."""
    if isinstance(own, Tensor):
        count = len(own) if own.ndim else 1
    elif isinstance(own, Mapping) and isinstance(gathered, Mapping):
        items = {key: _rows_of(gathered[key], own[key], ranks) for key in own}
        return type(gathered)(items)  # type: ignore[call-arg]
    elif _has_only_tensors(own):
        parts = [_rows_of(*pair, ranks) for pair in zip(gathered, own, strict=True)]
        return type(own)(*parts) if hasattr(own, "_fields") else type(own)(parts)
    else:
        count = len(own)
    return gathered[ranks.start * count : ranks.stop * count]


def _has_only_tensors(data: Any) -> bool:
    with contextlib.suppress(TypeError):
        recursively_apply(lambda each: each, data, error_on_other_type=True)
        return True
    return False


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, with workers that may die. Train inside `epochs`.

    Args:
        args: As for Accelerate's.
        muster_options: Options of `muster.Replica`, such as `checkpoint_dir`, and `backend`.
        kwargs: As for Accelerate's.
    """

    def __init__(
        self, *args: Any, muster_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        refuse_sharding(kwargs.get)
        enter_world()
        super().__init__(*args, **kwargs)
        adapt(self)
        if not self.gradient_state.sync_with_dataloader:
            raise refuse("sync_with_dataloader=False", ", as a step must end with its epoch")
        self._world, self._options = the_world(), dict(muster_options or {})
        self._states = States(self._world, self.device, dict, self._shared_parts)
        self._loop = Loop(self._states, self._modes, self._expect_update)
        self._holds_gradients = self._has_skipped_load = self._is_gathering = False
        self._loaders = self._steps = 0
        self._start_trackers: Callable[[], None] | None = None
        wrap(self, "prepare_data_loader", self._for_any_rank)
        self._world.on_role["accelerate"] = self._on_role
        self._world.channel  # noqa: B018  # It connects, while the workers are still close in time.

    def _shared_parts(self) -> dict[str, Part]:
        return {"project": Part(self.project_configuration, ["iteration"])}

    def _modes(self) -> list[bool]:
        return [model.training for model in self._models]

    def _for_any_rank(self, prepare: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(loader, *args, **kwargs)
        if type(prepared) is Loader:
            return prepared
        self._loaders += 1
        ours = Loader(self._states, f"loader {self._loaders}", prepared)
        ours.drive = self._loop.read
        self._dataloaders[-1] = ours
        return ours

    def epochs(self, *bounds: int) -> Iterator[int]:
        """Takes the place of `range(*bounds)` in the loop over epochs. Call it after `prepare`.

        In a restarted worker it starts at the job's epoch, and the training loader at the job's
        batch. The numbers in the script's variables are then the job's too. For a loop with no
        epochs, write `for _ in accelerator.epochs(1):` around it.
        """
        epochs = range(*bounds)
        if not self._models or self._loop.training is not None:
            raise FailureError("call epochs() after prepare(), and not inside another such loop")
        optimizers = [each.optimizer for each in self._optimizers]
        held = [*self._models[1:], *optimizers, self.scaler, *self._schedulers]
        held += self._custom_objects
        held = list(
            {id(each): each for each in (getattr(e, "scheduler", e) for e in held)}.values()
        )
        held = [each for each in held if each is not None and each not in self._optimizers]
        loose = Survey().left_out(self._models[0], [*held, *self._optimizers])
        if any(isinstance(each, torch.optim.Optimizer) for each in loose):
            raise refuse("an optimizer that is not prepared", "; give it to accelerator.prepare()")
        prepared = [each.scheduler for each in self._schedulers]
        self._loop.has_loose_schedulers = any(
            hasattr(each, "optimizer") and each not in prepared for each in (*held, *loose)
        )
        vars(self._states.record).update(epoch=epochs.start, batch=None, outer=None, loader=None)
        training = Training(
            self._states, self._models[0], [*held, *loose], self._options, max(epochs.start, 0)
        )
        expects_state, self._has_skipped_load = self._has_skipped_load, False
        return self._loop.epochs(training, epochs, expects_state)

    def enumerate(self, batches: Iterable[_Item], start: int = 0) -> Iterator[tuple[int, _Item]]:
        """Takes the place of `enumerate(batches, start)` for a prepared loader.

        From `start`, it gives each batch its own number, also in a restarted worker and for
        a lost rank's batch.
        """
        for batch in batches:
            yield start + self._loop.batch_index, batch

    @override
    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if type(dataloader) is not Loader:
            return super().skip_first_batches(dataloader, num_batches)
        return dataloader.skipping(num_batches)

    @contextlib.contextmanager
    @override
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        outer, self._holds_gradients = self._holds_gradients, True
        try:
            yield
        finally:
            self._holds_gradients = outer

    @override
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        run = functools.partial(super().backward, loss, **kwargs)
        training, passes = self._loop.training, self._loop.passes
        if training is None and self._world.size == 1:
            return run()
        if training is None:
            raise FailureError(
                "write `for epoch in accelerator.epochs(count):` in place of `for epoch in "
                "range(count):`, so that a worker can find its place in the loop after a restart"
            )
        if passes is None:
            raise FailureError(
                "backward() must be inside a loop over a loader from accelerator.prepare() or "
                "accelerator.skip_first_batches(), so that another worker can read its batches"
            )
        self._loop.note_backward(passes)
        if self._steps == 1 and not passes.has_gradients:
            self._check_cleared()
        is_last = self.sync_gradients and not self._holds_gradients
        is_whole = passes.backward(training, run, is_last)
        self._steps += is_whole
        if is_last and not is_whole:  # The rest of the body must leave the weights alone.
            self.gradient_state._set_sync_gradients(False)
        return None

    def _check_cleared(self) -> None:
        trained = (p for each in self._optimizers for p in parameters_of(each))
        if any(p.grad is not None and p.grad.any() for p in trained):
            raise refuse(
                "a loop that keeps gradients from one step to the next",
                "; accumulate them with gradient_accumulation_steps and accelerator.accumulate()",
            )

    def _expect_update(self) -> None:
        self.gradient_state._set_sync_gradients(True)

    @override
    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients or self._loop.training is None:
            super().unscale_gradients(optimizer)

    def _new_rows(self, gather: Callable[[], Any], own: Any) -> Any:
        """While ranks are gone, an evaluation gathers a batch's parts over several passes."""
        passes = self._loop.passes
        if passes is None or passes.is_step or self._is_gathering:
            return gather()
        self._is_gathering = True
        try:
            gathered, ranks = passes.gather(gather)
        finally:
            self._is_gathering = False
        return gathered if len(ranks) == self._world.size else _rows_of(gathered, own, ranks)

    @override
    def gather(self, tensor: Any) -> Any:
        return self._new_rows(functools.partial(super().gather, tensor), tensor)

    @override
    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        gather = functools.partial(super().gather_for_metrics, input_data, use_gather_object)
        return self._new_rows(gather, [None] * len(input_data) if use_gather_object else input_data)

    @override
    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        passes = self._loop.passes
        if passes is None or passes.is_step or reduction == "max":
            return super().reduce(tensor, reduction, scale)

        def of_new_rows(own: Tensor) -> Tensor:
            rows = self.gather(own[None])
            total = functools.reduce(operator.add, rows, torch.zeros_like(own))
            if reduction != "mean":
                return total
            return total / len(rows) if len(rows) else own

        return recursively_apply(of_new_rows, tensor, error_on_other_type=True)

    @property
    def _is_logged(self) -> bool:
        return self._loop.passes is None or self._loop.passes.is_logged

    @override
    def print(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_logged:
            return
        if self._world.rank == self._world.main or self.is_local_main_process:
            print(*args, **kwargs)
        else:
            self._world.if_main_is_lost(lambda: print(*args, **kwargs))

    @override
    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        self._start_trackers = functools.partial(super().init_trackers, *args, **kwargs)
        self._on_role(self.is_main_process)

    def _on_role(self, is_main: bool) -> None:
        if is_main and self._start_trackers and not self.trackers:
            self._start_trackers()

    @override
    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._write(functools.partial(super().log, dict(values), *args, **kwargs))

    def _write(self, write: Callable[[], object]) -> None:
        if self._is_logged:
            write()
            self._world.if_main_is_lost(write)

    @override
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._write(functools.partial(super().save_model, *args, **kwargs))

    @override
    def save(self, *args: Any, **kwargs: Any) -> None:
        self._write(functools.partial(super().save, *args, **kwargs))

    @override
    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """It is no collective call, as many scripts make it on the main process alone."""
        world = self._world
        if self._loop.is_arriving or not self._is_logged:
            return output_dir
        save = super().save_state
        folder = save(output_dir, *args, **kwargs)

        def save_as(rank: int) -> None:
            with contextlib.ExitStack() as stack:
                if rank != world.current:
                    view = self._states.host(rank)
                    view.begin({})
                    view.enter()
                    stack.callback(self._states.keep, view)
                    stack.callback(view.leave)
                settings: Any = vars(self.project_configuration)
                stack.callback(settings.update, dict(settings))
                settings["automatic_checkpoint_naming"] = False
                stack.enter_context(world.answered_by(world.answer_alone, rank))
                save(folder, *args, **kwargs)

        if self._loop.training is not None and world.current == world.rank:
            for rank in {world.rank, *world.channel.hosted} - {world.shown}:
                save_as(rank)
            if world.shown != world.rank:  # Which has written its own generators as rank 0's.
                save_as(0)
            world.if_lost(save_as)
        return folder

    @override
    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """A restarted worker gets a newer state from the others, who may be writing this one."""
        if self._loop.training is None and self._world.job_has_state():
            self._has_skipped_load = True
        elif not self._loop.is_arriving:
            super().load_state(*args, **kwargs)
