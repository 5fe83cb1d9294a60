"""Runs small programs under `muster run`, as their authors would."""

import re
import signal
import sys
import time
from textwrap import dedent

import pytest

TIMEOUT = 200  # Seconds. Only a hang takes this long.

# In the background or under nohup these are ignored, which the jobs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

PRELUDE = """
import os, pathlib, signal, sys, time
import numpy as np
import muster

RANK = int(os.environ.get("MUSTER_RANK", 0))
w = np.zeros(4)

def once(name):
    try:
        pathlib.Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

def die_once(name="died"):
    if once(name):
        os.kill(os.getpid(), signal.SIGKILL)

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def hang():
    time.sleep(10_000)

def report():
    print(f"rank {RANK} has {w[0]:g}", flush=True)
"""


class Run:
    def __init__(self, child, folder):
        self.child, self.folder = child, folder

    def await_files(self, *names):
        deadline = time.monotonic() + TIMEOUT
        while not all(any(self.folder.glob(name)) for name in names):
            assert self.child.poll() is None, self.child.finish()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return self

    def signal(self, number=signal.SIGTERM):
        self.child.send_signal(number)
        return self

    def ends(self, status=0):
        found, self.out, self.log = self.child.finish()
        assert found == status, self.out + self.log
        self.last_line = (self.log.splitlines() or [""])[-1]
        self.results = {int(r): float(v) for r, v in re.findall(r"rank (\d+) has (\S+)", self.out)}
        return self

    def saved(self, folder="muster-checkpoints-*"):
        """The steps that have a checkpoint."""
        return sorted({int(p.name.split("-")[1]) for p in self.folder.glob(f"{folder}/step-*")})


@pytest.fixture
def run(start, tmp_path, build):
    """With no `workers`, the program runs by itself."""

    def call(program, *flags, workers=2, wrap=(), **variables):
        script = tmp_path / f"program{len(list(tmp_path.glob('program*')))}.py"
        script.write_text(PRELUDE + dedent(program))
        launcher = [build / "bin/muster", "run", "-n", workers, *flags, "--"] if workers else []
        variables = {"OPENBLAS_NUM_THREADS": 1, "HOME": tmp_path / "home", **variables}
        return Run(start(*launcher, *wrap, sys.executable, script, **variables), tmp_path)

    return call
