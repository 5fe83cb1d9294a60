"""Tensor parallelism and torchtitan, through kills. tests/interop/large_models_test runs these."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from rig import LONG_HEARTBEAT, await_members
from testbed import await_condition

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/torch"


@pytest.mark.parametrize(
    ("mesh", "data"), [("dp,tp", "sampler"), ("tp,dp", "stream"), ("tp", "sampler")]
)
def test_tensor_parallelism_gives_a_plain_loops_weights_through_a_kill(rig, mesh, data):
    ranks = 2 ** len(mesh.split(","))
    program = (os.environ["TORCH_PYTHON"], HERE / "sharded_worker.py", rig.folder, mesh, data, 200)
    flags = (f"-n{2 * ranks}", f"--ranks-per-replica={ranks}", LONG_HEARTBEAT, "--standby=off")
    job = rig.muster("run", *flags, "--", *program)
    os.kill(await_members(job, 2, rank=ranks + 1)["pid"], signal.SIGKILL)
    await_members(job, 1)
    await_members(job, 2, rank=ranks + 1)
    assert rig.finish(job) == list(range(2 * ranks))
    assert "with 1 failure and 1 heal" in job.log


def test_the_ranks_that_share_a_batch_are_found_on_every_mesh(rig):
    checks = HERE.parent / "frameworks/torch_meshes.py"
    run = rig.start(os.environ["TORCH_PYTHON"], "-m", "pytest", checks)
    assert run.wait() == 0, "\n".join(run.out)


class Titan:
    """The debug model, from the same weights in every run."""

    STEPS = 10

    def __init__(self, build, folder):
        self.python, self.build, self.folder = os.environ["TORCHTITAN_PYTHON"], build, folder
        lines = (f"{a} times {b} is {a * b}.\n" for a in range(30) for b in range(30))
        (folder / "text").write_text("".join(lines))
        self.first = folder / "seed/checkpoint/step-0"
        self.run_plainly(1, "seed", "--seed-only")
        self.run_plainly(4, "plain", "--initial-load-path", self.first)

    def arguments(self, name, *flags):
        return (
            self.folder / "text",
            "--steps",
            self.STEPS,
            "--output-dir",
            self.folder / name,
            *flags,
        )

    def run_plainly(self, ranks, name, *flags):
        launcher = (self.build / "bin/muster", "run", f"-n{ranks}", "--max-restarts=0", "--")
        program = (self.python, HERE / "plain_titan.py", *self.arguments(name, *flags))
        variables = {**os.environ, "PYTHONPATH": str(EXAMPLES), "HF_HOME": str(self.folder)}
        subprocess.run(
            list(map(str, (*launcher, *program))), env=variables, check=True, timeout=900
        )

    def distance(self, *folders):
        command = [self.python, HERE / "plain_titan.py", "--distance", *folders]
        variables = {**os.environ, "PYTHONPATH": str(EXAMPLES)}
        return float(subprocess.check_output(command, env=variables, timeout=900))

    def final(self, name):
        return self.folder / name / f"checkpoint/exports/step-{self.STEPS}"


@pytest.fixture(scope="module")
def titan(build, tmp_path_factory):
    return Titan(build, tmp_path_factory.mktemp("titan"))


@pytest.mark.parametrize(("ranks", "tensor_parallel"), [(2, 1), (4, 2)])
def test_torchtitan_gives_its_own_trainers_weights_through_a_kill(
    rig, titan, ranks, tensor_parallel
):
    name = f"tp{tensor_parallel}"
    flags = ("--initial-load-path", titan.first, "--tensor-parallel", tensor_parallel)
    program = (titan.python, EXAMPLES / "titan_on_cpu.py", *titan.arguments(name, *flags))
    # With two replicas at least, the steps that are left cannot pass before the heal.
    launcher = (f"-n{2 * ranks}", f"--ranks-per-replica={ranks}", "--min-replicas=2")
    logged = ("--log-dir", rig.folder, "--standby=off", LONG_HEARTBEAT)
    job = rig.muster("run", *launcher, *logged, "--", *program, HF_HOME=titan.folder)
    log = rig.folder / f"rank-{ranks + 1}.log"
    await_condition(lambda: not job.running or "step: 3 " in "".join(job.out), "step 3 has ended")
    os.kill(int(re.search(r"as process (\d+)", log.read_text())[1]), signal.SIGKILL)
    await_condition(lambda: not job.running, "the job has ended")
    assert job.wait() == 0, job.log
    assert "with 1 failure and 1 heal" in job.log
    error = titan.distance(titan.final(name), titan.final("plain"))
    trained = titan.distance(titan.first, titan.final("plain"))
    print(f"the weights have moved by {trained:.3g}, and differ by {error:.3g}")
    assert error < 1e-4 * trained
