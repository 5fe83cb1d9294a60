"""The random numbers of a micro-batch, which do not depend on the member that runs it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch

from muster._seeds import host_preserved, mix, seed_host

# torch's seed is random, and almost surely larger, unless the program has set one.
_LARGEST_CHOSEN_SEED = 2**32


class Seeds:
    """`wanted` is a seed, "auto" for the program's own, or None to leave the generators alone."""

    def __init__(self, wanted: int | Literal["auto"] | None, devices: Iterable[torch.device]):
        self.wanted = wanted if wanted in (None, "auto") else operator.index(wanted)  # type: ignore[arg-type]
        self._own = self.wanted if isinstance(self.wanted, int) else torch.initial_seed()
        self._devices = [each for each in set(devices) if each.type != "cpu"]
        self.seed = self.order = self._own  # The latter shuffles the data.
        self.used = False  # The job's steps have loops over micro-batches.
        self.shard = 0

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "order": self.order, "used": self.used}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.order, self.used = state["seed"], state["order"], state["used"]

    def resume(self) -> list[str]:
        """After a checkpoint has been loaded. Returns what the user should know."""
        before = self.seed
        if self._own == before or self.wanted is None:
            return []
        if self.wanted != "auto":
            self.seed = self._own
            return [f"the seed is now {self._own}, and was {before}; the data keeps its order"]
        if self._own >= _LARGEST_CHOSEN_SEED:
            return []
        # Each rank may have set one of its own.
        return [f"the seed stays {before}; to change it, give the replica seed={self._own}"]

    def of(self, *key: int | str) -> int | None:
        """The seed of this rank's part of some work."""
        return None if self.wanted is None else mix(self.seed, *key, self.shard)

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
