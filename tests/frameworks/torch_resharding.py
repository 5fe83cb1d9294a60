"""One rank of a replica: STEPS ROWS COLUMNS. The mesh's rows are FSDP2's, and its columns are for
tensor parallelism. With no rows, the model is not sharded. It must end as a plain loop does."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import muster.torch

steps, rows, columns = map(int, sys.argv[1:])
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
# With one row in its last layer, some ranks have an empty part.
layers = nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 6), nn.Linear(6, 5), nn.Linear(5, 5)
plain = nn.Sequential(*layers, nn.Linear(5, 1))
plain[4].weight = plain[0].weight
model = copy.deepcopy(plain)
data = torch.linspace(-1, 1, 40).reshape(8, 5).sin() * torch.arange(1, steps + 1)[:, None, None]
if rows:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (rows, columns), mesh_dim_names=("rows", "columns"))
    if columns > 1:
        parallelize_module(model, mesh["columns"], {"2": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["rows"])

optimizer, plain_optimizer = (
    torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3, foreach=False) for each in (model, plain)
)
if rows == 3:  # It has moments already, as after reading a checkpoint and before a heal.
    model(data[0]).sum().backward()
    optimizer.step()
for step in muster.torch.Replica(model, optimizer, checkpoint_dir="saved").steps(steps):
    for _ in step.micro_batches(1):
        model(data[step.number]).square().mean().backward()
    if step.commit():
        optimizer.step()
        print("step", step.number, flush=True)

for batch in data:
    plain_optimizer.zero_grad()
    plain(batch).square().mean().backward()
    plain_optimizer.step()
whole = {
    name: each.full_tensor() if hasattr(each, "full_tensor") else each
    for name, each in model.state_dict().items()
}
assert_close(whole, dict(plain.state_dict()), rtol=0, atol=1e-12)
torch.save(plain.state_dict(), f"plain-{dist.get_rank() if rows else 0}.pt")
if rows:
    dist.destroy_process_group()
