"""The state of modules, optimizers and the like, as a replica's `save` and `load` callbacks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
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
    if isinstance(theirs, Tensor) and isinstance(own, Tensor):
        return theirs.to(own.device)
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
    # `own` has the layers' versions too. Loading copies to a device, tensor by tensor.
    own.update({k: v if isinstance(v, Tensor) else _conform(v, own[k]) for k, v in theirs.items()})
    module.load_state_dict(own)


def _as_it_was(theirs: Tensor, loaded: Tensor, parameter: Tensor) -> Tensor:
    """Loading casts to the parameter's type, and a fused optimizer needs the parameter's layout."""
    if loaded.dtype != theirs.dtype:
        loaded = theirs.to(loaded.device)
    if loaded.shape == parameter.shape and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)
    return loaded


@torch.no_grad()
def _overwrite(own: Any, theirs: Any, written: set[int]) -> Any:
    """`theirs`, in the tensors of `own` where those fit: a CUDA graph holds their addresses."""
    if isinstance(theirs, Mapping) and isinstance(own, Mapping):
        return {key: _overwrite(own.get(key), value, written) for key, value in theirs.items()}
    values = theirs.part if _is_shard(theirs) else theirs
    if not (isinstance(values, Tensor) and isinstance(own, Tensor)):
        return theirs
    home = local(own)
    if (home.shape, home.dtype) != (values.shape, values.dtype) or 0 in home.stride():
        return theirs
    if home.data_ptr() not in written:
        written.add(home.data_ptr())
        home.copy_(values)
    elif not torch.equal(home.cpu(), values):  # Groups may share a learning rate, or not.
        return theirs
    return own


def _load_optimizer(optimizer: Optimizer, theirs: Any) -> None:
    own = optimizer.state_dict()
    sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (own, theirs)]
    if sizes[0] != sizes[1]:
        raise FailureError(
            f"this replica's optimizer has groups of {sizes[0]} parameters, and the job's has "
            f"{sizes[1]}; give it all its groups before the loop"
        )
    parameters = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
    written: set[int] = set()
    state = {  # Some keep an entry that is no parameter's.
        index: _conform(values, own["state"].get(index), parameters.get(index))
        for index, values in _overwrite(own["state"], theirs["state"], written).items()
    }
    groups = [
        _conform(_overwrite(mine, group, written), mine)
        for mine, group in zip(own["param_groups"], theirs["param_groups"], strict=True)
    ]
    optimizer.load_state_dict({**theirs, "state": state, "param_groups": groups})
    for loaded, group in zip(optimizer.param_groups, groups, strict=True):  # Loading copies these.
        loaded.update({key: value for key, value in group.items() if isinstance(value, Tensor)})
    for index, parameter in parameters.items():
        for key, value in state.get(index, {}).items():
            loaded = optimizer.state[parameter]
            if isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
                loaded[key] = _as_it_was(value, loaded[key], parameter)


class Trainable:
    """Which parameters are frozen, as a program may change that at some step."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters

    def state_dict(self) -> str:
        return "".join(str(int(each.requires_grad)) for each in self._parameters)

    def load_state_dict(self, flags: str) -> None:
        for parameter, flag in zip(self._parameters, flags, strict=True):
            parameter.requires_grad_(flag == "1")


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
        # During a step, FSDP puts whole tensors in the place of these.
        self._shards = {
            name: {key: p for key, p in each.named_parameters() if is_sharded(p)}
            for name, each in objects.items()
            if isinstance(each, nn.Module)
        }

    def save(self, stand_ins: Mapping[int, Tensor] | None = None) -> object:
        """With `stand_ins` for the buffers, a step may be running on another thread."""
        return {name: _portable(self._state_of(name, stand_ins)) for name in self._objects}

    def _state_of(self, name: str, stand_ins: Mapping[int, Tensor] | None) -> Any:
        owner = self._objects[name]
        if stand_ins is None or not isinstance(owner, nn.Module):
            return owner.state_dict()
        state = {**owner.state_dict(keep_vars=True)}
        state |= {key: shard for key, shard in self._shards[name].items() if key in state}
        return {key: stand_ins.get(id(value), value) for key, value in state.items()}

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
