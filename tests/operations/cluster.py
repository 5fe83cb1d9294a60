"""The fixtures of peer_*.py."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hosts import Host
from testbed import Testbed


@pytest.fixture(scope="session", autouse=True)
def testbed(tmp_path_factory):
    return Testbed(tmp_path_factory.mktemp("testbed"))


@pytest.fixture(scope="session")
def hosts(testbed):
    return [Host(number) for number in range(4)]


@functools.cache
def digest_of(command):
    return json.loads(subprocess.check_output(command).splitlines()[-1])["digest"]


class Training:
    """`command` trains at full speed, and `pace` before it slows it down until `finish`."""

    def __init__(self, build, folder):
        self.steps = os.environ["TRAINING_STEPS"]
        self.command = (build / "bin/fashion-mnist", "--json", "--steps", self.steps)
        self.pace = (sys.executable, Path(__file__).with_name("paced.py"), folder)
        self.digest = digest_of(self.command)
        self._folder = folder

    def finish(self, *programs):
        """The ranks that got to the end, all with the weights of one process that trains alone."""
        (self._folder / "hurry").touch()
        for program in programs:
            assert program.wait() == 0, program.log
        ends = [end for program in programs for end in program.records("done")]
        assert {end["digest"] for end in ends} == {self.digest}
        print(f"{self.steps} steps give {self.digest}")
        return sorted(end["rank"] for end in ends)


@pytest.fixture
def training(rig):
    return Training(rig.build, rig.folder)
