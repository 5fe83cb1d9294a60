"""Delays streams so that a missing wait gives a wrong gradient, and counts the host's waits."""

import sys
import warnings

import torch
from torch import nn

import muster.torch
from device import BACKENDS, DEVICE
from faults import RANK, report

BACKEND = BACKENDS[sys.argv[1]]
DELAY = 50_000_000  # In cycles.
SIZE = 1024


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, value):
        return value.clone()

    @staticmethod
    def backward(_, gradient):
        torch.cuda._sleep(DELAY)
        return gradient.clone()


def train(weights, loss_of, steps):
    """`loss_of(factor)` must give each element of each weight a gradient of `factor`."""
    with muster.torch.Replica(weights, backend=BACKEND, bucket_bytes=2 * 4 * SIZE) as replica:
        for step in replica.steps(steps):
            for index in step.micro_batches(2):
                loss_of(2.0 * (step.number + index)).backward()
            assert step.commit()
            seen = torch.stack([each.grad.to(DEVICE) for each in weights]).unique().tolist()
            assert seen == [2.0 * step.number + 1], (step, seen)


def weights_on(*devices):
    return nn.ParameterList(torch.ones(SIZE, device=device) for device in devices)


def side_streams():
    """Each bucket has two weights, and the gradient that comes first is made on a slow stream."""
    weights, side = weights_on(*[DEVICE] * 6), torch.cuda.Stream()

    def loss_of(factor):
        terms = []
        for quick, slow in zip(weights[::2], weights[1::2], strict=True):
            terms.append((quick * factor).sum())
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                terms.append((SlowBackward.apply(slow) * factor).sum())
        torch.cuda.current_stream().wait_stream(side)
        return sum(terms)

    train(weights, loss_of, 4)


def other_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = weights_on(*[DEVICE] * 6)
        train(weights, lambda f: sum((SlowBackward.apply(w) * f).sum() for w in weights), 4)


def two_devices():
    """Autograd runs the hooks of each device on a thread of its own."""
    weights = weights_on(*[DEVICE, "cpu"] * 24)

    def loss_of(factor):
        branches = (sum((w * factor).sum() for w in weights[k::2]) for k in (0, 1))
        return sum(each.cpu() for each in branches)

    train(weights, loss_of, 30)


def blocking_copies():
    model = nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(50))).to(DEVICE)
    inputs = torch.randn(4, 8, device=DEVICE)
    replica = muster.torch.Replica(model, backend=BACKEND, hash_interval=0)
    with replica, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in replica.steps(4):
            torch.cuda.set_sync_debug_mode("warn" if step.number == 2 else "default")
            model(inputs).sum().backward()
            assert step.commit()
    copies = sum("called a synchronizing" in str(each.message) for each in caught)
    report(f"rank {RANK}'s blocking copies in a step with 150 buffers", copies)
    assert copies <= 1, copies


globals()[sys.argv[2]]()
