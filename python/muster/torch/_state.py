"""The state of modules, optimizers and the like, as a replica's `save` and `load` callbacks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from muster._errors import FailureError
from muster.torch._shards import is_sharded, local, sharded_as


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Shard(NamedTuple):
    """Stands for a DTensor, whose mesh belongs to one replica."""

    part: Tensor


def _is_shard(value: Any) -> bool:
    return getattr(value, "_fields", None) == Shard._fields


def _portable(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return Shard(local(tree)) if is_sharded(tree) else tree
    if isinstance(tree, Mapping):
        return {key: _portable(value) for key, value in tree.items()}
    return type(tree)(map(_portable, tree)) if type(tree) in (list, tuple) else tree


def _conform(theirs: Any, own: Any, parameter: Tensor | None = None) -> Any:
    """Gives what has arrived the meshes, devices and classes of this replica's own state."""
    if _is_shard(theirs):
        like = own if is_sharded(own) else parameter
        if not is_sharded(like) or local(like).shape != theirs.part.shape:
            raise FailureError("the job's state has a tensor that is sharded as none here is")
        return sharded_as(like, theirs.part.to(local(like).device))
    if isinstance(theirs, Mapping):
        known = own if isinstance(own, Mapping) else {}
        items = {key: _conform(value, known.get(key), parameter) for key, value in theirs.items()}
        return Counter(items) if isinstance(own, Counter) else items
    if type(theirs) in (list, tuple):
        owns = (
            own if type(own) is type(theirs) and len(own) == len(theirs) else [None] * len(theirs)
        )
        return type(theirs)(_conform(a, b, parameter) for a, b in zip(theirs, owns, strict=True))
    return theirs


def _load_module(module: nn.Module, theirs: Any) -> None:
    own = module.state_dict()
    if odd := set(own) ^ set(theirs):
        owner = "it" if min(odd) in own else "the job's"
        raise FailureError(
            f"this replica's model does not match the job's: only {owner} has {min(odd)!r}"
        )
    own.update(_conform(theirs, own))  # It has the layers' versions too.
    module.load_state_dict(own)


def _load_optimizer(optimizer: Optimizer, theirs: Any) -> None:
    own = optimizer.state_dict()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    by_index = dict(enumerate(parameters))
    state = {
        index: _conform(values, own["state"].get(index), by_index.get(index))
        for index, values in theirs["state"].items()
    }
    optimizer.load_state_dict({**theirs, "state": state})


def named(model: Stateful, others: Iterable[Stateful]) -> dict[str, Stateful]:
    """The names are those in a checkpoint: "model", and then each object's class."""
    objects = {"model": model}
    for each in others:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"a {type(each).__name__} cannot be part of the state, as it has no state_dict() "
                "and load_state_dict()"
            )
        name = type(each).__name__
        while name in objects:
            name += "'"
        objects[name] = each
    return objects


class State:
    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        self._objects = objects

    def save(self) -> object:
        return {name: _portable(each.state_dict()) for name, each in self._objects.items()}

    def load(self, state: Any) -> None:
        if set(state) != set(self._objects):
            raise FailureError(
                f"this replica's state has {', '.join(self._objects)}, and the job's has "
                f"{', '.join(map(str, state))}"
            )
        for name, each in self._objects.items():
            if isinstance(each, nn.Module):
                _load_module(each, state[name])
            elif isinstance(each, Optimizer):
                _load_optimizer(each, state[name])
            else:
                each.load_state_dict(_conform(state[name], each.state_dict()))
