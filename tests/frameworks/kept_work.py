"""A worker of test_kept_work.py: `kept_work.py KIND DEATH...`, where a death is RANK:COUNT.

That rank dies in step 2, before its micro-batch number COUNT there. With a COUNT of -1 it dies in
its last backward pass, when the first buckets are being reduced.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

KIND, *DEATHS = sys.argv[1:]
RANK = int(os.environ["MUSTER_RANK"])
DEATH = dict(tuple(map(int, each.split(":"))) for each in DEATHS).get(RANK)
COUNT, STEPS, FATAL = 12, 4, 2
computed = []


def die():
    Path(f"died{RANK}").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def note(step, index):
    if step.number == FATAL:
        if len(computed) == DEATH:
            die()
        computed.append(index)
        time.sleep(0.15 if DEATHS else 0)  # Work is copied only if it took longer than that.


def with_torch():
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import muster.torch

    torch.manual_seed(0)
    layers = [nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Linear(600, 600), nn.Linear(600, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    data = TensorDataset(torch.randn(500, 8).double())
    sampler = muster.torch.Sampler(data, batch_size=4, micro_batches=COUNT)
    loader = DataLoader(data, batch_sampler=sampler)
    options = {"exact": KIND == "exact"}

    def in_backward(_):
        if DEATH == -1 and len(computed) == COUNT // 4:
            time.sleep(0.2)  # Any moment will do, and this makes the telling one likely.
            die()

    model[0].weight.register_hook(in_backward)
    for step in muster.torch.Replica(model, optimizer, shares_by_speed=False, **options).steps(
        STEPS
    ):
        for (x,) in step.batches(loader):
            note(step, float(x.sum()))
            step.backward(model(x).square().mean(), weight=1 + int(x[0, 0] > 0))
        if step.commit():
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def with_jax():
    import jax.numpy as jnp

    import muster.jax

    replica = muster.jax.Replica(jnp.ones(1000), shares_by_speed=False)
    for step, w in replica.steps(STEPS):

        def gradient(index):
            note(step, index)  # noqa: B023
            return w * (index + step.number)  # noqa: B023

        mean = step.mean_over(COUNT, gradient)
        if step.commit():
            replica.state = w - 0.01 * mean
    return np.asarray(replica.state)


def gathering():
    import torch

    import muster.torch

    parts = []
    for step in muster.torch.Replica(torch.nn.Linear(1, 1)).steps(FATAL + 1):
        own = [note(step, index) or index for index in step.micro_batches(COUNT)]
        parts = step.allgather_bytes(bytes(own)) if step.number == FATAL else []
        step.commit()
    return np.array(list(b"".join(parts)))


if DEATHS and Path(f"died{RANK}").exists():  # A replacement would take a part of the work.
    while not Path(f"weights{len(DEATHS)}-1.npy").exists():
        time.sleep(0.05)
weights = {"jax": with_jax, "gather": gathering}.get(KIND, with_torch)()
np.save(f"weights{len(DEATHS)}-{RANK}.npy", weights)
print(json.dumps(computed), flush=True)
