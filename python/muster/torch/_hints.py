"""What a replica's objects tell about the arrays of its state, which Muster knows by their names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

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
        if owner in self._objects.optimizers and path.startswith("state/"):
            parameter, _, key = path.removeprefix("state/").rpartition("/")
            if key != "step" and parameter in self._trained:
                return _moment_of(self._trained[parameter], getattr(torch, dtype), shape)
        # Of tied weights, only the first name has been lent.
        tied = self._in_modules.get((owner, path))
        if tied is None or device_of(local(tied)) is None:
            return None
        fits = tied.dtype == getattr(torch, dtype) and list(tied.shape) == list(shape)
        return placed_as(tied, local(tied)) if fits else None


def _moment_of(parameter: nn.Parameter, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """An optimizer that has yet to step has no place for what it keeps of each weight."""
    part: Tensor = local(parameter)
    on_device = device_of(part) is not None
    if list(parameter.shape) != list(shape) or not (on_device or is_sharded(parameter)):
        return None
    device = part.device if on_device else "cpu"
    return placed_as(parameter, torch.empty(part.shape, dtype=dtype, device=device))
