"""Trains FROZEN + TRAINED arrays of 8 MiB, and checks them at every step: FOLDER STEPS EVERY."""

import os
import sys
import time

import numpy as np

import muster

folder, steps, every = sys.argv[1].format(**os.environ), int(sys.argv[2]), int(sys.argv[3])
counts = np.arange(1 << 21, dtype=np.int32)
frozen = [counts + index for index in range(int(os.environ.get("FROZEN", "0")))]
trained = [counts + index for index in range(int(os.environ.get("TRAINED", "16")))]
state = {"frozen": frozen, "trained": trained}


def check(done):
    for arrays, added in ((frozen, 0), (trained, done)):
        for index, array in enumerate(arrays):
            assert np.array_equal(array, counts + (index + added)), (index, done)


first = None
for step in muster.Replica(state, checkpoint_dir=folder, checkpoint_every=every).steps(steps):
    if first is None:
        check(first := step.number)
        print("began at", first, flush=True)
    if str(step.number) == os.environ.get("LONG_STEP"):
        print("in the long step", flush=True)
        time.sleep(10_000)
    if step.commit():
        for array in trained:
            array += 1
check(steps)
