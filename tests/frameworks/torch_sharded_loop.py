"""One rank of an FSDP2 job with a stream and an evaluation: FAULT. It prints what it logs."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

import muster.torch

dist.init_process_group("gloo")
torch.manual_seed(0)
DATA = torch.randn(46, 4)


class Rows(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def loss_of(rows):
    is_victim = replica.rank == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_victim and (sys.argv[1], step.number) == ("kill", 4):
        os.kill(os.getpid(), signal.SIGKILL)
    return model(rows).square().mean()


def log(*words):
    if replica.shard == 0:
        print(*words, flush=True)


model = fully_shard(torch.nn.Linear(4, 6), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
stream = muster.torch.Stream(DataLoader(Rows(), 3), 2)
with muster.torch.Replica(model, optimizer, exact=True) as replica:
    for step in replica.steps(9):
        if step.starts_epoch:
            losses = step.evaluate(loss_of, DataLoader(DATA, 10))
            step.once(log, step.number, step.epoch, sum(losses).item())
        for rows in step.batches(stream):
            loss_of(rows).backward()
            if sys.argv[1] == "clip":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        if step.commit():
            optimizer.step()
dist.destroy_process_group()
