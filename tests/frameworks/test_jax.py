"""`muster.jax`. tests/interop/jax_test has JAX's own clients against `muster serve`."""

import json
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


@pytest.mark.parametrize("checks", ["jax_trees.py", "jax_means.py", "jax_resuming.py"])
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


WHAT_JAX_IS_TOLD = """
import importlib, json, os, sys
import jax
from jax._src import xla_bridge
import muster.jax

before = dict(os.environ)
for variables in json.loads(sys.argv[1]):
    os.environ.clear()
    os.environ.update(before | variables)
    jax.config.update("jax_cuda_visible_devices", "all")
    importlib.reload(muster.jax)
    devices = xla_bridge._options_from_jax_configs("cuda").get("visible_devices")
    print(json.dumps([devices, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")]))
"""


def test_each_worker_of_a_node_gets_its_own_gpus(start, newest_jax):
    python, variables = newest_jax
    four = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    second = {**four, "LOCAL_RANK": "1"}
    cases = [
        ({**second, "LOCAL_WORLD_SIZE": "4"}, [[1], None]),
        ({**second, "LOCAL_WORLD_SIZE": "2"}, [[2, 3], None]),
        ({**four, "LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8"}, [[1], "false"]),
        ({**four, "SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x12),3"}, [[2], None]),
        ({**second, "LOCAL_WORLD_SIZE": "4", "JAX_LOCAL_DEVICE_IDS": "0,3"}, [[0, 3], None]),
        ({**second, "LOCAL_WORLD_SIZE": "4", "CUDA_VISIBLE_DEVICES": "5"}, [[0], "false"]),
        ({**four, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, [None, None]),
    ]
    given = json.dumps([each for each, _ in cases])
    out = start(python, "-c", WHAT_JAX_IS_TOLD, given, **variables).output()
    assert list(map(json.loads, out.splitlines())) == [told for _, told in cases]
