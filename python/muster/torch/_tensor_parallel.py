"""What tensor parallelism changes: the ranks of a group have one batch, and one seed."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from muster.torch._shards import is_sharded, local

# For a mesh that shards parameters for data parallelism without FSDP's modules.
_DATA_DIMENSIONS = ("dp", "fsdp", "data", "batch")


def _fsdp_ranks(modules: Iterable[nn.Module]) -> set[int]:
    """This rank, and those that FSDP averages its gradients with."""
    ranks = {dist.get_rank()}
    for module in modules:
        if not hasattr(type(module), "_get_fsdp_state"):
            continue
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            ranks.update(group.mesh_info.mesh.mesh.flatten().tolist())
    return ranks


def _model_parallel_lines(modules: list[nn.Module]) -> set[tuple[int, ...]]:
    """The ranks along each dimension of the parameters' meshes that is not for data parallelism."""
    parameters: Iterable[Any] = (p for each in modules for p in each.parameters(recurse=False))
    meshes = {p.device_mesh for p in parameters if is_sharded(p)}
    if not (meshes and dist.is_initialized()):
        return set()
    averaged = _fsdp_ranks(modules)
    lines = {
        tuple(sorted(dist.get_process_group_ranks(mesh.get_group(dimension))))
        for mesh in meshes
        for dimension, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim)
        if mesh.size(dimension) > 1 and not name.startswith(_DATA_DIMENSIONS)
    }
    return {line for line in lines if not averaged.issuperset(line)}


def data_parallel_place(modules: Iterable[nn.Module], shard: int, shards: int) -> tuple[int, int]:
    """The index of this rank's batch among the replica's, and their number."""
    if shards == 1:
        return shard, shards
    # A rank is a number with one digit for each dimension, and these digits are struck out.
    digits = {(line[1] - line[0], len(line)) for line in _model_parallel_lines(list(modules))}
    for stride, size in sorted(digits, reverse=True):
        if shards % (stride * size) == 0:
            shard, shards = shard // (stride * size) * stride + shard % stride, shards // size
    return shard, shards


def batches_in_process(shards: int) -> int:
    """The same number, before a replica has been told which model it is for."""
    if shards == 1 or "torch.distributed.tensor" not in sys.modules:
        return shards
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    return data_parallel_place(
        (each for each in modules if "_parameters" in vars(each)), 0, shards
    )[1]


def placed_like(parameter: Any, gradient: Any) -> Any:
    """Without FSDP, a replicated parameter's gradient may be a partial sum on each rank."""
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient


def first_ranks_seed(like: Any, seed: int) -> int:
    """The seed of the first rank of the mesh that `like` is sharded on. All must call it."""
    halves = torch.tensor(divmod(seed, 2**32), device=local(like).device)
    for dimension in range(like.device_mesh.ndim):
        dist.broadcast(halves, group=like.device_mesh.get_group(dimension), group_src=0)
    high, low = halves.tolist()
    return int(high * 2**32 + low)
