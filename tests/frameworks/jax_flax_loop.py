"""Trains a model with BatchNorm and dropout in Flax's two styles, and prints a digest of each.

Each argument "STYLE:STEP:PLACE" kills rank 1 once: in a micro-batch, or in the evaluation.
"""

import hashlib
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

import muster.jax

STEPS = 6
DATA = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
ADAM = optax.adam(0.01)
sampler = muster.jax.Sampler(DATA, 4, micro_batches=5)


def maybe_die(style, step, place):
    fault = f"{style}:{step.number}:{place}"
    if fault in sys.argv and os.environ["MUSTER_RANK"] == "1" and not Path(fault).exists():
        Path(fault).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def augmented(samples):
    return DATA[samples] * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1, 4).astype("f")


def report(style, tree):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    print(style, hashlib.sha256(data).hexdigest()[:16], flush=True)


def train_nnx():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    scores = nnx.metrics.Average()
    gradient = nnx.jit(nnx.grad(lambda model, batch: jnp.mean(model(batch) ** 2)))
    update = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))

    def micro_batch(step, samples):
        grads = gradient(model, augmented(samples))
        maybe_die("nnx", step, "batch")
        return grads

    def score(step, batch):
        maybe_die("nnx", step, "evaluation")
        return model(batch).sum()

    for step, _ in muster.jax.Replica((model, optimizer, scores)).steps(STEPS):
        model.eval()
        scores.update(values=sum(step.map(partial(score, step), np.split(DATA, 5))))
        model.train()
        grads = step.mean_over(sampler, partial(micro_batch, step), exact=True)
        if step.commit():
            update(model, optimizer, grads)
    report("nnx", (nnx.state(model, nnx.Not(nnx.RngState)), optimizer, scores))


class Net(nn.Module):
    @nn.compact
    def __call__(self, batch):
        hidden = nn.BatchNorm(use_running_average=False)(nn.Dense(8)(batch))
        return nn.Dropout(0.5, deterministic=False)(hidden)


class TrainState(train_state.TrainState):
    batch_stats: dict


def train_linen():
    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradient(params, statistics, batch, key):
        variables = {"params": params, "batch_stats": statistics}
        out, changed = Net().apply(variables, batch, rngs={"dropout": key}, mutable="batch_stats")
        return jnp.mean(out**2), changed["batch_stats"]

    def micro_batch(step, state, samples):
        maybe_die("linen", step, "batch")
        return gradient(state.params, state.batch_stats, augmented(samples), step.key())

    update = jax.jit(TrainState.apply_gradients, donate_argnums=0)
    variables = jax.jit(Net().init)(jax.random.key(0), DATA)
    replica = muster.jax.Replica(TrainState.create(apply_fn=None, tx=ADAM, **variables))
    for step, state in replica.steps(STEPS):
        grads, statistics = step.mean_over(sampler, partial(micro_batch, step, state), exact=True)
        if step.commit():
            replica.state = update(state, grads=grads, batch_stats=statistics)
    report("linen", replica.state)


train_nnx()
train_linen()
