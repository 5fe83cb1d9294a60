"""Delays streams so that a missing wait gives a wrong gradient.

Each case is for two members. As a program it runs the named cases, and data_plane.py calls them.
"""

import sys
import warnings

import torch
from torch import nn

import muster.torch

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


def train(weights, loss_of, steps, options):
    """`loss_of(factor)` must give each element of each weight a gradient of `factor`."""
    with muster.torch.Replica(weights, bucket_bytes=2 * 4 * SIZE, **options) as replica:
        for step in replica.steps(steps):
            for index in step.micro_batches(2):
                loss_of(2.0 * (step.number + index)).backward()
            # Before anything that waits for the device.
            seen = [each.grad.clone() for each in weights]
            assert step.commit()
            values = torch.stack([each.cpu() for each in seen]).unique().tolist()
            assert values == [2.0 * step.number + 1], (step, values)


def weights_on(*devices):
    return nn.ParameterList(torch.ones(SIZE, device=device) for device in devices)


def side_streams(options):
    """Each bucket has two weights, and the gradient that comes first is made on a slow stream."""
    weights, side = weights_on(*["cuda"] * 6), torch.cuda.Stream()

    def loss_of(factor):
        terms = []
        for quick, slow in zip(weights[::2], weights[1::2], strict=True):
            terms.append((quick * factor).sum())
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                terms.append((SlowBackward.apply(slow) * factor).sum())
        torch.cuda.current_stream().wait_stream(side)
        return sum(terms)

    train(weights, loss_of, 3, options)


def other_stream(options):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = weights_on(*["cuda"] * 6)

        def loss_of(factor):
            return sum((SlowBackward.apply(each) * factor).sum() for each in weights)

        train(weights, loss_of, 3, options)


def two_devices(options, other="cpu"):
    """Autograd runs the hooks of each device on a thread of its own."""
    weights = weights_on(*["cuda", other] * 24)

    def loss_of(factor):
        branches = (sum((w * factor).sum() for w in weights[k::2]) for k in (0, 1))
        return sum(each.cpu() for each in branches)

    train(weights, loss_of, 10, options)


def blocking_copies(options):
    model = nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(50))).cuda()
    inputs = torch.randn(4, 8, device="cuda")
    replica = muster.torch.Replica(model, hash_interval=0, **options)
    with replica, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in replica.steps(4):
            torch.cuda.set_sync_debug_mode("warn" if step.number == 2 else "default")
            model(inputs).sum().backward()
            assert step.commit()
    copies = sum("called a synchronizing" in str(each.message) for each in caught)
    assert copies == 0, f"a step with 150 buffers made {copies} blocking copies"


if __name__ == "__main__":
    from device import BACKENDS

    for case in sys.argv[2:]:
        globals()[case]({"backend": BACKENDS[sys.argv[1]]})
