"""The modules, optimizers and other objects that make up a replica's state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster.torch._names import Stateful, parameter_names, parameters_of, plain_name
from muster.torch._optimizers import NamedOptimizer
from muster.torch._shards import is_sharded, local, sharded_as
from muster.torch._trees import conform, load_module, portable

# Before a commit, a program may change counters and small tables, but not copies of its model.
SMALL_TENSOR = 1 << 16


def _is_plain_optimizer(each: object) -> bool:
    return isinstance(each, Optimizer) and {"state", "param_groups"} <= set(each.state_dict())


class Objects:
    """Saves and loads each object in a form that does not depend on the order of its parts."""

    def __init__(self, objects: Mapping[str, Stateful], names: Mapping[nn.Parameter, str] = {}):
        self.objects = dict(sorted(objects.items()))
        self.names = {**parameter_names(objects), **names}
        self.modules = {n: each for n, each in self.objects.items() if isinstance(each, nn.Module)}
        self.optimizers = {
            name: NamedOptimizer(each, self.names)
            for name, each in self.objects.items()
            if _is_plain_optimizer(each)
        }
        self.others = [n for n in self.objects if n not in self.modules | self.optimizers]
        # For those of the others that are schedulers.
        self.optimizer_of = {
            name: named
            for name in self.others
            for named in self.optimizers.values()
            if getattr(self.objects[name], "optimizer", None) is named.optimizer
        }
        # During a step, FSDP puts whole tensors in the place of these.
        self._shards = {
            name: {key: p for key, p in each.named_parameters() if is_sharded(p)}
            for name, each in self.modules.items()
        }

    def save(self, name: str, stand_ins: Mapping[int, Tensor] | None = None) -> Any:
        """With `stand_ins` for some tensors, by their ids, a step may be running."""
        if name in self.optimizers:
            return self.optimizers[name].state_dict()
        if name in self.optimizer_of:
            return self.optimizer_of[name].in_shared_order(self.objects[name].state_dict())
        if name not in self.modules:
            return self.objects[name].state_dict()
        state = self.modules[name].state_dict(keep_vars=stand_ins is not None)
        if stand_ins is not None:
            state = state | {key: each for key, each in self._shards[name].items() if key in state}
            state = {key: stand_ins.get(id(value), value) for key, value in state.items()}
        return {plain_name(key): state[key] for key in sorted(state, key=plain_name)}

    def load(self, name: str, theirs: Any) -> None:
        if name in self.modules:
            load_module(self.modules[name], theirs)
        elif name in self.optimizers:
            self.optimizers[name].load_state_dict(theirs)
        else:
            if name in self.optimizer_of:
                theirs = self.optimizer_of[name].from_shared_order(theirs)
            self.objects[name].load_state_dict(conform(theirs, self.objects[name].state_dict()))

    def from_format_1(self, state: Mapping[str, Any], given: Mapping[str, Stateful]) -> Any:
        """That format has the objects in the order `given`, and parameters by their positions."""
        own_names = {id(each): name for name, each in self.objects.items()}
        result = {own_names.get(id(given.get(name)), name): each for name, each in state.items()}
        for name, each in result.items():
            if name in self.optimizers:
                result[name] = self.optimizers[name].by_name(each)
            elif name in self.optimizer_of:
                result[name] = self.optimizer_of[name].in_shared_order(each)
        return result


class Rollback:
    """What the objects were at the last commit, once a step is about to change some of them."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.forget()

    def forget(self) -> None:
        self._states: dict[str, Any] = {}
        self._groups: dict[str, Any] = {}
        self._parameters: dict[nn.Parameter, Tensor] = {}
        self._rates: list[dict[str, Any]] = []

    def keep_rates(self) -> None:
        """In every attempt, as scripts step a scheduler whether or not they have committed."""
        self._rates = [each.copy() for each in self._live_rates()]

    def _live_rates(self) -> Iterator[dict[str, Any]]:
        for named in self._objects.optimizers.values():
            yield from named.optimizer.param_groups
        for name in self._objects.optimizer_of:
            scheduler = self._objects.objects[name]
            for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
                yield getattr(each, "__dict__", {})

    def undo_rates(self) -> None:
        """Once the body of an attempt that is redone has ended."""
        self._set_rates(self._rates)

    def _set_rates(self, rates: list[dict[str, Any]]) -> None:
        if len(live := list(self._live_rates())) == len(rates):
            for each, values in zip(live, rates, strict=True):
                each.update(values)

    @contextlib.contextmanager
    def committed_rates(self) -> Iterator[None]:
        """A member that is healed in the middle of an attempt runs all of that itself."""
        current = [each.copy() for each in self._live_rates()]
        self.undo_rates()
        try:
            yield
        finally:
            self._set_rates(current)

    def keep_settings(self) -> None:
        """Of all but the modules and the optimizers' moments."""
        objects = self._objects
        with self.committed_rates():
            for name in objects.others:
                if name not in self._states:
                    self._states[name] = portable(objects.save(name), SMALL_TENSOR)
            for name, named in objects.optimizers.items():
                if name not in self._groups:
                    self._groups[name] = portable(named.groups(), math.inf)

    def keep_optimizer(self, optimizer: Optimizer) -> None:
        self.keep_settings()
        for name, each in self._objects.objects.items():
            if each is optimizer and (name in self._objects.others or name not in self._states):
                self._states[name] = portable(self.saved(name, {}), math.inf)
        for each in parameters_of(optimizer):
            if each not in self._parameters:
                self._parameters[each] = local(each).clone()

    def saved(self, name: str, stand_ins: Mapping[int, Tensor] | None) -> Any:
        """The object's state as of the last commit. Another thread may ask, during a step."""
        if name in self._states:
            return self._states[name]
        if self._parameters:
            kept = list(self._parameters.items())
            stand_ins = {**(stand_ins or {}), **{id(p): sharded_as(p, part) for p, part in kept}}
        state = portable(self._objects.save(name, stand_ins))
        return {**state, "param_groups": self._groups[name]} if name in self._groups else state

    @torch.no_grad()
    def undo(self, keep_settings: bool = False) -> None:
        for parameter, before in self._parameters.items():
            local(parameter).copy_(before)
        if self._parameters or not keep_settings:
            for name, groups in self._groups.items():
                self._objects.optimizers[name].set_groups(groups)
            for name in sorted(self._states, key=self._objects.others.__contains__):
                self._objects.load(name, self._states[name])
        self._states, self._groups, self._parameters = {}, {}, {}
