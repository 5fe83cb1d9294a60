"""A training script as people write them: two stages, evaluation, an early stop and a save.

It knows nothing of the faults. Its gradients are whole numbers, so that the result does not depend
on how the members share them.
"""

import sys
import time

import numpy as np

import muster

SEED, PACE = int(sys.argv[1]), float(sys.argv[2])
MICRO_BATCHES = 6
random = np.random.default_rng(SEED)
weights = random.integers(-1000, 1000, 50_000).astype(float)
momentum = np.zeros_like(weights)
history = []


def save():
    return {"weights": weights, "momentum": momentum, "history": np.array(history)}


def load(state):
    weights[:], momentum[:] = state["weights"], state["momentum"]
    history[:] = state["history"].tolist()


def work(*key):
    """Mostly brief, and now and then longer than a signal waits for a step."""
    draw = np.random.default_rng([SEED, *key]).random()
    time.sleep(PACE * (0.8 if draw < 0.01 else 0.02 * draw))


def train(stage, total):
    replica = muster.Replica((save, load))
    for step in replica.steps(total):
        gradient = np.zeros_like(weights)
        for micro_batch in step.share(MICRO_BATCHES):
            work(stage, step.number, micro_batch)
            gradient += np.roll(weights, step.number + micro_batch) % 7 - 3
        step.allreduce(gradient)
        if not step.commit():
            continue
        momentum[:] = momentum // 2 + gradient
        weights[:] -= momentum
        if step.number % 10 != 9:
            continue
        work(stage, step.number)
        history.append(float(weights.sum()))
        if stage == 1 and len(history) == 6 + SEED % 3:
            if SEED % 2:
                break
            step.stop()
    return replica.rank


time.sleep(PACE * 0.2)  # Imports and data.
train(0, 40)
momentum[:] = 0
if train(1, 10_000) == 0:
    with open("model.bin", "wb", buffering=0) as file:
        file.write(weights.tobytes())
        time.sleep(PACE * 0.5)
        file.write(np.array(history).tobytes())
