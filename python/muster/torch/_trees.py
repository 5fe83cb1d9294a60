"""Moves the nested values of a `state_dict` between replicas."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muster._errors import FailureError
from muster._sharded import ShardedArray, local_of
from muster.torch._names import plain_name
from muster.torch._shards import is_sharded, local, placed_as, sharded_as


def _part_of(value: Any) -> Any:
    """Some checkpoints have a DTensor's part, with no place, in a named tuple."""
    return value.part if getattr(value, "_fields", None) == ("part",) else local_of(value)


def portable(tree: Any, copy_up_to: float = -1) -> Any:
    """In new containers. Tensors of up to so many elements are copies."""
    if isinstance(tree, Tensor):
        part = local(tree) if is_sharded(tree) else tree
        part = part.detach().clone() if part.numel() <= copy_up_to else part
        return placed_as(tree, part)
    if isinstance(tree, Mapping):
        return {key: portable(value, copy_up_to) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(portable(each, copy_up_to) for each in tree)
    return tree if copy_up_to < 0 else copy.deepcopy(tree)


def _own_part(theirs: Any, like: Any) -> Tensor | None:
    """What has arrived may be this rank's part of a tensor that is sharded `like` that, or all."""
    part, own = _part_of(theirs), placed_as(like, local(like))
    if isinstance(theirs, ShardedArray | Tensor) and isinstance(own, ShardedArray):
        if tuple(theirs.shape) != own.shape:
            return None
        if part.shape != own.local.shape and part.shape == like.shape:
            places = zip(own.offset, own.local.shape, strict=True)
            return part[tuple(slice(start, start + size) for start, size in places)].clone()
        if isinstance(theirs, ShardedArray) and theirs.offset != own.offset:
            return None
    return part if part.shape == local(like).shape else None


def conform(theirs: Any, own: Any, parameter: Tensor | None = None) -> Any:
    """Gives what has arrived the meshes, devices and classes of this replica's own state."""
    if is_sharded(theirs):  # It is this replica's own, which `overwrite` has filled.
        return theirs
    part = _part_of(theirs)
    like: Any = own if isinstance(own, Tensor) else parameter
    if is_sharded(like) and isinstance(part, Tensor):
        # A moment that was saved whole has its parameter's shape.
        is_meant = part is not theirs or like is own or (part.ndim and part.shape == like.shape)
        if is_meant and (fitted := _own_part(theirs, like)) is not None:
            return sharded_as(like, fitted.to(local(like).device))
    if part is not theirs:
        raise FailureError("the job's state has a tensor that is sharded as none here is")
    if isinstance(theirs, Tensor) and isinstance(own, Tensor):
        return theirs.to(own.device)
    if isinstance(theirs, Mapping):
        known = own if isinstance(own, Mapping) else {}
        items = {key: conform(value, known.get(key), parameter) for key, value in theirs.items()}
        return Counter(items) if isinstance(own, Counter) else items
    if type(theirs) in (list, tuple):
        owns = (
            own if type(own) is type(theirs) and len(own) == len(theirs) else [None] * len(theirs)
        )
        return type(theirs)(conform(a, b, parameter) for a, b in zip(theirs, owns, strict=True))
    return theirs


@torch.no_grad()
def overwrite(own: Any, theirs: Any, written: set[int]) -> Any:
    """`theirs`, in the tensors of `own` where those fit: a CUDA graph holds their addresses."""
    if isinstance(theirs, Mapping) and isinstance(own, Mapping):
        return {key: overwrite(own.get(key), value, written) for key, value in theirs.items()}
    values = _part_of(theirs)
    if not (isinstance(values, Tensor) and isinstance(own, Tensor)):
        return theirs
    home = local(own)
    fits = (home.shape, home.dtype) == (values.shape, values.dtype)
    if not fits or {home.layout, values.layout} != {torch.strided} or 0 in home.stride():
        return theirs
    if home.data_ptr() not in written:
        written.add(home.data_ptr())
        home.copy_(values)
    elif not torch.equal(home.cpu(), values.cpu()):  # Groups may share a learning rate, or not.
        return theirs
    return own


def load_module(module: nn.Module, theirs: Mapping[str, Any]) -> None:
    own = module.state_dict()
    keys = {plain_name(key): key for key in own}
    if odd := set(keys) ^ set(map(plain_name, theirs)):
        owner = "this one" if min(odd) in keys else "the job's"
        raise FailureError(f"the model does not match the job's: only {owner} has {min(odd)!r}")
    # `own` has the layers' versions too. Loading copies to a device, tensor by tensor.
    for name, value in theirs.items():
        key = keys[plain_name(name)]
        is_plain = isinstance(value, Tensor) and not is_sharded(own[key])
        own[key] = value if is_plain else conform(value, own[key])
    try:
        module.load_state_dict(own)
    except RuntimeError as error:
        raise FailureError(f"the model does not match the job's: {error}") from error
