"""Gets at this rank's part of a tensor that FSDP2 has sharded, and treats any other as whole."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _dtensor_class() -> Any:
    """Importing it takes a second, and a program that has such tensors has done that."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, _dtensor_class())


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


def most_sharded(tensors: Iterable[Tensor]) -> Any:
    """The first of those that are sharded over the most ranks. None if none is sharded."""
    sharded: Iterable[Any] = filter(is_sharded, tensors)
    return max(sharded, key=lambda each: each.device_mesh.size(), default=None)


def sum_over_shards(like: Any, number: int) -> int:
    """Of each rank's `number`, over the ranks that `like` is sharded on. All must call it."""
    mesh, partial = like.device_mesh, sys.modules["torch.distributed.tensor"].Partial()
    own = torch.tensor([number], device=local(like).device)
    return int(_dtensor_class().from_local(own, mesh, [partial] * mesh.ndim).full_tensor())
