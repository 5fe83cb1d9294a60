"""The names by which members match their tensors, whatever order each made them in."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def plain_name(name: str) -> str:
    """The same with and without `torch.compile`."""
    return name.replace("_orig_mod.", "")


def _prefix(owner: str) -> str:
    return "" if owner == "model" else f"{owner}/"


def _modules(objects: Mapping[str, object]) -> Iterator[tuple[str, nn.Module]]:
    return ((name, each) for name, each in objects.items() if isinstance(each, nn.Module))


def parameter_names(objects: Mapping[str, object]) -> dict[nn.Parameter, str]:
    """A tied weight has the least of its names in the first module that has it."""
    names: dict[nn.Parameter, str] = {}
    for owner, module in _modules(objects):
        own: dict[nn.Parameter, str] = {}
        for path, parameter in module.named_parameters(remove_duplicate=False):
            name = _prefix(owner) + plain_name(path)
            own[parameter] = min(name, own.get(parameter, name))
        names |= {parameter: name for parameter, name in own.items() if parameter not in names}
    return names


def buffer_names(objects: Mapping[str, object]) -> dict[tuple[nn.Module, str], str]:
    """Of the persistent buffers, by their modules and their names in those."""
    found = [
        (_prefix(owner) + plain_name(f"{path}.{key}".lstrip(".")), module, key)
        for owner, root in _modules(objects)
        for path, module in root.named_modules(remove_duplicate=False)
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set
    ]
    found.sort(key=lambda each: each[0], reverse=True)
    return {(module, key): name for name, module, key in found}


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def by_class(objects: list[Stateful], first: Mapping[str, Stateful]) -> dict[str, Stateful]:
    """Adds each object to `first` under its class's name, as checkpoints have it."""
    named = dict(first)
    for each in objects:
        name = type(each).__name__
        while name in named:
            name += "'"
        named[name] = each
    return named


def object_names(model: nn.Module, others: list[Stateful]) -> dict[str, Stateful]:
    """Optimizers and schedulers of one class are told apart by what they train."""
    names = parameter_names(by_class(others, {"model": model}))

    def least_parameter(each: object) -> str:
        optimizer = getattr(each, "optimizer", each)
        trained = parameters_of(optimizer) if isinstance(optimizer, Optimizer) else []
        return min((names.get(parameter, "") for parameter in trained), default="")

    return by_class(sorted(others, key=least_parameter), {"model": model})
