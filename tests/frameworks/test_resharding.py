"""Checkpoints of sharded PyTorch models, read with other numbers of ranks."""

import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Rows and columns of each run's mesh.
MESHES = [(2, 1), (3, 1), (0, 0)]
if os.environ.get("MORE_MESHES"):
    MESHES += [(2, 2), (4, 1), (1, 1), (1, 2), (2, 2)]


@pytest.fixture
def train(start, build, with_torch):
    python, variables = with_torch

    def call(steps, rows, columns):
        ranks = rows * columns or 1
        launcher = [build / "bin/muster", "run", "-n", ranks, "--ranks-per-replica", ranks]
        program = [python, HERE / "torch_resharding.py", steps, rows, columns]
        flags = ["--max-restarts=0", "--heartbeat-timeout=10m", "--"]
        return start(*launcher, *flags, *program, **variables)

    return call


def test_each_run_goes_on_from_the_last_and_a_plain_model_loads_it(train, start, build, with_torch):
    for done, (rows, columns) in enumerate(MESHES):
        assert set(train(done + 1, rows, columns).output().splitlines()) == {f"step {done}"}
        if done == 1:
            export = ["checkpoint", "export", "saved", "model.safetensors", "--only=model"]
            start(build / "bin/muster", *export).output()
            python, variables = with_torch
            check = """if True:
                import muster, safetensors.torch, torch
                expected = dict(torch.load("plain-0.pt"))
                assert_close = torch.testing.assert_close
                assert_close(safetensors.torch.load_file("model.safetensors"), expected)
                assert_close(muster.load_checkpoint("saved").state["model"], expected)
            """
            start(python, "-c", check, **variables).output()


@pytest.mark.parametrize(("fixture", "rows"), [("sharded-1", 2), ("sharded-2", 1)])
def test_a_stored_one_opens(train, tmp_path, fixture, rows):
    shutil.copytree(HERE / "checkpoints" / fixture, tmp_path / "saved")
    assert set(train(3, rows, 1).output().splitlines()) == {"step 2"}
