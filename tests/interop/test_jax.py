"""`muster.jax`. jax_test has JAX's own clients against `muster serve`."""

import json
import re
import socket
import sys

import pytest


def expect_one_runtime(output, launcher, services, devices):
    found = [json.loads(each) for each in re.findall(r"\{.*?\}", output)]
    assert sorted(each.pop("devices") for each in found) == devices
    shared = {"launcher": launcher, "sum": 3, "ranks": 2, "catches_sigterm": False}
    assert sorted(each.pop("service") for each in found) == services
    assert found == [shared] * 2


def test_muster_run_restarts_the_whole_runtime_and_no_proxy_is_used(start, root, build, frameworks):
    python, variables = frameworks
    run = [build / "bin/muster", "run", "-n2", "--heartbeat-timeout=10m", "--", python]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "example.invalid"}
        program = [root / "tests/interop/jax_process.py", "raise", "kill"]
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
    program = ["--local-addr=127.0.0.1", root / "tests/interop/jax_process.py", "init-first"]
    output = start(*run, *program, **variables).output()
    expect_one_runtime(output, "torchrun", ["127.0.0.1"] * 2, ["0", "1"])


@pytest.mark.parametrize(
    ("launcher", "services", "devices"),
    [
        ("openmpi", ["10.77.0.1", "127.0.0.1"], ["all", "all"]),
        ("slurm", ["127.0.0.1"] * 2, ["0", "1"]),
        ("muster", ["10.77.0.1", "127.0.0.1"], ["all", "all"]),  # By hand.
    ],
)
def test_in_the_testbed(start, root, build, peer, frameworks, launcher, services, devices):
    python, variables = frameworks
    if launcher != "muster":
        peer({"openmpi": "openmpi4"}.get(launcher, launcher))
    testbed = [sys.executable, root / "tests/interop/jax_launchers.py", launcher]
    program = ["env", *(f"{name}={value}" for name, value in variables.items()), python]
    program.append(root / "tests/interop/jax_process.py")
    output = start(*testbed, build / "bin/muster", *program).output()
    if "need root" in output:
        pytest.skip(output)
    expect_one_runtime(output, launcher, services, devices)


def test_the_step_loop_takes_pytrees(start, root, frameworks):
    python, variables = frameworks
    start(python, "-m", "pytest", root / "tests/interop/jax_trees.py", **variables).output()
