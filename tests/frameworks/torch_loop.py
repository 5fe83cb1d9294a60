"""A worker that prints its commits, and never ends: BACKEND LOADER_WORKERS."""

import os
import sys

import torch
from torch.utils.data import DataLoader

import muster.torch

torch.set_num_threads(1)
data = torch.ones(100, 300)
model = torch.nn.Sequential(torch.nn.Linear(300, 1000), torch.nn.Linear(1000, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
sampler = muster.torch.Sampler(data, 2, 4)
loader = DataLoader(data, batch_sampler=sampler, num_workers=int(sys.argv[2]))
options = {"backend": sys.argv[1], "hash_interval": 1, "collective_timeout": 3600}
replica = muster.torch.Replica(
    model, optimizer, checkpoint_dir="saved", checkpoint_every=10**9, **options
)
for step in replica.steps(10**9):
    for batch in step.batches(loader):
        model(batch).square().mean().backward()
    if step.commit():
        optimizer.step()
        print(replica.rank, os.getpid(), step.number, step.members, flush=True)
