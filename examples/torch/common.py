"""What the PyTorch examples share: flags, data, a model and a report."""

import argparse
import contextlib
import gzip
import hashlib
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import muster

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--steps", type=int, required=True)
    flags.add_argument("--checkpoint-dir", type=Path)
    return flags


def run(main: Callable[[], None]) -> None:
    # Workers share the cores, and the bits of a sum may depend on the number of threads.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with contextlib.suppress(muster.Left):  # It was drained, and the others go on.
        main()


def _read_bytes(name: str, header: int) -> Tensor:
    try:
        content = gzip.decompress((DATA / name).read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        sys.exit(f"cannot read {DATA / name}: {error}. FASHION_MNIST names the folder")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


def fashion_mnist(part: str) -> TensorDataset:
    """`part` is "train" or "t10k"."""
    images = _read_bytes(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return TensorDataset(images, _read_bytes(f"{part}-labels-idx1-ubyte.gz", 8).long())


def cnn() -> nn.Sequential:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def loss_of(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images / 255), labels)


def digest(model: nn.Module) -> str:
    """Of the weights and the buffers."""
    total = hashlib.sha256()
    for tensor in model.state_dict().values():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        total.update(whole.numpy().tobytes())
    return total.hexdigest()[:16]


def report(model: nn.Module) -> None:
    images, labels = fashion_mnist("t10k")[:2000]
    with torch.no_grad():
        accuracy = (model.eval()(images / 255).argmax(1) == labels).float().mean()
    print(f"digest {digest(model)}, accuracy {accuracy:.2%}")
