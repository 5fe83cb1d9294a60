"""Trains a small classifier with NumPy, to the same weights whichever workers are killed.

muster run -n 4 --drill kill --drill-interval 2s -- python fashion_mnist.py --steps 3000
"""

import argparse
import gzip
import hashlib
import os
import sys
import zlib
from pathlib import Path

# The bits of a matrix product may depend on the number of threads. NumPy reads this on import.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from numpy.typing import NDArray

import muster

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

PIXELS, HIDDEN, CLASSES = 28 * 28, 64, 10
SHAPES = ((PIXELS, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,))
SIZES = [int(np.prod(shape)) for shape in SHAPES]
MICRO_BATCHES, MICRO_BATCH_SIZE = 16, 8


def read_idx(path: Path, dimensions: int, width: int) -> Bytes:
    try:
        data = gzip.decompress(path.read_bytes())
        if data[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it is not the IDX file that its name promises")
        count = int.from_bytes(data[4:8], "big")
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(count, width)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        print(f"cannot read {path}: {error}", file=sys.stderr)
        sys.exit(2)


def load(folder: Path, part: str) -> tuple[Bytes, Bytes]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 3, PIXELS)
    return images, read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 1, 1).ravel()


def layers(flat: Floats) -> list[Floats]:
    """Views of the weights and biases, which share one array so that one call reduces them."""
    parts = np.split(flat, np.cumsum(SIZES)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def forward(weights: list[Floats], images: Bytes) -> tuple[Floats, Floats, Floats]:
    inputs = images.astype(np.float32) / np.float32(255)
    hidden = np.maximum(inputs @ weights[0] + weights[1], 0)
    return inputs, hidden, hidden @ weights[2] + weights[3]


def backward(weights: list[Floats], images: Bytes, labels: Bytes) -> Floats:
    inputs, hidden, scores = forward(weights, images)
    errors = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(len(labels)), labels] -= 1
    inner = (errors @ weights[2].T) * (hidden > 0)
    parts = (inputs.T @ inner, inner.sum(axis=0), hidden.T @ errors, errors.sum(axis=0))
    return np.concatenate([part.ravel() for part in parts])


def train(images: Bytes, labels: Bytes, steps: int) -> Floats:
    flat = np.random.default_rng(0).normal(0, 0.05, sum(SIZES)).astype(np.float32)
    weights, momentum, gradient = layers(flat), np.zeros_like(flat), np.zeros_like(flat)
    total = muster.ExactSum(flat.size, max_terms=MICRO_BATCHES)

    with muster.Replica(state={"weights": flat, "momentum": momentum}) as replica:
        for step in replica.steps(steps):  # A step that does not commit comes again.
            total.clear()
            for index in step.share(MICRO_BATCHES):
                random = np.random.default_rng((step.number, index))
                batch = random.integers(len(labels), size=MICRO_BATCH_SIZE)
                total.add(backward(weights, images[batch], labels[batch]))
            step.allreduce(total.array)
            if step.commit():
                total.read(gradient)
                momentum *= 0.9
                momentum += gradient / (MICRO_BATCHES * MICRO_BATCH_SIZE)
                flat -= 0.05 * (1 - step.number / steps) * momentum
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    test_images, test_labels = load(args.data, "t10k")
    try:
        flat = train(*load(args.data, "train"), args.steps)
    except muster.Left:
        return  # This worker was drained, and the others go on.
    accuracy = np.mean(forward(layers(flat), test_images)[2].argmax(axis=1) == test_labels)
    print(f"digest {hashlib.sha256(flat.tobytes()).hexdigest()[:16]}, accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
