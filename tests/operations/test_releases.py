"""Processes of different releases refuse each other, and are not tried again."""

import socket
import sys

import pytest

from watched import TIMEOUT

# The channel between a worker and its `muster run`: a hello is a zero, a launch, and a release.
OTHER = "9.9.9"
OTHER_WORKER = f"""
import os, socket
channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
channel.connect(("\\0" + os.environ["MUSTER_SUPERVISOR"]).ljust(108, "\\0"))
channel.send(b"\\0" + int(os.environ["MUSTER_LAUNCH_ID"]).to_bytes(8, "little") + b"{OTHER}")
print("greeted", flush=True)
channel.recv(100)
os._exit(1)
"""


@pytest.fixture
def release(rig):
    return rig.ask("--version")[1].split()[1]


@pytest.fixture
def other_muster(rig, release):
    """A copy of the command that tells its peers of another release."""
    own = release.encode() + b"\0"
    program = (rig.build / "bin/muster").read_bytes()
    path = rig.folder / "muster"
    path.write_bytes(program.replace(own, OTHER.encode().ljust(len(own), b"\0")))
    path.chmod(0o755)
    return path


def assert_refused(program, release):
    assert program.wait() == 1, program.log
    assert f"runs Muster {OTHER}, and this process runs Muster {release}" in program.log


def test_muster_run_does_not_restart_a_worker_of_another_release(rig, release):
    run = rig.muster("run", "-n", 1, "--", sys.executable, "-c", OTHER_WORKER)
    assert_refused(run, release)
    assert len(run.out) == 1


def test_a_worker_refuses_a_muster_run_of_another_release(rig, release):
    name = "muster-" + rig.new_address()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as port:
        port.bind(("\0" + name).ljust(108, "\0"))
        port.listen()
        port.settimeout(TIMEOUT)
        worker = rig.by_hand(rig.new_address(), 0, 1, MUSTER_LAUNCH_ID=1, MUSTER_SUPERVISOR=name)
        with port.accept()[0] as channel:
            assert channel.recv(100)[9:] == release.encode()
            channel.send(bytes(9) + OTHER.encode())
            assert_refused(worker, release)


@pytest.mark.parametrize("command", ["run -n 1 --coordinator {} -- true", "status {}"])
def test_a_command_ends_when_the_coordinator_refuses_its_release(rig, other_muster, command):
    address = rig.new_address()
    rig.serve(address)
    refused = rig.start(other_muster, *command.format(address).split())
    assert refused.wait() == 1, refused.log
    assert "must run the same release" in refused.log
