"""Gets at this rank's part of a tensor that FSDP2 has sharded, and treats any other as whole."""

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from muster._sharded import ShardedArray


def _dtensor_class() -> Any:
    """Importing it takes a second, and a program that has such tensors has done that."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_sharded(tensor: object) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, _dtensor_class())


def local(tensor: Any) -> Tensor:
    """It shares the tensor's memory, and needs no gradient."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def sharded_as(like: Any, part: Tensor) -> Tensor:
    """The reverse of `local`."""
    if not is_sharded(like):
        return part
    return _dtensor_class().from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


@functools.lru_cache(maxsize=4096)
def _offset(shape: torch.Size, mesh: Any, placements: Any) -> tuple[int, ...]:
    utilities = importlib.import_module("torch.distributed.tensor._utils")
    sizes, offset = utilities.compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(start if all(sizes) else 0 for start in offset)


def placed_as(like: Any, part: Tensor) -> Any:
    """`part`, with its place in the whole if `like` is sharded. A partial sum has no place."""
    if not is_sharded(like) or any(each.is_partial() for each in like.placements):
        return part
    return ShardedArray(part, like.shape, _offset(like.shape, like.device_mesh, like.placements))


def most_sharded(tensors: Iterable[Tensor]) -> Any:
    """The first of those that are sharded over the most ranks. None if none is sharded."""
    sharded: Iterable[Any] = filter(is_sharded, tensors)
    return max(sharded, key=lambda each: each.device_mesh.size(), default=None)


def sum_over_shards(like: Any, number: int) -> int:
    """Of each rank's `number`, over the ranks that `like` is sharded on. All must call it."""
    mesh, partial = like.device_mesh, sys.modules["torch.distributed.tensor"].Partial()
    own = torch.tensor([number], device=local(like).device)
    return int(_dtensor_class().from_local(own, mesh, [partial] * mesh.ndim).full_tensor())
