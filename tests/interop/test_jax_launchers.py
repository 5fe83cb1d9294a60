"""`muster.jax` under real launchers."""

import sys

import pytest

from jax_runtime import expect_one_runtime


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
    program.append(root / "tests/frameworks/jax_process.py")
    output = start(*testbed, build / "bin/muster", *program).output()
    if "need root" in output:
        pytest.skip(output)
    expect_one_runtime(output, launcher, services, devices)
