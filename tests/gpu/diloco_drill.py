"""Streaming DiLoCo through failures. A death loses local steps, so there is no reference."""

import argparse
import functools

import torch
from torch import nn

import muster.torch
from device import DEVICE, digest
from faults import Faults, report

parser = argparse.ArgumentParser()
parser.add_argument("--faults", type=Faults)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 1)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
outer = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)


def loss():
    inputs = torch.randn(256, 8, device=DEVICE)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


fragments = [model[0], model[1:]]
for step in muster.torch.DiLoCo(model, outer, sync_every=4, fragments=fragments).steps(10**6):
    args.faults.strike(step)
    for _ in step.micro_batches(2):
        loss().backward()
    optimizer.step()
    args.faults.committed(step)

report("weights", digest(model.state_dict().values()))
assert (final := loss().item()) < 1, final  # It begins near 8.
