"""One rank of three, which compares the backend's collectives and DDP with Gloo's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import WorkResult
from torch.distributed import _functional_collectives as functional
from torch.testing import assert_close

import muster.torch

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
dist.init_process_group("muster", init_method="muster://")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
OURS, GLOO = dist.group.WORLD, dist.new_group(backend="gloo")


def own(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 5 + RANK).to(dtype)


def collectives(group):
    """What every kind of call gives."""
    found = []
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            found.append(own(2, 3, dtype=dtype))
            dist.all_reduce(found[-1], op, group)
    for op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
        for length in (2, 7):  # The first leaves a rank without a chunk.
            found += [everywhere := own(length, dtype=torch.int32) * 99, at_root := everywhere + 1]
            dist.all_reduce(everywhere, op, group)
            dist.reduce(at_root, 1, op, group)
            at_root *= RANK == 1
        found.append(piece := torch.empty(2, dtype=torch.int64))
        dist.reduce_scatter(piece, list(own(SIZE, 2, dtype=torch.int64)), op, group)
    found.append(sparse := (own(6, 2) * (own(6, 1) > 3) * (RANK != 0)).to_sparse(1))
    dist.all_reduce(sparse, group=group)
    found.append(functional.all_reduce(own(3), "sum", group) + 0)
    found += [strided := own(3, 4).t(), rooted := own(5), sent := own(5, dtype=torch.bool)]
    assert_close(
        dist.all_reduce(strided, group=group, async_op=True).get_future().wait(), [strided]
    )
    dist.broadcast(sent, 1, group)
    dist.reduce(rooted, 2, group=group)
    if RANK != 2:
        rooted.zero_()  # Gloo leaves anything there.

    found += [parts := [torch.empty(2) for _ in range(SIZE)], whole := torch.empty(2 * SIZE)]
    dist.all_gather(parts, own(2), group)
    dist.all_gather_into_tensor(whole, own(2), group)
    found += [
        piece := torch.empty(2),
        dealt := torch.empty(2),
        mixed := torch.empty(SIZE * (RANK + 1)),
    ]
    dist.reduce_scatter_tensor(piece, own(2 * SIZE), group=group)
    dist.scatter(dealt, list(own(SIZE, 2)) if RANK == 1 else None, 1, group)
    dist.all_to_all_single(mixed, own(6), [RANK + 1] * SIZE, [1, 2, 3], group)
    found.append(gathered := [torch.empty(2) for _ in range(SIZE)] if RANK == 0 else None)
    dist.gather(own(2), gathered, 0, group)
    found.append(with_own := [torch.zeros(2), own(2), torch.zeros(2)])
    dist.gather(with_own[1], with_own if RANK == 1 else None, 1, group)

    found.append(received := torch.empty(1 << 18))
    sending = dist.isend(own(1 << 18), (RANK + 1) % SIZE, group)
    dist.recv(received, (RANK - 1) % SIZE, group)
    sending.wait()
    found.append(objects := [None] * SIZE)
    dist.all_gather_object(objects, RANK, group)
    dist.barrier(group)
    return found


def a_coalesced_work_covers_all_its_calls(group, device):
    first, second = own(1 << 20), own(2)
    with dist._coalescing_manager(group, device, async_ops=True) as manager:
        dist.all_reduce(first, group=group)
        dist.all_reduce(second, group=group)
    manager.wait()
    assert (first[-1], second.tolist()) == (3, [3, 6])


def a_list_may_have_strided_tensors():
    table, column = torch.zeros(2, SIZE), torch.zeros(2, 2)[:, 0]
    columns = list(table.unbind(1)) if RANK == 2 else None
    dist.gather(own(2), columns, 2)
    assert RANK != 2 or table.tolist() == [[0, 1, 2], [1, 2, 3]]
    dist.scatter(column, columns, 2)
    assert_close(column, own(2))


def a_list_that_does_not_fit_is_refused_and_other_roots_fail_the_call():
    with pytest.raises(
        ValueError, match=r"3 elements of torch\.float32, but this rank's own has 2"
    ):
        dist.scatter(own(2), [own(2), own(3), own(2)], RANK)
    with pytest.raises(ValueError, match=r"6 rows cannot be split as \[3, 3\] among 3 ranks"):
        dist.all_to_all_single(own(6), own(6), None, [3, 3])
    for call in (dist.gather, dist.scatter):
        for root in (RANK, (RANK + 1) % SIZE):
            group = dist.new_group()
            with pytest.raises(dist.DistBackendError, match="out of step"):
                call(own(2), list(own(SIZE, 2)) if root == RANK else None, root, group)
                dist.barrier(group)


def train_sparse(group):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Embedding(9, 2, sparse=True), process_group=group
    )
    model(torch.tensor([RANK, 2 * RANK, 8])).square().sum().backward()
    return model.module.weight.grad.to_dense()


def train(way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 600), nn.GELU(), nn.Linear(600, 600), nn.BatchNorm1d(600))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    first, inputs, targets = copy.deepcopy(model), torch.randn(20, SIZE, 16, 8), torch.randn(600)
    if way == "replica":
        with muster.torch.Replica(model, optimizer) as replica:
            for step in replica.steps(len(inputs)):
                for index in step.micro_batches(SIZE):
                    (model(inputs[step.number, index]) - targets).square().mean().backward()
                assert step.commit()
                optimizer.step()
    else:
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=way)
        for batch in inputs:
            optimizer.zero_grad()
            (wrapped(batch[RANK]) - targets).square().mean().backward()
            optimizer.step()
        for each in model.buffers():  # DDP would do so at its next forward pass.
            dist.broadcast(each, 0, way)
    assert (model[3].bias - first[3].bias).abs().max() > 1e-2
    return model.state_dict()


assert_close(collectives(OURS), collectives(GLOO), atol=0, rtol=0)
assert_close(train_sparse(OURS), train_sparse(GLOO))
assert isinstance(OURS, muster.torch.ProcessGroup) and OURS.name() == "muster"
assert WorkResult(dist.barrier(async_op=True).get_future_result().wait()) == WorkResult.SUCCESS
a_list_may_have_strided_tensors()
a_list_that_does_not_fit_is_refused_and_other_roots_fail_the_call()
with pytest.raises(ValueError, match=r"no ReduceOp\.BOR for torch\.float32"):
    dist.all_reduce(own(1), dist.ReduceOp.BOR)

GPU = torch.device("cuda", 0)  # Naming one does not need one.
a_coalesced_work_covers_all_its_calls(dist.new_group(device_id=GPU), GPU)

if TORCH >= (2, 14):
    dist.gather_single(own(1), whole := torch.zeros(SIZE) if RANK == 1 else None, 1)
    assert RANK != 1 or whole.tolist() == [0, 1, 2]
if TORCH >= (2, 16):
    mixed = dist.new_group(backend="cpu:muster,cuda:gloo")
    names = [mixed._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")]
    assert names == ["muster", "gloo"]
    assert_close(collectives(mixed), collectives(GLOO), atol=0, rtol=0)
    dist.all_reduce(total := own(1), group=dist.split_group(split_ranks=[[0], [2, 1]]))
    assert total == [0, 3, 3][RANK]

pair = dist.new_group([0, 2])
if RANK != 1:
    dist.all_reduce(total := own(1), group=pair)
    assert total == 2

reference = train(GLOO)
assert_close(train(OURS), reference)
assert_close(train("replica"), reference)

dist.barrier()
dist.destroy_process_group()
print("agreed", flush=True)
