"""The random numbers of a micro-batch, which do not depend on the member that runs it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from muster._seeds import host_preserved, mix, seed_host
from muster.torch._shards import most_sharded
from muster.torch._tensor_parallel import data_parallel_place, first_ranks_seed

# torch's seed is random, and almost surely larger, unless the program has set one.
_LARGEST_CHOSEN_SEED = 2**32


class Seeds:
    """`wanted` is a seed, "auto" for the program's own, or None to leave the generators alone."""

    def __init__(self, wanted: int | Literal["auto"] | None, devices: Iterable[torch.device]):
        self.wanted = wanted if wanted in (None, "auto") else operator.index(wanted)
        self._own = self.wanted if isinstance(self.wanted, int) else torch.initial_seed()
        self._devices = [each for each in set(devices) if each.type != "cpu"]
        self.seed = self.order = self._own  # The latter shuffles the data.
        self.used = False  # The job's steps have loops over micro-batches.
        self.new_seed: int | None = None  # For the members to take on at the next commit.
        self.rank = self.shard = 0
        # The ranks of a tensor-parallel group have one batch, and so one of these.
        self.data_rank, self.data_ranks = 0, 1

    def place(self, model: nn.Module, rank: int, shards: int) -> None:
        """Every rank of the replica must call it."""
        self.rank, self.shard = rank, rank % shards
        self.data_rank, self.data_ranks = data_parallel_place(model.modules(), self.shard, shards)
        if self.data_ranks < shards:
            self._own = first_ranks_seed(most_sharded(model.parameters()), self._own)
            self.seed = self.order = self._own

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "order": self.order, "used": self.used}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.order, self.used = state["seed"], state["order"], state["used"]
        self.new_seed = None

    def resume(self) -> None:
        """After a checkpoint is loaded. Ranks' seeds may differ, and the first replica's counts."""
        is_chosen = self.wanted != "auto" or self._own < _LARGEST_CHOSEN_SEED
        if (
            self.rank == self.shard
            and self.wanted is not None
            and is_chosen
            and self._own != self.seed
        ):
            self.new_seed = self._own

    def of(self, *key: int | str) -> int | None:
        """The seed of this rank's part of some work."""
        return None if self.wanted is None else mix(self.seed, *key, self.data_rank)

    def set(self, *key: int | str) -> None:
        self._set(self.of(*key))

    def set_alike(self, *key: int | str) -> None:
        """For choices that all ranks of a replica must make alike."""
        self._set(None if self.wanted is None else mix(self.seed, *key, 0))

    def _set(self, seed: int | None) -> None:
        if seed is None:
            return
        seed_host(seed)
        for device in self._devices:
            module = torch.get_device_module(device)
            with module.device(device):
                module.manual_seed(seed)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts back the generators that `set` changes."""
        with contextlib.ExitStack() as stack:
            if self.wanted is not None:
                stack.enter_context(host_preserved())
                for device in self._devices:
                    module = torch.get_device_module(device)
                    stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            yield
