"""What the tests that are written in Python share."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 400  # Seconds. Only a hang takes this long.

# All but the build's own setting would reach the programs under test.
for name in set(os.environ) - {"MUSTER_WERROR"}:
    if name.startswith("MUSTER_"):
        del os.environ[name]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("BUILD_FOLDER", ROOT / "build"))


@pytest.fixture
def at_once():
    """Calls a function for each item, each on a thread of its own."""

    def call(function, items):
        items = list(items)
        with ThreadPoolExecutor(len(items)) as pool:
            return list(pool.map(function, items))

    return call


class Child(subprocess.Popen):
    def line(self):
        return self.stdout.readline().strip()

    def finish(self):
        """Its exit status, stdout and stderr."""
        out, err = self.communicate(timeout=TIMEOUT)
        return self.returncode, out, err

    def output(self):
        """Its stdout, once it has succeeded."""
        status, out, err = self.finish()
        assert status == 0, f"{self.args} exited with {status}:\n{out}{err}"
        return out


@pytest.fixture
def start(tmp_path):
    """Starts a command, which is killed with its descendants at the end of the test."""
    children = []

    def call(*command, **variables):
        children.append(
            Child(
                [str(word) for word in command],
                env={**os.environ, **{name: str(value) for name, value in variables.items()}},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                cwd=tmp_path,
                start_new_session=True,
            )
        )
        return children[-1]

    yield call
    for child in children:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


@pytest.fixture
def python(start):
    """Starts a script, with `muster`, `os` and `sys` imported."""

    def call(script, *arguments, **variables):
        program = f"import os, sys, muster\n{dedent(script)}"
        return start(sys.executable, "-u", "-c", program, *arguments, **variables)

    return call


@pytest.fixture
def coordinator():
    """Starts a service, and returns the variables of each of its ranks."""
    import muster

    services = []

    def call(size, **options):
        services.append(
            muster.CoordinationService(node_count=size, **{"heartbeat_timeout": 600, **options})
        )
        shared = {"MUSTER_COORDINATOR": services[-1].address, "MUSTER_WORLD_SIZE": size}
        return [{**shared, "MUSTER_RANK": rank} for rank in range(size)]

    yield call
    for service in services:
        service.close()


@pytest.fixture
def world(at_once):
    """Connects a communicator for each rank, all in this process."""
    import muster

    def call(size, **options):
        listeners = [muster.Listener() for _ in range(size)]
        addresses = [listener.address for listener in listeners]
        return at_once(
            lambda rank: muster.Communicator.connect(listeners[rank], rank, addresses, **options),
            range(size),
        )

    return call
