"""marked_worker.py FOLDER [TIMEOUT]: trains on data that a capture would show, and prints a digest.

It dawdles, and prints its commits, until FOLDER/hurry exists. TIMEOUT is that of its collectives.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import muster

STEPS, PARTS, LENGTH = 1500, 6, 1 << 13
GRADIENT, WEIGHT, VALUE = b"GRADIENT", b"A-WEIGHT", b"A-STORED-VALUE"


def marked(marker, length):
    return np.frombuffer(marker * length, dtype=np.int64).copy()


def gradient_of(step, parts):
    """Its sum over all parts is the same, whoever takes which."""
    total = np.zeros(LENGTH, dtype=np.int64)
    for part in parts:
        total += np.random.default_rng([step, part]).integers(1 << 40, size=LENGTH)
    return total


def digest_of(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def expected_digest():
    weights = sum(gradient_of(step, range(PARTS)) for step in range(STEPS))
    return digest_of(weights + marked(GRADIENT, LENGTH), marked(WEIGHT, 8 * LENGTH))


def main():
    folder, job = Path(sys.argv[1]), muster.init()
    options = {"collective_timeout": float(sys.argv[2])} if sys.argv[2:] else {}

    def say(**fields):
        print(json.dumps({"rank": job.rank, "pid": os.getpid(), **fields}), flush=True)

    weights = np.zeros(LENGTH, dtype=np.int64)
    # Only rank 0's first process has these, so all others must be sent them.
    first = job.rank == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    frozen = marked(WEIGHT if first else bytes(8), 8 * LENGTH)
    seen = np.zeros(LENGTH, dtype=np.int64)
    state = {"weights": weights, "frozen": frozen, "seen": seen}
    for step in muster.Replica(state, **options).steps(STEPS):
        if dawdles := not (folder / "hurry").exists():
            time.sleep(0.03)
            value = VALUE + str(step.number).encode()
            job.store.set(f"{os.getpid()}", value)
            assert job.store.get(f"{os.getpid()}") == value
        gradient, marks = gradient_of(step.number, step.share(PARTS)), marked(GRADIENT, LENGTH)
        step.allreduce(gradient)
        step.allreduce(marks, "max")
        if step.commit():
            weights += gradient
            seen[:] = marks if step.number == 0 else np.minimum(seen, marks)
            if dawdles:
                say(event="commit", step=step.number, members=step.members)
        elif not step.learner:
            say(event="redo", step=step.number)
    say(event="done", digest=digest_of(weights + seen, frozen))


if __name__ == "__main__":
    main()
