"""Lets any worker go on with the logs that rank 0 has begun."""

from __future__ import annotations

import csv
from typing import Any

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from muster.lightning._parts import Parts
from muster.torch._world.world import World
from muster.torch._world.wrapping import wrap


class _LaterWriter(ExperimentWriter):
    """Adds to the file that is there, which Lightning's would delete."""

    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    def save(self) -> None:
        # Its own hyperparameters may be missing, and the first writer has saved them.
        super(ExperimentWriter, self).save()


def _continue_files(trainer: Any) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            logger._experiment = _LaterWriter(log_dir=logger.log_dir)


def share_loggers(trainer: Any, world: World) -> None:
    if world.size == 1:
        return
    for logger in trainer.loggers:
        # Each process would number the run by the folders that it finds.
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            logger._version = trainer.strategy.broadcast(logger.version)
    if world.shown == 0 and (world.is_behind() or world.rank != 0):
        _continue_files(trainer)


class Logging:
    """Its methods go around those of the Trainer's logging."""

    parts: Parts

    def __init__(self, trainer: Any, world: World) -> None:
        self._trainer, self._world = trainer, world
        wrap(trainer._logger_connector, "log_metrics", self._log_metrics)

    def on_role(self, is_main: bool) -> None:
        if is_main:
            _continue_files(self._trainer)
            self.parts.after_round()

    def _log_metrics(self, log: Any, metrics: Any, step: int | None = None) -> None:
        trainer, world = self._trainer, self._world
        if world.current != world.rank:
            return
        log(metrics, step)
        if metrics and trainer.loggers and world.rank != world.main:
            line, on_step = dict(metrics), trainer._logger_connector._first_loop_iter is not None
            if step is None and "step" not in line:  # The counters will have moved on.
                line.setdefault("epoch", trainer.current_epoch)
                step = trainer.fit_loop.epoch_loop._batches_that_stepped
            world.if_main_is_lost(lambda: log(self.parts.as_logged_by_rank_0(line, on_step), step))
