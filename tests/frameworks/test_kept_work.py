"""The survivors of a death compute no micro-batch twice, and end on the weights of a calm run."""

import json
from pathlib import Path

import numpy as np
import pytest

WORKER = Path(__file__).parent / "kept_work.py"


# Rank 2's fourth micro-batch is one that it has taken over from rank 0.
@pytest.mark.parametrize(
    ("kind", "deaths"),
    [("plain", ["0:-1", "2:3"]), ("exact", ["0:1", "2:3"]), ("jax", ["0:1", "2:3"])],
)
def test_through_a_death_and_another_in_the_redo(start, build, with_torch, tmp_path, kind, deaths):
    python, variables = with_torch

    def train(workers, *faults):
        flags = ["--standby=off", "--heartbeat-timeout=10m", f"--checkpoint-dir=saved{workers}"]
        job = [build / "bin/muster", "run", "-n", workers, *flags, "--", python, WORKER]
        out = start(*job, kind, *faults, **variables).output()
        return sorted(each for line in out.splitlines() for each in json.loads(line))

    assert train(4, *deaths) == train(1)
    calm, ours = np.load(tmp_path / "weights0-0.npy"), np.load(tmp_path / "weights2-1.npy")
    np.testing.assert_allclose(ours, calm, rtol={"exact": 0, "plain": 1e-9, "jax": 1e-6}[kind])


def test_gathered_parts_are_in_the_order_of_their_micro_batches(start, build, with_torch, tmp_path):
    python, variables = with_torch
    job = [build / "bin/muster", "run", "-n", 3, "--standby=off", "--", python, WORKER]
    start(*job, "gather", "0:1", **variables).output()
    assert np.load(tmp_path / "weights1-1.npy").tolist() == list(range(12))
