"""Replicas and hosts that are taken out of a job."""

import signal
import sys

import pytest

from rig import LONG_HEARTBEAT, await_members


def test_a_drain_that_would_stop_the_job_or_names_nothing_is_refused(rig):
    address = rig.new_address()
    host = rig.muster(
        "run", "-n", 3, "--min-replicas=2", LONG_HEARTBEAT, "--bind", address, *rig.worker
    )
    await_members(host, 3)
    for flags, code, message in [
        (["--rank=0,1"], 1, "would have 1 of the 2 replicas that it needs; --force"),
        (["--rank=0", "--rank=9"], 1, "has no rank 9"),
        (["--host=elsewhere"], 1, 'has no host named "elsewhere"'),
        ([], 2, "say what to drain"),
    ]:
        status, _, err = rig.ask("drain", address, *flags)
        assert (status, message in err) == (code, True), err
    assert rig.ask("drain", "--rank=1", MUSTER_COORDINATOR=address)[0] == 0
    assert rig.finish(host) == [0, 2]


def test_a_replica_without_a_supervisor_is_drained_by_its_name(rig):
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT)
    stays, goes = (
        rig.by_hand(address, rank, 2, MUSTER_REPLICA_NAME=f"a,{rank}") for rank in (0, 1)
    )
    await_members(stays, 2)
    assert rig.ask("drain", address, "--name=a,1")[:2] == (0, "drained rank 1")
    assert (goes.wait(), len(goes.records("left"))) == (0, 1)
    assert rig.finish(stays) == [0]
    assert not stays.records("redo")


def test_a_drain_does_not_wait_for_a_dead_host(rig):
    address = rig.new_address()
    rig.serve(address)
    stays, dies = rig.hosts(2, address, workers=1)
    await_members(stays, 2)
    dies.kill()
    assert rig.ask("drain", address, "--node=1", "--force")[:2] == (0, "drained rank 1")


def test_a_worker_inside_a_shell_leaves_without_a_step_being_redone(rig):
    address = rig.new_address()
    (host,) = rig.hosts(
        1, address, LONG_HEARTBEAT, program=["sh", "-c", '"$@"; exit', "sh", *rig.worker]
    )
    await_members(host, 2)
    assert rig.ask("drain", address, "--rank=1")[0] == 0
    assert rig.finish(host) == [0]
    assert (len(host.records("left")), host.records("redo")) == (1, [])


@pytest.mark.parametrize("grace", ["100ms", "1h"])
def test_a_worker_that_is_still_starting_is_not_called_drained_until_it_is(rig, grace):
    address = rig.new_address()
    deaf = 'trap "" TERM; echo deaf >&2; until [ -e "$0" ]; do sleep 0.02; done; exec "$@"'
    flags = (LONG_HEARTBEAT, "--grace-period", grace, "--nnodes=2")
    first = rig.host(address, *flags, "--node-rank=0", workers=1)
    program = ["sh", "-c", deaf, rig.folder / "gate", *rig.worker]
    second = rig.host(address, *flags, "--node-rank=1", workers=1, program=program)
    second.await_log("deaf")
    if grace == "1h":
        assert (
            "did not leave" in rig.ask("drain", address, "--force", "--node=1", "--timeout=1ms")[2]
        )
        (rig.folder / "gate").touch()
    else:
        assert rig.ask("drain", address, "--force", "--node=1")[0] == 0
    assert second.wait() == 0
    await_members(first, 1)
    assert rig.finish(first) == [0]


@pytest.mark.parametrize("how", ["signal", "drain"])
def test_below_min_replicas_the_job_waits_for_the_hosts_successor(rig, how):
    address = rig.new_address()
    rig.serve(address, "--min-replicas=2", "--heartbeat-timeout=2s")
    first, second = rig.hosts(2, address, workers=1)
    await_members(first, 2)
    if how == "signal":
        second.send(signal.SIGTERM)
    else:
        assert rig.ask("drain", address, "--node=1", "--force")[0] == 0
    second.wait()
    # For a heartbeat timeout it is taken that the rest may be leaving too.
    left = rig.status(address)["time"]
    status = rig.await_status(address, lambda status: status["time"] > left + 3)
    assert "to reach --min-replicas" in str(status["waiting"])
    assert rig.finish(first, rig.host(address, workers=1)) == [0, 1]


@pytest.mark.parametrize("language", ["c", "python"])
def test_a_drained_example_exits_with_zero(rig, root, language):
    program = {
        "c": [rig.build / "examples/c/line_fit"],
        "python": [sys.executable, root / "examples/python/fashion_mnist.py", "--steps"],
    }[language]
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT)
    _, goes = (rig.by_hand(address, rank, 2, *program, 10**12) for rank in (0, 1))
    rig.await_status(address, lambda status: status["step"] > 0)
    assert rig.ask("drain", address, "--rank=1")[0] == 0
    assert (goes.wait(), goes.out) == (0, []), goes.log
