"""What a replica's objects tell about the arrays of its state, by their buffers' names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from muster._state_buffers import device_of
from muster.torch._names import plain_name
from muster.torch._objects import SMALL_TENSOR, Objects
from muster.torch._shards import is_sharded, local, placed_as


def _split(name: str) -> tuple[str, str]:
    """An object's name, and the path in its state."""
    owner, _, path = name.removeprefix("saved/").partition("/")
    return owner, path


class StateHints:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._in_modules = {
            (owner, plain_name(key)): parameter
            for owner, module in objects.modules.items()
            for key, parameter in module.named_parameters(remove_duplicate=False)
        }
        self._trained = {name: parameter for parameter, name in objects.names.items()}

    def is_replicated(self, name: str) -> bool:
        """Each rank has its own BatchNorm statistics, and any of them will do."""
        owner, path = _split(name)
        return owner in self._objects.modules and (owner, path) not in self._in_modules

    def changes_in_step(self, name: str, array: Any) -> bool:
        owner, path = _split(name)
        if owner in self._objects.modules:
            return (owner, path) not in self._in_modules
        return owner not in self._objects.optimizers and array.nbytes <= 8 * SMALL_TENSOR

    def allocate(self, name: str, dtype: str, shape: Sequence[int]) -> Any:
        owner, path = _split(name)
        kind = getattr(torch, dtype)
        if owner in self._objects.optimizers and path.startswith("state/"):
            # An optimizer that has yet to step has no place for what it keeps of each weight.
            trained, _, key = path.removeprefix("state/").rpartition("/")
            parameter = self._trained.get(trained) if key != "step" else None
        else:  # Of tied weights, only the first name has been lent.
            parameter = self._in_modules.get((owner, path))
        if parameter is None or list(parameter.shape) != list(shape):
            return None
        part = local(parameter)
        if device_of(part) is not None:
            is_tied = owner in self._objects.modules and part.dtype == kind
            return placed_as(parameter, part if is_tied else torch.empty_like(part, dtype=kind))
        if is_sharded(parameter):
            return placed_as(parameter, torch.empty(part.shape, dtype=kind, device="cpu"))
        return None
