"""Trains a classifier with JAX and Optax, and goes on while workers are killed.

muster run -n 3 --drill kill -- python classifier.py --steps 3000 --exact
"""

import argparse
import functools
import gzip
import hashlib
import itertools
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import NDArray

import muster.jax

Bytes = NDArray[np.uint8]

WIDTHS = (28 * 28, 64, 10)
MICRO_BATCHES, MICRO_BATCH_SIZE = 8, 16
DROPOUT = 0.1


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
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 3, WIDTHS[0])
    return images, read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 1, 1).ravel()


def initial_params() -> Any:
    random = np.random.default_rng(0)
    layers = [
        {"kernel": random.normal(0, (2 / rows) ** 0.5, (rows, columns)), "bias": np.zeros(columns)}
        for rows, columns in itertools.pairwise(WIDTHS)
    ]
    return jax.device_put(layers)


@jax.jit
def scores(params: Any, images: Bytes, key: Any = None) -> Any:
    hidden = jax.nn.relu(images / 255 @ params[0]["kernel"] + params[0]["bias"])
    if key is not None:
        hidden *= jax.random.bernoulli(key, 1 - DROPOUT, hidden.shape) / (1 - DROPOUT)
    return hidden @ params[1]["kernel"] + params[1]["bias"]


@jax.jit
@jax.grad
def gradient(params: Any, images: Bytes, labels: Bytes, key: Any) -> Any:
    logits = scores(params, images, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(int)).mean()


def train(images: Bytes, labels: Bytes, args: argparse.Namespace) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, args.steps))
    sampler = muster.jax.Sampler(labels, MICRO_BATCH_SIZE, MICRO_BATCHES)

    def micro_batch(step: muster.jax.Step, params: Any, samples: Any) -> Any:
        return gradient(params, images[samples], labels[samples], step.key())

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, moments: Any, grads: Any) -> Any:
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    params = initial_params()
    state = params, optimizer.init(params)
    with muster.jax.Replica(state, checkpoint_dir=args.checkpoint_dir) as replica:
        for step, (params, moments) in replica.steps(args.steps):
            term = functools.partial(micro_batch, step, params)
            grads = step.mean_over(sampler, term, exact=args.exact)
            if step.commit():
                replica.state = update(params, moments, grads)
    return replica.state[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--exact", action="store_true", help="the same weights with any failures")
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    test_images, test_labels = load(args.data, "t10k")
    try:
        params = train(*load(args.data, "train"), args)
    except muster.Left:
        return  # This worker was drained, and the others go on.
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(params)))
    accuracy = np.mean(np.argmax(scores(params, test_images), axis=1) == test_labels)
    print(f"digest {digest.hexdigest()[:16]}, accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
