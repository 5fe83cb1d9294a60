"""A job on three hosts, whose traffic is recorded, replayed and damaged on its way."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from marked_worker import GRADIENT, VALUE, WEIGHT, expected_digest
from rig import LONG_HEARTBEAT, await_members, kill_worker
from watched import eventually
from wiretap import Relay, capture, replay

ADDRESS = "h0:29510"
NAME = "a-name-in-the-status"


def start_job(rig, hosts, *flags, arguments=()):
    """With the user's own token, as when nothing is set."""
    rig.variables |= {"MUSTER_TOKEN": "", "HOME": rig.folder, "MUSTER_REPLICA_NAME": NAME}
    program = [sys.executable, Path(__file__).with_name("marked_worker.py"), rig.folder, *arguments]
    runs = [
        rig.host(
            ADDRESS,
            *flags,
            "--nnodes=3",
            f"--node-rank={i}",
            program=program,
            workers=1,
            on=h.enter,
        )
        for i, h in enumerate(hosts[:3])
    ]
    await_members(runs[0], 3)
    return runs


def assert_right_digest(rig, runs):
    (rig.folder / "hurry").touch()
    for run in runs:
        assert run.wait() == 0, run.log
    ends = [end["digest"] for run in runs for end in run.records("done")]
    assert ends == [expected_digest()] * 3


@pytest.mark.parametrize("encryption", ["", "off"])
def test_a_capture_holds_nothing_unless_encryption_is_off(rig, hosts, encryption):
    rig.variables["MUSTER_ENCRYPTION"] = encryption
    with capture(hosts) as packets:
        runs = start_job(rig, hosts)
        kill_worker(runs[2], 3, 2)
        assert rig.status(ADDRESS, on=hosts[1].enter)["members"][0]["name"] == NAME
        key = rig.ask("dashboard", "--key")[1]
        scheme = "http" if encryption else "https"
        ask = (
            "curl",
            "-fsk",
            "-H",
            f"Authorization: Bearer {key}",
            f"{scheme}://{ADDRESS}/metrics",
        )
        assert rig.start(*ask, on=hosts[1].enter).wait() == 0
        assert_right_digest(rig, runs)
    token = (rig.folder / ".muster/token").read_bytes().strip()
    texts = [GRADIENT, WEIGHT, VALUE, NAME.encode(), key.encode()]
    found = [text for text in [*texts, token] if any(text in packet for packet in packets)]
    assert found == (texts if encryption else [])
    assert sum(map(len, packets)) > 10**8
    # The answers to hellos that chose TLS 1.3, by its extension, and those that did not.
    hellos = [packet[at:] for packet in packets if (at := packet.find(b"\x16\x03\x03", 66, 69)) > 0]
    versions = {b"\x00\x2b\x00\x02\x03\x04" in hello for hello in hellos if hello[5] == 2}
    assert versions == {True}


@pytest.mark.parametrize("encryption", ["", "off"])
def test_a_replay_gets_nothing_and_changes_nothing(rig, hosts, encryption):
    rig.variables["MUSTER_ENCRYPTION"] = encryption
    relay = Relay(rig.stack)
    runs = start_job(rig, hosts, LONG_HEARTBEAT)
    quorum = rig.status(ADDRESS, on=hosts[1].enter)["quorum"]
    assert (NAME.encode() in replay(*relay.recordings[-1], NAME.encode())) == bool(encryption)
    if encryption:
        return

    with ThreadPoolExecutor(32) as pool:
        recordings = list(relay.recordings)
        assert len({target for target, _ in recordings}) >= 3
        answers = list(pool.map(lambda each: replay(*each), recordings))
        assert max(map(len, answers)) < 2000  # At most the listener's half of a handshake.
        assert rig.status(ADDRESS, on=hosts[1].enter)["quorum"] == quorum
        # A worker answers its port only while it connects.
        for _ in range(3):
            replays = [pool.submit(replay, *each) for each in recordings]
            kill_worker(runs[2], 3, 2)
            assert max(len(each.result()) for each in replays) < 2000
    assert_right_digest(rig, runs)


# In several jobs, since a member whose link keeps failing sits out for ever longer.
@pytest.mark.parametrize("seed", range(int(os.environ.get("DAMAGED_JOBS", "9"))))
def test_damage_anywhere_redoes_the_step_and_restarts_nobody(rig, hosts, seed):
    relay = Relay(rig.stack, seed, kind=("flip", "cut", "repeat")[seed % 3])
    relay.damage(6, of_handshakes=True)
    # Bytes that are cut from the end of a message look like a stall, which takes a timeout. Several
    # stalled handshakes in a row would outlast the default heartbeat timeout, and get a restart.
    runs = start_job(rig, hosts, "--heartbeat-timeout=30s", arguments=[3])
    relay.damage(3)
    eventually(relay.is_done, "the traffic has been damaged")
    relay.damage(4, of_handshakes=True)
    relay.damage(1)
    kill_worker(runs[2], 3, 2)
    while not runs[0].records("redo")[1:]:
        relay.damage(1)
        eventually(relay.is_done, "the traffic has been damaged")
    assert_right_digest(rig, runs)
    print("damaged", relay.damaged, "redone", [len(run.records("redo")) for run in runs])
    assert [len({each["pid"] for each in run.records("commit")}) for run in runs] == [1, 1, 2]
