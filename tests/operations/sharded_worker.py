"""sharded_worker.py FOLDER MESH DATA STEPS: as worker.py, for a sharded model.

MESH names the dimensions, of two ranks each: "dp" for FSDP2, and "tp" for tensor parallelism. DATA
is "sampler" or "stream". At the end, each rank compares its weights with those of a plain loop.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.data import DataLoader, IterableDataset

import muster.torch
from muster._seeds import mix

MICRO_BATCHES, BATCH, SEED = 2, 3, 5
folder, names, steps = Path(sys.argv[1]), tuple(sys.argv[2].split(",")), int(sys.argv[4])
data = torch.randn(48, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
batches = 2 if "dp" in names else 1  # Of one micro-batch.


class Rows(IterableDataset):
    def __iter__(self):
        return iter(data)


def say(**fields):
    place = {"rank": int(os.environ["MUSTER_RANK"]), "pid": os.getpid()}
    print(json.dumps({**place, **fields}), flush=True)


def new_model():
    torch.manual_seed(0)
    layers = nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(6, 6)).double()


def train_plainly():
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for number in range(steps):
        optimizer.zero_grad()
        for index in range(MICRO_BATCHES):
            first = (number * MICRO_BATCHES + index) * batches * BATCH % len(data)
            rows = data[first : first + batches * BATCH]
            parts = rows.split(BATCH)
            if sys.argv[3] == "stream":
                parts = [rows[part::batches] for part in range(batches)]
            for part, batch in enumerate(parts):
                torch.manual_seed(mix(SEED, number, index, part))
                ((model(batch) - batch).square().mean() / MICRO_BATCHES / batches).backward()
        optimizer.step()
    return model


def train():
    mesh = init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)
    model = new_model()
    if "tp" in names:
        plan = {
            "0": SequenceParallel(),  # Each rank's gradient is a partial sum.
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tp"], plan)
    if "dp" in names:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), 0.003, foreach=False)
    if sys.argv[3] == "stream":
        loader = muster.torch.Stream(DataLoader(Rows(), BATCH), MICRO_BATCHES)
    else:
        sampler = muster.torch.Sampler(data, BATCH, MICRO_BATCHES, shuffle=False)
        loader = DataLoader(data, batch_sampler=sampler)
        assert len(loader) == len(data) // (BATCH * MICRO_BATCHES * batches)
    # A tensor-parallel group must get one seed, even if the script gives it none.
    torch.manual_seed(SEED + (dist.get_rank() if "tp" in names else 0))
    for step in muster.torch.Replica(model, optimizer).steps(steps):
        hurried = (folder / "hurry").exists()
        for batch in step.batches(loader):
            time.sleep(0 if hurried else 0.3)
            if (folder / f"block-{os.environ['MUSTER_RANK']}").exists():
                say(event="blocked")
                dist.recv(torch.zeros(1), 1 - dist.get_rank(), tag=1)  # Nothing is ever sent.
            own = batch.chunk(2, 1)[mesh.get_local_rank("tp")] if "tp" in names else batch
            (model(own) - batch).square().mean().backward()
        if step.commit():
            optimizer.step()
            if not hurried and not step.learner:
                say(event="commit", step=step.number, members=step.members)
    return model


def flat(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([each.flatten() for each in whole])


dist.init_process_group("gloo")
trained = flat(train())
dist.destroy_process_group()
error = (trained - flat(train_plainly())).abs().max().item()
print(f"the weights are within {error:.1e} of the plain loop's", file=sys.stderr)
say(event="done", right=error < 1e-9)
