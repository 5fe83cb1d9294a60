"""The models that the training benchmarks use, on random data that lies in memory."""

from collections.abc import Callable

import torch
from torch import nn

BATCH = 32
STORED_BATCHES = 64


def cnn() -> nn.Module:
    first = [nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def perceptron(width: int) -> nn.Module:
    hidden = [nn.Linear(28 * 28, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    tokens = [nn.Flatten(), nn.Unflatten(1, (7, 112)), nn.Linear(112, 256)]
    return nn.Sequential(*tokens, *layers, nn.Flatten(), nn.Linear(7 * 256, 10))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "cnn": cnn,
    "mlp": lambda: perceptron(512),
    "wide-mlp": lambda: perceptron(2048),
    "transformer": transformer,
}


class Workload:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)
        # Adam's moments would decay to denormals, which make later steps slower than earlier ones.
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        self.model = MODELS[name]()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4)
        self._images = torch.rand(STORED_BATCHES, BATCH, 1, 28, 28)
        self._labels = torch.randint(10, (STORED_BATCHES, BATCH))

    def backward(self, model: nn.Module, batch: int) -> None:
        """`model` is this one's, or a wrapper of it."""
        batch %= STORED_BATCHES
        nn.functional.cross_entropy(model(self._images[batch]), self._labels[batch]).backward()

    def state(self) -> dict[str, object]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, object]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
