"""Lightning's training batches, for any rank and from any place in an epoch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.trainer.connectors.data_connector import _process_dataloader
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from torch.utils._pytree import tree_unflatten

from muster.torch._world import loaders
from muster.torch._world.data import RankData
from muster.torch._world.states import States


def remade(trainer: Any, source: Any, own: list[Any]) -> list[Any] | None:
    """A hosted rank's loaders, if the script's hook may divide the data by the rank by itself."""
    has_ranks = (loaders.set_rank(loaders.copy_of(each), 0, trainer.world_size) for each in own)
    if not source.is_module() or all(has_ranks):
        return None
    given = source.dataloader()
    combined = given if isinstance(given, CombinedLoader) else CombinedLoader(given)
    stage = trainer.state.fn, trainer.state.stage
    return [_process_dataloader(trainer, *stage, each) for each in combined.flattened]


class Fetcher(_PrefetchDataFetcher):
    """It reads nothing until it is asked for a batch, so that a step can begin before that."""

    def __init__(self, trainer: Any, states: States) -> None:
        super().__init__()
        self._trainer, self._states = trainer, states
        self.batches: list[Any] = []  # Read ahead.
        self.is_due = False  # An epoch has begun, and `open` has not been called.
        self.index = 0  # Of the next batch in this pass.

    def setup(self, combined: CombinedLoader) -> None:
        super().setup(combined)
        kind = _SUPPORTED_MODES[combined._mode]["iterator"]
        iterate = functools.partial(kind, limits=combined.limits)
        combined._iterator = iterate(combined.flattened)  # Which gives it a length.
        source = self._trainer.fit_loop._data_source
        self.data = RankData(
            self._states,
            "training",
            combined.flattened,
            lambda each: map(operator.itemgetter(0), iterate(each)),
            lambda rank: remade(self._trainer, source, combined.flattened),
        )

    def __iter__(self) -> Fetcher:
        self.reset()
        self.is_due, self.index = True, 0
        return self

    def open(self, index: int | None = None) -> None:
        """A new pass, or else the job's from that batch."""
        (self.data.begin if index is None else self.data.resume)()
        self.is_due, self.index, self.batches = False, index or 0, []
        self.iterator = self._reading(self.index)

    def _reading(self, start: int) -> Iterator[Any]:
        for batches in self.data.read(start):
            yield self.whole(batches), 0, 0

    def whole(self, batches: list[Any]) -> Any:
        return tree_unflatten(batches, self.combined_loader._spec)

    def __next__(self) -> Any:
        if self.length is None and not self.batches and not self.done:  # To know the last one.
            self.batches.append(super().__next__())
        batch = super().__next__()
        self.index += 1
        return batch
