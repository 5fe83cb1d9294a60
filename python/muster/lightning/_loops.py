"""Connects one Trainer's loops with the world, for each of its runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any
from unittest import mock

from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

from muster.lightning._evaluation import Evaluation
from muster.lightning._fit import Fit
from muster.lightning._loggers import Logging
from muster.lightning._parts import Parts
from muster.torch._world.rounds import for_each_rank
from muster.torch._world.world import the_world

# Where a module turns what its rank has collected into metrics.
_EPOCH_ENDS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


class Loops:
    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self.fit = Fit(trainer, options)
        self.evaluation = Evaluation(trainer, self.fit)
        self._logging = Logging(trainer, the_world())
        self._module: object = None
        self._patches = contextlib.ExitStack()

    def begin(self) -> None:
        trainer = self._trainer
        if trainer.state.fn == "fit":
            self.fit.check()
        if trainer.state.fn == "fit" or self._module is not trainer.lightning_module:
            self._module = trainer.lightning_module
            self._parts = Parts(trainer, the_world())
            self.fit.parts = self.evaluation.parts = self._logging.parts = self._parts
        the_world().on_role["lightning"] = self._logging.on_role
        for name, around in (
            ("_call_lightning_module_hook", self._call_hook),
            ("_call_callback_hooks", self._call_callbacks),
        ):
            patched = functools.partial(around, getattr(call, name))
            self._patches.enter_context(mock.patch.object(call, name, patched))

    def end(self) -> None:
        self.evaluation.close()
        self._patches.close()

    def _call_callbacks(self, call_them: Any, *args: Any, **more: Any) -> None:
        """They have one state for all ranks, so they hear only of the worker's own."""
        if the_world().current == the_world().rank:
            call_them(*args, **more)

    def _call_hook(self, call_hook: Any, trainer: Any, name: str, *args: Any, **more: Any) -> Any:
        if (
            name not in _EPOCH_ENDS
            or trainer is not self._trainer
            or trainer.sanity_checking
            or not is_overridden(name, trainer.lightning_module)
        ):
            return call_hook(trainer, name, *args, **more)
        parts, world = self._parts, the_world()

        def run() -> Any:
            if world.current != world.rank:
                parts.enter_stand_in()
                trainer._logger_connector._current_fx = name  # Or it would reset the sums.
            result = call_hook(trainer, name, *args, **more)
            self._compute_metrics()
            return result

        self._compute_metrics()
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        result = for_each_rank(parts.states, name, run, lambda: [*parts.private(), *schedulers])
        parts.after_round()
        return result

    def _compute_metrics(self) -> None:
        """Lightning does when one is read, which rank 0's progress bar does before the others.
        No exchange of Muster's may come between."""
        self._trainer._logger_connector.metrics  # noqa: B018
