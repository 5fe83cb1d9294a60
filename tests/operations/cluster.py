"""The fixtures of peer_*.py: hosts behind a router, which is this process's network namespace."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from testbed import Testbed, shell

ROUTER = "10.77.0.1"


class Host:
    def __init__(self, number):
        self.name = f"h{number}"
        self.ip = f"10.78.{number}.2"
        named = ("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name)
        self.enter = ("ip", "netns", "exec", self.name, *named)
        shell(f"""
            ip netns add {self.name}
            ip link add {self.name} type veth peer name eth0 netns {self.name}
            ip address add 10.78.{number}.1/24 dev {self.name}
            ip link set {self.name} up
            ip -n {self.name} address add {self.ip}/24 dev eth0
            ip -n {self.name} link set lo up
            ip -n {self.name} link set eth0 up
            ip -n {self.name} route add default via 10.78.{number}.1
            echo {self.ip} {self.name} >>/etc/hosts""")

    @contextmanager
    def throttled(self):
        """So that a job lasts until the test is done with it."""
        shell(f"tc qdisc add dev {self.name} root tbf rate 20mbit burst 64kb latency 50ms")
        try:
            yield
        finally:
            shell(f"tc qdisc delete dev {self.name} root")

    @contextmanager
    def cut_off(self, other=None):
        """Its packets, or those between it and `other`, vanish. So does all word of that."""
        near, far = self.ip, other.ip if other else "0.0.0.0/0"
        rules = [f"ip saddr {a} ip daddr {b} drop" for a, b in ((near, far), (far, near))]
        table = f"cut_{self.name}"
        shell(f"nft add table ip {table}")
        for hook in ("prerouting", "output"):
            shell(f"nft 'add chain ip {table} {hook} {{ type filter hook {hook} priority 0; }}'")
            shell("\n".join(f"nft add rule ip {table} {hook} {rule}" for rule in rules))
        try:
            yield
        finally:
            shell(f"nft delete table ip {table}")


@pytest.fixture(scope="session", autouse=True)
def testbed(tmp_path_factory):
    return Testbed(tmp_path_factory.mktemp("testbed"))


@pytest.fixture(scope="session")
def hosts(testbed):
    shell("echo 1 >/proc/sys/net/ipv4/ip_forward")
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
