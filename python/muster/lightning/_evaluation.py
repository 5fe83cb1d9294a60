"""Makes each loader of Lightning's validation and test loops a round."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch

from muster import _events
from muster.lightning._fetcher import remade
from muster.lightning._fit import Fit
from muster.lightning._parts import Parts
from muster.torch._world import loaders
from muster.torch._world.rounds import Round
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap


class Evaluation:
    """A rank's sums are its own until the loader ends, so a host starts a lost rank's over."""

    parts: Parts

    def __init__(self, trainer: Any, fit: Fit) -> None:
        self._trainer, self._fit, self._world = trainer, fit, the_world()
        self._round: Round | None = None
        self._loader = 0  # Its index.
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
        ):
            loop.inference_mode = False  # As under Gloo. Its tensors do not say if they changed.
            wrap(loop, "setup_data", self._setup_data)
            wrap(loop, "_evaluation_step", self._step)
            wrap(loop, "_store_dataloader_outputs", self._end_loader)

    def segment(self) -> contextlib.AbstractContextManager[None]:
        return self._round.segment() if self._round else contextlib.nullcontext()

    def _setup_data(self, setup: Any) -> None:
        world, loop = self._world, setup.__self__
        with world.as_current_rank():
            setup()
        for loader in getattr(loop._combined_loader, "flattened", ()):
            loaders.set_rank(loader, world.rank, world.size)

    def _open(self, loop: Any, index: int) -> None:
        if self._round is None and not self._trainer.sanity_checking:
            # Or what has just been logged would be repeated for a death at any time until its end.
            self._world.exchange("an evaluation", b"")
            work = functools.partial(self._work, loop, index)
            self._round = Round(self.parts.states, "an evaluation", work, self._private)

    def _private(self) -> list[object]:
        batch = self._fit.paused_batch
        return [*self.parts.private(), *(batch.with_buffers if batch else ())]

    def _step(self, step: Any, batch: Any, number: int, index: int, iterator: Any) -> None:
        if self._world.current == self._world.rank:
            self._open(step.__self__, index)
        step(batch, number, index, iterator)
        self._world.channel.note_progress()

    def _end_loader(self, store: Any) -> None:
        self._open(store.__self__, 0)  # This rank may have had no batch.
        if self._round is not None:
            self._round.finish()
            self._round = None
            self.parts.after_round()
        store()

    def _work(self, loop: Any, index: int) -> None:
        trainer, own = self._trainer, loop._combined_loader.flattened
        self.parts.enter_stand_in()
        if batch := self._fit.paused_batch:
            batch.reset_buffers()
        loop._seen_batches_per_dataloader = defaultdict(int)
        given = remade(trainer, loop._data_source, own)
        loader = given[index] if given else loaders.copy_of(own[index])
        loaders.set_rank(loader, self._world.current, self._world.size)
        _set_sampler_epoch(loader, trainer.fit_loop.epoch_progress.current.processed)
        limit = loop.max_batches[index]
        batches = loader if limit == float("inf") else itertools.islice(loader, limit)
        for number, samples in enumerate(batches):
            trainer._logger_connector._first_loop_iter = False  # Or it would reset the sums.
            loop._evaluation_step(samples, number, index, None)

    def close(self) -> None:
        if self._round is not None:
            self._round.close()
            self._round = None

    def warn_of_missing_predictions(self) -> None:
        channel = self._world.channel
        if self._trainer.state.fn == "predict" and channel.hosted and channel.main == channel.rank:
            _events.logger.warning(
                "predict() gives each rank the results for its own samples, and ranks %s are gone",
                sorted(set(range(channel.size)) - set(channel.present)),
            )
