"""Times the same steps under DDP on NCCL and under Muster, in turns."""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import muster.torch
from device import BACKENDS, DEVICE
from faults import RANK, REPLICAS, report

WARM_UP, TIMED, TURNS = 4, 12 // REPLICAS, 3 - REPLICAS // 2


def transformer():
    """As large as GPT-2's smallest, without the embeddings: 85 million parameters."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 12), torch.randn(32, 1024, 768, device=DEVICE)


def convnet():
    """As many layers and buffers as ResNet-50."""
    model = nn.Sequential()
    for _ in range(53):
        model.extend([nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.ReLU()])
    inputs = torch.randn(128, 256, 28, 28, device=DEVICE)
    return model.to(memory_format=torch.channels_last), inputs.to(memory_format=torch.channels_last)


class Clock:
    def __init__(self):
        self.times = []

    def tick(self, number):
        if number in (WARM_UP, WARM_UP + TIMED):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def milliseconds(self):
        return (self.times[1] - self.times[0]) / TIMED * 1000


def backward(model, inputs):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(inputs).square().mean()
    loss.backward()


def under_ddp(model, inputs):
    optimizer, clock = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), Clock()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for number in range(WARM_UP + TIMED + 1):
        clock.tick(number)
        optimizer.zero_grad()
        backward(wrapped, inputs)
        optimizer.step()
    return clock.milliseconds()


def under_muster(model, inputs, backend):
    optimizer, clock = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), Clock()
    with muster.torch.Replica(model, optimizer, backend=backend, hash_interval=0) as replica:
        for step in replica.steps(WARM_UP + TIMED + 1):
            clock.tick(step.number)
            for _ in step.micro_batches(REPLICAS):
                backward(model, inputs)
            assert step.commit()
            optimizer.step()
    return clock.milliseconds()


def fresh(make):
    torch.manual_seed(0)
    with DEVICE:
        return make()


dist.init_process_group("nccl", device_id=DEVICE)
for make in (transformer, convnet):
    times = {"DDP": [], "auto": [], "muster": []}
    for _ in range(TURNS):
        times["DDP"].append(under_ddp(*fresh(make)))
        for backend in BACKENDS.values():
            times[backend].append(under_muster(*fresh(make), backend))
    ddp = statistics.median(times.pop("DDP"))
    ratios = (f'backend="{name}" {statistics.median(ms) / ddp:.3f}' for name, ms in times.items())
    if RANK == 0:
        report(make.__name__, f"DDP {ddp:.1f} ms; over that, {', '.join(ratios)}")
dist.destroy_process_group()
