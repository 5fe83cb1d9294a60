"""What a newcomer gets from the others, and what Muster's checkpoints hold."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from muster._errors import FailureError
from muster.torch import _discovery
from muster.torch._names import Stateful, object_names
from muster.torch._objects import Objects
from muster.torch._state import RECORD, check_same_objects
from muster.torch._trees import conform, portable
from muster.torch._world.states import States

_WORLD = "world"
_FORMAT = 1


def _held_objects(states: States, known: list[Any]) -> list[Stateful]:
    """Those with a state that a callback holds, such as a moving average of the model."""
    parameters = {p for each in known if isinstance(each, nn.Module) for p in each.parameters()}
    found: dict[int, Any] = {}
    for part in states.shared_parts().values():
        for _, value in part.items() if part.names is None else ():
            if isinstance(value, nn.Module):
                own = set(value.parameters())
                is_new = bool(own) and own.isdisjoint(parameters)
            else:
                is_new = hasattr(type(value), "load_state_dict") and not isinstance(
                    value, DataLoader | IterableDataset | Optimizer
                )
            if is_new and not any(value is each for each in known):
                found[id(value)] = value
    return list(found.values())


class JobState:
    def __init__(self, states: States, model: nn.Module, others: Sequence[Stateful]) -> None:
        self._states, self._world, self._model = states, states.world, model
        self.named = object_names(model, [*others, *_held_objects(states, [model, *others])])
        self.objects = Objects(self.named)
        _discovery.own_memory(self.objects.modules.values())
        self._copies: dict[str, Any] = {}

    def _weight_copies(self) -> dict[str, Any]:
        """The callbacks' attributes that have a tensor for each weight, and are too large to send
        in every step."""
        weights = list(self._model.parameters())
        trained = sum(each.requires_grad for each in weights)
        sizes = {len(weights), trained, len(self._model.state_dict())}
        found = {}
        for name, part in self._states.shared_parts().items():
            for attribute, value in part.items():
                if isinstance(value, list | dict) and len(value) in sizes:
                    values = list(value.values() if isinstance(value, dict) else value)
                    if all(isinstance(each, Tensor) for each in values) and any(
                        each.ndim > 1 and each.shape == weight.shape
                        for each in values
                        for weight in weights[:4]
                    ):
                        found[json.dumps([name, attribute])] = value
        return found

    def save(self) -> dict[str, Any]:
        objects = self.objects
        world = {
            "format": _FORMAT,
            "states": self._states.state_dict(),
            "size": self._world.size,
            "frozen": sorted(name for p, name in objects.names.items() if not p.requires_grad),
            "copies": portable(self._weight_copies()),
        }
        saved = {name: portable(objects.save(name)) for name in objects.objects}
        return {RECORD: {"format": 2}, _WORLD: world, **saved}

    def load(self, state: dict[str, Any]) -> None:
        objects = self.objects
        check_same_objects({RECORD, _WORLD, *objects.objects}, set(state))
        world = state[_WORLD]
        if world["format"] != _FORMAT:
            raise FailureError(
                f"the checkpoint's ranks have format {world['format']}, and this release reads up "
                f"to {_FORMAT}. Use the release of Muster that wrote it, or a later one"
            )
        if world["size"] != self._world.size:
            raise FailureError(
                f"the job's state is that of {world['size']} ranks, and this run has "
                f"{self._world.size}, which changes the global batch. To go on with that, give "
                "Muster another folder, and resume from the framework's own checkpoint"
            )
        for name in (*objects.modules, *objects.optimizers, *objects.others):
            objects.load(name, state[name])
        for parameter, name in objects.names.items():
            parameter.requires_grad_(name not in world["frozen"])
        self._states.load_state_dict(world["states"])
        self._copies = world["copies"]

    def restore(self, before_own: Callable[[], None] = lambda: None) -> None:
        """Gives the framework's objects the job's values. `before_own` may add such objects."""
        self._states.take_shared()
        parts = self._states.shared_parts()
        for key, value in self._copies.items():
            name, attribute = json.loads(key)
            values = vars(parts[name].owner)
            on_device = torch.utils._pytree.tree_map(lambda t: t.to(self._states.device), value)
            values[attribute] = conform(on_device, values.get(attribute))
        before_own()
        self._states.take_own()
