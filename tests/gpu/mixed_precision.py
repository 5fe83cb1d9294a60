"""A convolutional network as people train them: float16, channels last, fused, from a loader."""

import argparse
import os
import signal
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import muster.torch
from device import BACKENDS, DEVICE, digest
from faults import RANK, Faults, report

WAYS = {
    "exact": {"exact": True},
    "quantized": {"quantized": True},
    "group": {"backend": BACKENDS["group"]},
}
parser = argparse.ArgumentParser()
parser.add_argument("way", choices=WAYS)
parser.add_argument("--faults", type=Faults, default="")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--sigterm-at", type=int, help="the step in which `muster run` gets a SIGTERM")
args = parser.parse_args()

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
labels = torch.arange(512) % 4
data = TensorDataset(torch.randn(512, 4, 8, 8) + labels.view(-1, 1, 1, 1), torch.eye(4)[labels])
norm = nn.GroupNorm(2, 16) if args.way == "exact" else nn.BatchNorm2d(16)
layers = [nn.Conv2d(4, 16, 3), norm, nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(16, 4, 6), nn.Flatten()]
model = nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256.0, growth_interval=100)
sampler = muster.torch.Sampler(data, 16, micro_batches=6)
loader = DataLoader(data, batch_sampler=sampler, pin_memory=True)


def loss_of(images, targets):
    images, targets = (each.to(DEVICE, non_blocking=True) for each in (images, targets))
    with torch.autocast(DEVICE.type, torch.float16):
        return (model(images).float().softmax(1) - targets).square().mean()


numbers = []
with muster.torch.Replica(model, optimizer, scaler, bucket_bytes=256, **WAYS[args.way]) as replica:
    for step in replica.steps(args.steps):
        args.faults.strike(step)
        for batch in step.batches(loader):
            scaler.scale(loss_of(*batch)).backward()
            if step.number == args.sigterm_at:
                if RANK == 0:
                    os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(100)  # Another thread saves the last commit.
        if step.commit():
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            numbers.append(step.number)
            args.faults.committed(step)

report("weights", digest(model.state_dict().values()))
report("steps", numbers[-1] + 1)
report("first step", numbers[0])
# A guess has a loss of 0.1875.
assert (loss := loss_of(*data.tensors).item()) < 0.15, loss
