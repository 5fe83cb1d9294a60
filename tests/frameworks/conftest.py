import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def frameworks(root, build):
    """A Python with the newest torch and JAX, and the variables with which it has the package.

    FRAMEWORKS_PYTHON names another.
    """
    command = [root / "scripts/python-env", "--frameworks"]
    python = os.environ.get("FRAMEWORKS_PYTHON") or subprocess.check_output(command, text=True)
    # The expected values are the CPU's.
    return python.strip(), {"PYTHONPATH": build.resolve() / "python", "JAX_PLATFORMS": "cpu"}


@pytest.fixture
def with_torch(frameworks):
    python, variables = frameworks
    return python, {**variables, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


@pytest.fixture
def run_adapted(start, with_torch):
    """Runs a file of the folder `adapted`."""
    python, variables = with_torch

    def call(name):
        checks = Path(__file__).parent / "adapted" / name
        start(python, "-m", "pytest", "-p", "no:cacheprovider", checks, **variables).output()

    return call


def pytest_collection_modifyitems(items):
    """A process that has had a replica cannot fork one, so the tests that fork come first."""
    items.sort(key=lambda item: item.get_closest_marker("forks") is None)
