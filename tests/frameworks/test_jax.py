"""`muster.jax`. tests/interop/jax_test has JAX's own clients against `muster serve`."""

import os
import socket
import subprocess

import pytest

from jax_runtime import expect_one_runtime


@pytest.fixture(scope="session")
def newest_jax(root, frameworks):
    """As `frameworks`, whose JAX is only as new as Flax allows."""
    if "FRAMEWORKS_PYTHON" in os.environ:
        return frameworks
    python = subprocess.check_output([root / "scripts/python-env", "--jax"], text=True)
    return python.strip(), frameworks[1]


def test_muster_run_restarts_the_whole_runtime_and_no_proxy_is_used(start, root, build, newest_jax):
    python, variables = newest_jax
    run = [build / "bin/muster", "run", "-n2", "--heartbeat-timeout=10m", "--", python]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "example.invalid"}
        program = [root / "tests/frameworks/jax_process.py", "raise", "kill"]
        status, out, err = start(*run, *program, **variables, **proxies).finish()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert status == 0, err
    expect_one_runtime(out, "muster", ["127.0.0.1"] * 2, ["0", "1"])
    assert "rank 1 exited with status 1" in err
    assert "rank 0 was killed by SIGKILL" in err


def test_torchrun(start, root, frameworks):
    python, variables = frameworks
    run = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    program = ["--local-addr=127.0.0.1", root / "tests/frameworks/jax_process.py", "init-first"]
    output = start(*run, *program, **variables).output()
    expect_one_runtime(output, "torchrun", ["127.0.0.1"] * 2, ["0", "1"])


@pytest.mark.parametrize("checks", ["jax_trees.py", "jax_resuming.py"])
def test_the_step_loop_takes_pytrees(start, root, newest_jax, checks):
    python, variables = newest_jax
    start(python, "-m", "pytest", root / "tests/frameworks" / checks, **variables).output()


def test_the_step_loop_takes_the_objects_of_nnx(start, root, frameworks):
    python, variables = frameworks
    start(python, "-m", "pytest", root / "tests/frameworks/jax_flax.py", **variables).output()


def test_nnx_and_linen_end_on_the_bits_of_one_worker_although_one_of_two_is_killed(
    start, root, build, frameworks, tmp_path
):
    python, variables = frameworks

    def run(size, *faults):
        launcher = [build / "bin/muster", "run", f"-n{size}", f"--min-replicas={size}"]
        program = [python, root / "tests/frameworks/jax_flax_loop.py", *faults]
        return start(*launcher, "--heartbeat-timeout=10m", "--", *program, **variables)

    faults = ["nnx:2:batch", "nnx:4:evaluation", "linen:3:batch"]
    alone, drilled = run(1), run(2, *faults)
    status, out, log = drilled.finish()
    assert (status, set(out.splitlines())) == (0, set(alone.output().splitlines())), log
    assert (out.count("linen"), "differ" in log) == (2, False), log
    assert all((tmp_path / fault).exists() for fault in faults)
