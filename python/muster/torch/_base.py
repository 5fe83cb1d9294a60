"""What `Replica` and `DiLoCo` share."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from muster import _replica
from muster._sampling import number_rivals
from muster.torch import _discovery
from muster.torch._hints import StateHints
from muster.torch._names import Stateful
from muster.torch._seeds import Seeds
from muster.torch._shards import most_sharded, sum_over_shards
from muster.torch._state import State


def refuse_options(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if name in options:
            raise TypeError(f"muster.torch works out {name} by itself")


class TorchReplica(_replica.Replica):
    """A subclass gives it the state with `_use`, before the first attempt."""

    def __init__(
        self,
        model: nn.Module,
        devices: list[torch.device],
        seed: int | Literal["auto"] | None,
        options: dict[str, Any],
    ) -> None:
        _discovery.check_model(model)
        refuse_options(options, "buffers", "in_place")
        self._devices = devices
        self._seeds = Seeds(seed, devices)
        super().__init__((dict, id), in_place=True, **options)
        self._seeds.place(model, self.rank, self.ranks_per_replica)
        self._sharded = most_sharded(model.parameters())
        if self.ranks_per_replica == 1:
            try:
                _discovery.check_no_process_group()
            except BaseException:
                self._close_after_error()
                raise

    def _use(
        self, state: State, given: Mapping[str, Stateful], trained: list[nn.Parameter]
    ) -> None:
        """`given` and `trained` are as `State.upgrade` takes them."""
        assert self._callbacks is not None
        # They must not hold the replica, which is freed when it is dropped.
        callbacks = weakref.proxy(self._callbacks)
        self._callbacks.hints = StateHints(state.objects)
        self._callbacks.set(
            state.save,
            lambda theirs: state.load(theirs, callbacks.source),
            lambda theirs: state.upgrade(theirs, given, trained),
        )

    def _on_all_shards(self, condition: bool) -> bool:
        if self.ranks_per_replica == 1:
            return condition
        if dist.is_initialized() and dist.get_world_size() == self.ranks_per_replica:
            failures = torch.full((), int(not condition), device=self._devices[0])
            dist.all_reduce(failures)
            return not failures.item()
        if self._sharded is None:
            return condition
        return sum_over_shards(self._sharded, int(not condition)) == 0

    def _can_keep_work(self) -> bool:
        """The ranks of a replica must agree on that, so they must be able to ask each other."""
        size = self.ranks_per_replica
        has_group = size > 1 and dist.is_initialized() and dist.get_world_size() == size
        return size == 1 or has_group or self._sharded is not None

    def _log_idle_run(self, state: State) -> None:
        """After a loop that took no step, and so did not see the script's data."""
        known = state.data.positions.cursors
        samplers = number_rivals() if known else []
        for each in samplers:
            each._job_seed = self._seeds.order
        if samplers and not any(each._name() in known for each in samplers):
            state.notes.append(
                f"no step is left for the script's data, of {samplers[0]._name()}; the job has "
                f"trained on {next(iter(known))}"
            )
        state.log_notes(self.rank == 0)
