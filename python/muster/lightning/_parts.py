"""Which of Lightning's objects each rank has for itself, and which rank 0 keeps for all."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.profilers import PassThroughProfiler
from torchmetrics import Metric

from muster.torch._world.attributes import Part
from muster.torch._world.rounds import for_each_rank
from muster.torch._world.states import States, Values
from muster.torch._world.world import World
from muster.torch._world.wrapping import wrap

_METRIC = ("_update_count", "_computed", "_forward_cache", "has_reset")
_LOGGING = ("_callback_metrics", "_first_loop_iter", "_current_fx")
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
# It is on one host's clock.
_NOT_SHARED = ("_last_time_checked",)


@functools.cache
def _lightning_attributes() -> frozenset[str]:
    return frozenset({*vars(LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"})


def _progress(owner: object, path: str) -> Iterator[tuple[str, object]]:
    for name, value in vars(owner).items():
        if isinstance(value, _BaseProgress):
            yield f"{path}.{name}", value
        if isinstance(value, _BaseProgress | _Loop):
            yield from _progress(value, f"{path}.{name}")


class Parts:
    """Running sums, of `self.log` and of TorchMetrics, are a rank's own until they are computed."""

    def __init__(self, trainer: Any, world: World) -> None:
        self._trainer, self._module, self._world = trainer, trainer.lightning_module, world
        epoch_loop = trainer.fit_loop.epoch_loop
        self._results = {
            "training": epoch_loop._results,
            "validation": epoch_loop.val_loop._results,
            "validate": trainer.validate_loop._results,
            "test": trainer.test_loop._results,
        }
        self._counters = dict(_progress(trainer.fit_loop, "fit"))
        self._metrics: dict[str, Part] = {}
        self._logged: dict[str, Part] = {}
        self._saved: dict[str, tuple[Callback, Values]] = {}
        self._shared = self._shared_parts()
        self.find_metrics()
        self.states = States(world, trainer.strategy.root_device, self._local, lambda: self._shared)

    def find_metrics(self) -> None:
        modules = self._module.named_modules()
        self._metrics = {name: self._part(m) for name, m in modules if isinstance(m, Metric)}

    def _part(self, metric: Metric) -> Part:
        wrap(metric, "compute", self._compute)
        vars(metric)["compute"].keywords["metric"] = metric
        blank = functools.partial(Metric.reset, metric)
        return Part(metric, [*metric._defaults, *_METRIC], blank=blank)

    def _compute(self, compute: Any, *args: Any, metric: Any, **kwargs: Any) -> Any:
        """Where it asks the other ranks for their sums, it does so for a hosted rank too."""
        is_logged = hasattr(metric, "meta")
        syncs = metric.is_tensor and metric.meta.sync.should if is_logged else metric._to_sync
        if not syncs or metric._computed is not None or self._trainer.sanity_checking:
            return compute(*args, **kwargs)
        return for_each_rank(self.states, "a metric", lambda: compute(*args, **kwargs))

    def _local(self) -> dict[str, Part]:
        if len(self._logged) != sum(map(len, self._results.values())):
            self._logged = {
                f"{stage} {key}": self._part(each)
                for stage, results in self._results.items()
                for key, each in results.items()
            }
        module = Part(self._module, skipped=_lightning_attributes())
        return {"the module": module, **self._metrics, **self._logged}

    def _shared_parts(self) -> dict[str, Part]:
        trainer = self._trainer
        parts = {
            name: Part(each, [key for key, value in vars(each).items() if isinstance(value, int)])
            for name, each in self._counters.items()
        }
        parts["trainer"] = Part(trainer, ["should_stop", "accumulate_grad_batches"])
        parts["epoch"] = Part(trainer.fit_loop.epoch_loop, ["_batches_that_stepped"])
        parts["logging"] = Part(trainer._logger_connector, _LOGGING)
        counts: Counter[str] = Counter()
        callbacks = [c for c in trainer.callbacks if not isinstance(c, ProgressBar | ModelSummary)]
        for each in (*callbacks, *filter(None, [trainer.datamodule])):
            counts[kind := type(each).__name__] += 1
            name = f"{kind} {counts[kind]}"
            if isinstance(each, Callback):
                parts[name] = Part(each, skipped=_NOT_SHARED)
            # It may hold what no plain attribute does. These two have nothing else.
            if not isinstance(each, EarlyStopping | ModelCheckpoint):
                self._saved[name] = each, Values()
                parts[f"{name}'s state_dict"] = Part(self._saved[name][1], ["state"])
        return parts

    def private(self) -> list[object]:
        """What a stand-in may change in these does not last."""
        trainer = self._trainer
        fixed = trainer, trainer._logger_connector, *self._results.values()
        loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        progress = (each for loop in loops for _, each in _progress(loop, ""))
        return [*fixed, *loops, *progress]

    def enter_stand_in(self) -> None:
        """On its thread."""
        trainer, logging = self._trainer, self._trainer._logger_connector
        trainer.profiler = PassThroughProfiler()
        for name in ("_callback_metrics", "_progress_bar_metrics", "_logged_metrics"):
            vars(logging)[name] = dict(vars(logging)[name])

    def before_step(self) -> None:
        """Brings up to date what a newcomer would need."""
        if self._world.rank != self._world.main:
            return
        for owner, saved in self._saved.values():
            saved.state = owner.state_dict() or None
        record, results = self.states.record, self._results["training"]
        if len(record.logged or ()) != len(results):
            record.logged = [self._describe(each) for each in results.values()]

    def _describe(self, logged: Any) -> dict[str, Any]:
        meta = logged.meta
        return {
            **{name: getattr(meta, name) for name in ("fx", "name", *_LOG_OPTIONS)},
            "reduce_fx": meta.reduce_fx.__name__,
            "metric_attribute": meta.metric_attribute,
            "sync_dist": meta.sync.should,
            "rank_zero_only": meta.sync.rank_zero_only,
        }

    def after_restore(self) -> None:
        """A newcomer has logged nothing yet, and so has no running sums to fill."""
        for owner, saved in self._saved.values():
            if saved.state is not None:
                owner.load_state_dict(saved.state)
        strategy = self._trainer.strategy
        with self._world.answered_by(self._world.answer_alone, None):
            for options in self.states.record.logged or ():
                value: Any = torch.zeros((), device=strategy.root_device)
                if options["metric_attribute"]:
                    value = self._module.get_submodule(options["metric_attribute"])
                self._results["training"].log(
                    value=value, sync_dist_fn=strategy.reduce, batch_size=1, **options
                )

    def after_round(self) -> None:
        """What is logged without `sync_dist` is rank 0's, also while another worker logs it."""
        if self._world.main != self._world.rank or self._world.rank == 0:
            return
        for name, part in self._local().items():
            metric: Any = part.owner
            if not isinstance(metric, Metric) or getattr(metric, "has_reset", False):
                continue
            if self.states.value(0, (name, "has_reset"), False):  # It has yet to log it.
                continue
            is_own = hasattr(metric, "meta") and metric.is_tensor and not metric.meta.sync.should
            for attribute, own in part.items():
                if is_own or attribute == "_forward_cache":
                    vars(metric)[attribute] = self.states.value(0, (name, attribute), own)
            if is_own:
                metric._computed = None

    def as_logged_by_rank_0(self, metrics: dict[str, Any], on_step: bool) -> dict[str, Any]:
        """For a line that rank 0 may not have lived to write. No round has ended since."""
        found = dict(metrics)
        for name, part in self._logged.items():
            logged: Any = part.owner
            key = self._results[name.split()[0]]._forked_name(logged, on_step)[1]
            if key not in found or logged.meta.sync.should:
                continue
            value, count, latest = (
                self.states.value(0, (name, attribute), None)
                for attribute in ("value", "cumulated_batch_size", "_forward_cache")
            )
            if on_step and latest is not None:
                found[key] = latest
            elif not on_step and value is not None:
                found[key] = value if count is None else value / count
        return found
