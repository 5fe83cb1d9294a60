"""Which ranks share a batch, for each way to lay a model over a mesh."""

import multiprocessing

import pytest
import torch._dynamo  # noqa: F401  # Or each fork would.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import muster.torch
from muster.torch._tensor_parallel import data_parallel_place


def in_a_fork(function, *arguments):
    """torch remembers a rank's meshes for as long as the process lasts."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def model_of(rank, names, split, sharded):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2 ** len(names))
    mesh = init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=tuple(names))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if split:
        parallelize_module(model, mesh[split], {"0": ColwiseParallel()})
    return fully_shard(model, mesh=mesh[tuple(sharded)]) if sharded else model


def place_of(rank, *layout):
    return data_parallel_place(model_of(rank, *layout).modules(), rank, dist.get_world_size())


def lengths_before_and_after_sharding():
    sampler = muster.torch.Sampler(range(48), batch_size=3, micro_batches=2)
    before, _model = len(sampler), model_of(0, "ab", "b", "a")
    return before, len(sampler)


@pytest.mark.parametrize(
    ("names", "split", "sharded", "batches"),
    [
        ("ab", None, "ab", [0, 1, 2, 3]),
        ("ab", None, "b", [0, 1, 2, 3]),
        ("ab", "b", "a", [0, 0, 1, 1]),
        ("ab", "a", "b", [0, 1, 0, 1]),
        ("ab", "b", None, [0, 0, 1, 1]),
        ("abc", "c", "ab", [0, 0, 1, 1, 2, 2, 3, 3]),
        (["dp_shard"], "dp_shard", None, [0, 1]),
    ],
)
def test_only_the_ranks_of_a_tensor_parallel_group_share_a_batch(names, split, sharded, batches):
    for rank, batch in enumerate(batches):
        assert in_a_fork(place_of, rank, names, split, sharded) == (batch, max(batches) + 1)


def test_a_samplers_length_counts_the_batches_of_the_model_that_exists(monkeypatch):
    monkeypatch.setenv("MUSTER_RANKS_PER_REPLICA", "4")
    assert in_a_fork(lengths_before_and_after_sharding) == (2, 4)
