"""One rank of three, which compares Muster with Gloo: the backend's calls, the Store, and DDP."""

import copy
import datetime
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import muster.torch
from testbed import await_condition

torch.set_num_threads(1)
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
    dist.all_gather_single(whole, own(2), group)
    found += [
        piece := torch.empty(2),
        dealt := torch.empty(2),
        mixed := torch.empty(SIZE * (RANK + 1)),
    ]
    dist.reduce_scatter_single(piece, own(2 * SIZE), group=group)
    dist.scatter(dealt, list(own(SIZE, 2)) if RANK == 1 else None, 1, group)
    dist.all_to_all_single(mixed, own(6), [RANK + 1] * SIZE, [1, 2, 3], group)
    found.append(gathered := [torch.empty(2) for _ in range(SIZE)] if RANK == 0 else None)
    dist.gather(own(2), gathered, 0, group)

    found.append(received := torch.empty(1 << 18))
    sending = dist.isend(own(1 << 18), (RANK + 1) % SIZE, group)
    dist.recv(received, (RANK - 1) % SIZE, group)
    sending.wait()
    found.append(objects := [None] * SIZE)
    dist.all_gather_object(objects, RANK, group)
    dist.barrier(group)
    return found


def store_calls(store):
    store.set("a/b", "1")
    store.append("a/b", "2")
    found = [store.get("a/b"), store.add("n", 2), store.add("n", 3), store.get("n")]
    found += [
        store.compare_set("c", *pair) for pair in (("x", "y"), ("", "y"), ("x", "z"), ("y", "z"))
    ]
    found += [store.check(["a/b", "c"]), store.check(["a"]), store.multi_get(["c", "n"])]
    found += [store.delete_key("c"), store.delete_key("c")]
    with pytest.raises(dist.DistStoreError):
        store.wait(["c"], datetime.timedelta(milliseconds=10))
    return found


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
expected = store_calls(dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
assert store_calls(dist.PrefixStore(str(RANK), muster.torch.Store())) == expected

pair = dist.new_group([0, 2])
if RANK != 1:
    dist.all_reduce(total := own(1), group=pair)
    assert total == 2

reference = train(GLOO)
assert_close(train(OURS), reference)
assert_close(train("replica"), reference)

dist.barrier()
# A death may fail the barrier of a rank that is still in it.
Path(f"passed-{RANK}").touch()
if RANK == 1:
    await_condition(lambda: len(list(Path().glob("passed-*"))) == SIZE, "all passed the barrier")
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(dist.DistBackendError, match="because of rank 1"):
    dist.all_reduce(own(1))
print("agreed", flush=True)
os._exit(0)
