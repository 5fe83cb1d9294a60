"""Trains through failures, and compares the weights with those of a plain loop."""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import muster.torch
import stand_in
from device import BACKENDS, digest
from faults import Faults, report

MICRO_BATCHES = 6

parser = argparse.ArgumentParser()
parser.add_argument("backend", choices=[*BACKENDS, "shared"])
parser.add_argument("--faults", type=Faults)
parser.add_argument("--sync", action="store_true", help="wait for the device, as timing code does")
parser.add_argument("--fsdp", action="store_true")
args = parser.parse_args()
if args.backend == "shared":  # Muster must notice that NCCL would refuse these workers.
    del os.environ["NCCL_HOSTID"]
    torch.cuda.set_device(0)

# In float64, rounding stays far below the effect of one lost or repeated micro-batch.
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = torch.randn(101, 16, 33).cuda()
norm = nn.LayerNorm if args.fsdp else nn.BatchNorm1d
layers = [nn.Linear(32, 256, bias=False), norm(256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()]
reference = nn.Sequential(*layers, nn.Linear(256, 1)).cuda()
model = copy.deepcopy(reference)
if args.fsdp:
    dist.init_process_group("nccl")
    fully_shard(model, mesh=init_device_mesh("cuda", (dist.get_world_size(),)))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def loss_of(model, number, index, shard):
    batch = data[((number * MICRO_BATCHES + index) * 2 + shard) % len(data)]
    return (model(batch[:, 1:]) - batch[:, :1]).square().mean()


optimizer, steps = optimizer_for(model), 0
options = {"backend": BACKENDS.get(args.backend, "auto"), "bucket_bytes": 1024, "hash_interval": 5}
with muster.torch.Replica(model, optimizer, **options) as replica:
    for step in replica.steps(10**6):
        if args.faults.strike(step):
            continue
        counts_waits = stand_in.is_active() and step.number == 2 and not step._has_learners
        if counts_waits:
            stand_in.reset()
        for index in step.micro_batches(MICRO_BATCHES):
            loss_of(model, step.number, index, replica.shard).backward()
            if counts_waits:
                stand_in.delay(0.5)  # So that the host has something to wait for.
            if args.sync:
                torch.cuda.synchronize()
        if step.commit():
            optimizer.step()
            if counts_waits and args.backend == "group" and not args.sync:
                report("host waits in a step", waits := stand_in.counters().host_waits)
                assert waits == 1, waits
            steps = step.number + 1
            args.faults.committed(step)

shards, optimizer = replica.ranks_per_replica, optimizer_for(reference)
for number in range(steps):
    optimizer.zero_grad()
    for index in range(MICRO_BATCHES):
        for shard in range(shards):
            (loss_of(reference, number, index, shard) / (MICRO_BATCHES * shards)).backward()
    optimizer.step()
weights = [each.full_tensor() if args.fsdp else each for each in model.parameters()]
torch.testing.assert_close(weights, list(reference.parameters()), atol=1e-10, rtol=0)
report("weights", digest([*weights, *model.buffers()]))
report("steps", steps)
if args.fsdp:
    dist.destroy_process_group()
