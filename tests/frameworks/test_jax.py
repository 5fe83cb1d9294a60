"""`muster.jax`. tests/interop/jax_test has JAX's own clients against `muster serve`."""

import socket

import pytest

from jax_runtime import expect_one_runtime


def test_muster_run_restarts_the_whole_runtime_and_no_proxy_is_used(start, root, build, frameworks):
    python, variables = frameworks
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


def test_the_step_loop_takes_pytrees(start, root, frameworks):
    python, variables = frameworks
    start(python, "-m", "pytest", root / "tests/frameworks/jax_trees.py", **variables).output()
