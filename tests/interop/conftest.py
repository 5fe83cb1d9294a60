import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def peer(root):
    """Installs a peer, and returns its folder."""

    def install(name):
        command = [root / "scripts/install-peers", name]
        return Path(subprocess.check_output(command, text=True).strip()) / name

    return install


@pytest.fixture(scope="session")
def wheel_for(root):
    """Builds the wheel for an interpreter, or with none the one for the stable ABI."""

    @functools.cache
    def build(python=""):
        variables = {**os.environ, "PYTHON": str(python)}
        built = subprocess.check_output([root / "scripts/build-wheel"], text=True, env=variables)
        return root / built.splitlines()[-1]

    return build


@pytest.fixture(scope="session")
def frameworks(peer, wheel_for, tmp_path_factory):
    """The variables with which the returned Python has torch, JAX, grpcio and the wheel.

    PACKAGE_FOLDER=$PWD/build/python takes the package from there, and saves building the wheel.
    """
    if not (folder := os.environ.get("PACKAGE_FOLDER")):
        folder = tmp_path_factory.mktemp("site")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--target", folder, wheel_for(sys.executable)], check=True)
    return peer("frameworks") / "bin/python", {"PYTHONPATH": folder}
