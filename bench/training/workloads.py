"""The models that the training benchmarks use, on random data that lies in memory."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

BATCH = 32
STORED_BATCHES = 64


def cnn() -> nn.Module:
    first = [nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def perceptron(width: int, layers: int = 2) -> nn.Module:
    hidden = [nn.Linear(width if layer else 28 * 28, width) for layer in range(layers)]
    for each in hidden if layers > 2 else ():  # Or a deep one's gradients would vanish.
        nn.init.kaiming_normal_(each.weight)
    parts = itertools.chain.from_iterable((each, nn.ReLU()) for each in hidden)
    return nn.Sequential(nn.Flatten(), *parts, nn.Linear(width, 10))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    tokens = [nn.Flatten(), nn.Unflatten(1, (7, 112)), nn.Linear(112, 256)]
    return nn.Sequential(*tokens, *layers, nn.Flatten(), nn.Linear(7 * 256, 10))


class ResidualBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            *convolution(outputs, outputs, 3, 1),
        )
        self.bypass = nn.Sequential(*(convolution(inputs, outputs, 1, 2) if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.bypass(x))


def convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def resnet18() -> nn.Module:
    stem = [*convolution(1, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [ResidualBlock(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


MODELS: dict[str, Callable[..., nn.Module]] = {
    "perceptron": perceptron,
    "cnn": cnn,
    "mlp": lambda: perceptron(512),
    "transformer": transformer,
    "resnet18": resnet18,
}


class Workload:
    """A micro-batch sleeps until it has taken `pace` seconds, as if a device were computing.

    `extra_mib` adds state that has no gradient. Each update changes every 64 KiB of it.
    """

    def __init__(
        self,
        name: str,
        pace: float = 0,
        extra_mib: int = 0,
        *,
        sizes: Sequence[int] = (),
        batch: int = BATCH,
        fused: bool = False,
    ) -> None:
        torch.set_num_threads(1)
        # Adam's moments would decay to denormals, which make later steps slower than earlier ones.
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        self.model = MODELS[name](*sizes)
        adam = functools.partial(torch.optim.AdamW, fused=True) if fused else torch.optim.Adam
        self.optimizer = adam(self.model.parameters(), 1e-4)
        self.extra = nn.ParameterList(
            nn.Parameter(torch.ones(1 << 20), requires_grad=False) for _ in range(extra_mib // 4)
        )
        self.pace = pace
        self.micro_batches = 0  # That this process has computed.
        self._backward_time = 0.0
        self._images = torch.rand(STORED_BATCHES, batch, 1, 28, 28)
        self._labels = torch.randint(10, (STORED_BATCHES, batch))

    def backward(self, model: nn.Module, batch: int) -> None:
        """`model` is this one's, or a wrapper of it."""
        end = time.monotonic() + self.pace
        batch %= STORED_BATCHES
        loss = nn.functional.cross_entropy(model(self._images[batch]), self._labels[batch])
        if self.pace:
            # A backward pass may start the reductions, so the sleep comes first.
            time.sleep(max(0, end - time.monotonic() - self._backward_time))
        began = time.thread_time()
        loss.backward()
        self._backward_time = time.thread_time() - began
        self.micro_batches += 1

    def update(self) -> None:
        self.optimizer.step()
        for each in self.extra:
            each[:: 1 << 14] += 1

    def parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "extra": self.extra}

    def state(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.parts().items()}

    def load(self, state: dict[str, Any]) -> None:
        for name, each in self.parts().items():
            each.load_state_dict(state[name])
