"""Two stages, each with an early stop: FAULT. The first start meets the fault in a long step."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import muster.torch

torch.set_num_threads(1)
torch.manual_seed(0)
data = torch.randn(100, 4, 8, 3)  # By step and micro-batch.
model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in muster.torch.Replica(model, optimizer).steps(100):
    for index in step.micro_batches(4):
        model(data[step.number, index]).square().mean().backward()
    if step.number == 5 and sys.argv[1] == "signal":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(10_000)
    if step.commit():
        optimizer.step()
        if step.number == 9:
            break

optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in muster.torch.LocalSGD(model, sync_every=4).steps(100):
    for index in step.micro_batches(4):
        model(data[step.number, index]).square().mean().backward()
    optimizer.step()
    if step.number == 5:
        step.stop()

if sys.argv[1] == "kill" and not Path("killed").exists():
    Path("killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)
print([value.tolist() for value in model.state_dict().values()])
