"""`muster.torch`. examples.py has its examples."""

import os
import signal
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("checks", ["steps", "state", "local_steps", "loops"])
def test_in_one_interpreter(start, with_torch, checks):
    python, variables = with_torch
    start(
        python, "-m", "pytest", "-p", "no:cacheprovider", HERE / f"torch_{checks}.py", **variables
    ).output()


def test_a_sharded_models_gradient_is_the_whole_batchs(start, build, with_torch):
    python, variables = with_torch
    run = [build / "bin/muster", "run", "-n4", "--ranks-per-replica=2", "--max-restarts=0"]
    program = ["--heartbeat-timeout=10m", "--", python, HERE / "torch_sharded.py"]
    start(*run, *program, **variables).output()


def test_a_sharded_model_reads_a_stream_and_evaluates_through_a_kill(start, build, with_torch):
    python, variables = with_torch

    def run(ranks, fault, *flags):
        launcher = [build / "bin/muster", "run", "-n", ranks, "--ranks-per-replica=2", *flags]
        program = ["--heartbeat-timeout=10m", "--", python, HERE / "torch_sharded_loop.py", fault]
        return start(*launcher, *program, **variables).finish()

    _, calm, log = run(2, "none")
    assert [line.split()[:2] for line in calm.splitlines()] == [
        ["0", "0"],
        ["4", "1"],
        ["8", "2"],
    ], log
    status, out, log = run(4, "kill")
    assert (status, out, "SIGKILL" in log) == (0, calm, True), log
    assert "before the members had averaged it" in run(2, "clip", "--max-restarts=0")[2]


def test_stages_end_alike_after_a_signal_in_a_step_and_a_kill_after_the_loop(
    start, build, with_torch
):
    """BatchNorm's statistics have changed when the signal comes, and must be saved as they were."""
    python, variables = with_torch

    def run(folder, fault):
        launcher = [build / "bin/muster", "run", "-n1", "--heartbeat-timeout=10m"]
        program = ["--checkpoint-dir", folder, "--", python, HERE / "torch_stages.py", fault]
        return start(*launcher, *program, **variables)

    calm, stopped = run("calm", "none"), run("saved", "signal")
    assert "step 5 is saved in" in stopped.finish()[2]
    status, out, log = run("saved", "kill").finish()
    assert (status, out) == (0, calm.output()), log
    assert "finished 2 stages, of 10, 2 steps" in log


def await_commit(job, members):
    """Each member's process id, once all have committed a step with just so many."""
    pids = {}
    while len(pids) < members:
        rank, pid, _, size = map(int, job.line().split())
        pids = pids | {rank: pid} if size == members else {}
    return pids


def test_a_process_group_is_rebuilt_after_a_kill_and_a_freeze(start, build, with_torch):
    """Gloo's own timeout is an hour, and it would wait that out for a frozen rank."""
    python, variables = with_torch
    # Nobody restarts, so that the numbers of members tell the recoveries apart.
    run = [build / "bin/muster", "run", "-n4", "--shrink-only", "--heartbeat-timeout=4s", "--"]
    job = start(*run, python, HERE / "torch_loop.py", "gloo", 0, **variables)
    os.kill(await_commit(job, 4)[0], signal.SIGKILL)
    os.kill(await_commit(job, 3)[2], signal.SIGSTOP)
    assert set(await_commit(job, 2)) == {1, 3}
    job.terminate()
    assert "differs" not in job.finish()[2]


def test_sigterm_saves_the_last_step_although_it_reaches_the_loaders_workers(
    start, build, with_torch, tmp_path
):
    python, variables = with_torch
    run = [
        build / "bin/muster",
        "run",
        "-n2",
        "--grace-period=10m",
        "--heartbeat-timeout=10m",
        "--",
    ]
    job = start(*run, python, HERE / "torch_loop.py", "muster", 1, **variables)
    await_commit(job, 2)
    job.terminate()
    out = job.stdout.read()
    status, _, err = job.finish()
    last = max(int(line.split()[2]) for line in out.splitlines())
    assert (status, "Traceback" in err) == (128 + signal.SIGTERM, False), err
    assert [int(each.name.split("-")[1]) for each in (tmp_path / "saved").iterdir()] == [last + 1]
