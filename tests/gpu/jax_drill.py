"""Trains with `muster.jax` through failures, and compares the weights with a plain loop's."""

import argparse
import functools
import hashlib
import os

import jax
import numpy as np

import muster.jax
from faults import Faults, report

parser = argparse.ArgumentParser()
parser.add_argument("--faults", type=Faults)
args = parser.parse_args()

# Other checks share the GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_enable_x64", True)
data = jax.random.normal(jax.random.key(0), (101, 16, 9))


@jax.jit
def gradient(weights, number, index):
    batch = data[(number * 4 + index) % len(data)]
    return jax.grad(lambda w: ((jax.nn.tanh(batch[:, 1:] @ w) - batch[:, 0]) ** 2).mean())(weights)


def initial():
    return jax.random.normal(jax.random.key(1), (8,))


replica = muster.jax.Replica(initial())
for step, weights in replica.steps(10**6):
    args.faults.strike(step)
    mean = step.mean_over(4, functools.partial(gradient, weights, step.number))
    if step.commit():
        replica.state, steps = weights - 0.01 * mean, step.number + 1
        args.faults.committed(step)

reference = initial()
for number in range(steps):
    reference -= 0.01 * sum(gradient(reference, number, index) for index in range(4)) / 4
np.testing.assert_allclose(replica.state, reference, atol=1e-10, rtol=0)
assert replica.state.devices() == data.devices()
report("weights", hashlib.sha256(np.asarray(replica.state).tobytes()).hexdigest()[:16])
