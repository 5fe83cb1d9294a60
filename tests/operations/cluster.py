"""The fixtures of peer_*.py."""

import json
import os
import subprocess

import pytest

from hosts import Host
from testbed import Testbed


@pytest.fixture(scope="session", autouse=True)
def testbed(tmp_path_factory):
    return Testbed(tmp_path_factory.mktemp("testbed"))


@pytest.fixture(scope="session")
def hosts(testbed):
    return [Host(number) for number in range(4)]


class Training:
    def __init__(self, build):
        self.steps = os.environ["TRAINING_STEPS"]
        self.command = [build / "bin/fashion-mnist", "--json", "--steps", self.steps]
        self.digest = json.loads(subprocess.check_output(self.command).splitlines()[-1])["digest"]

    def finish(self, *programs):
        """The ranks that got to the end, all with the weights of one process that trains alone."""
        for program in programs:
            assert program.wait() == 0, program.log
        ends = [end for program in programs for end in program.records("done")]
        assert {end["digest"] for end in ends} == {self.digest}
        print(f"{self.steps} steps give {self.digest}")
        return sorted(end["rank"] for end in ends)


@pytest.fixture(scope="session")
def training(build):
    return Training(build)
