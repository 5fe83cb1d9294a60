"""Replicas that span hosts, with one `muster run` for each host, all on loopback."""

import os
import signal

import pytest

from rig import LONG_HEARTBEAT, await_members

TWO = "--ranks-per-replica=2"
SHOW = (
    "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE "
    "$GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
)
# It never calls Muster, as a rank that is blocked in another library does not.
BLOCKED = (
    'echo "{\\"pid\\": $$, \\"port\\": $MASTER_PORT, '
    '\\"restarts\\": $TORCHELASTIC_RESTART_COUNT}"; exec sleep 600'
)


def start_of(host, number):
    return host.await_record(lambda record: record["restarts"] == number, 0)


def test_torchruns_variables_describe_the_whole_replica(rig):
    hosts = rig.hosts(4, rig.new_address(), "--ranks-per-replica=4", program=["sh", "-c", SHOW])
    assert [host.wait() for host in hosts] == [0] * 4
    places, masters = zip(
        *(line.rsplit(" ", 1) for host in hosts for line in sorted(host.out)), strict=True
    )
    assert places == tuple(
        f"{rank}/8 {rank % 4}/4 {rank % 2}/2 {rank // 2 % 2}/2" for rank in range(8)
    )
    assert masters == (masters[0],) * 4 + (masters[4],) * 4
    assert masters[0] != masters[4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-n2", "--ranks-per-replica=3"], "no multiple of --ranks-per-replica (3) and does not"),
        (["-n1", TWO], "has 2 hosts, but the job starts with 1; --nnodes must be a multiple of 2"),
        (["-n1", TWO, "--nnodes=3"], "has 2 hosts, but the job starts with 3"),
        (["-n1", TWO, "--nnodes=4", "--min-replicas=3"], "makes only 2"),
    ],
)
def test_sizes_that_make_no_whole_replicas_are_refused(rig, flags, message):
    if any(flag.startswith("--nnodes") for flag in flags):
        flags = [*flags, "--node-rank=1", "--coordinator", rig.new_address()]
    code, out, err = rig.ask("run", *flags, "--", "echo", "started")
    assert (code, out, message in err) == (2, "", True), err


@pytest.mark.parametrize("restart", ["failed", "all"])
def test_a_death_on_one_host_restarts_the_other_on_a_fresh_port(rig, restart):
    flags = (TWO, f"--restart={restart}", "--max-restarts=1", LONG_HEARTBEAT)
    hosts = rig.hosts(2, rig.new_address(), *flags, workers=1, program=["sh", "-c", BLOCKED])
    before = [start_of(host, 0) for host in hosts]
    os.kill(before[1]["pid"], signal.SIGKILL)
    after = [start_of(host, 1) for host in hosts]
    assert before[0]["port"] == before[1]["port"] != after[0]["port"] == after[1]["port"]
    assert not os.path.exists(f"/proc/{before[0]['pid']}")
    os.kill(after[0]["pid"], signal.SIGKILL)
    for host in hosts:
        assert (host.wait(), "rank 0 was killed by SIGKILL" in host.log) == (1, True), host.log


def test_a_program_that_cannot_start_fails_every_host_without_a_wait(rig):
    hosts = rig.hosts(2, rig.new_address(), TWO, workers=1, program=["./missing"])
    assert [host.wait() for host in hosts] == [2, 1]
    assert all("./missing" in host.log for host in hosts)


def test_the_rest_of_a_replica_waits_for_the_successor_of_a_host(rig):
    address = rig.new_address()
    hosts = rig.hosts(4, address, TWO, LONG_HEARTBEAT, workers=1)

    def replace(node):
        await_members(hosts[0], 1)
        wait = f"waiting for host {node}, to start the replica of ranks 2-3"
        rig.await_status(address, lambda status: wait in status["waiting"])
        hosts[node] = rig.host(address, TWO, workers=1)
        await_members(hosts[node], 2)

    await_members(hosts[3], 2)
    hosts[3].send(signal.SIGTERM)
    assert hosts[3].wait() == 128 + signal.SIGTERM
    replace(3)
    assert rig.ask("drain", address, "--node=2")[:2] == (0, "drained rank 2")
    assert hosts[2].wait() == 0
    replace(2)
    assert rig.ask("restart", address, "--rank=3")[:2] == (0, "restarted rank 2")
    assert not hosts[0].records("redo")
    assert rig.ask("drain", address, "--rank=3")[0] == 0
    assert [host.wait() for host in hosts[2:]] == [0, 0]
    assert rig.finish(*hosts[:2]) == [0, 1]


def test_the_job_ends_without_a_replica_whose_host_never_returns(rig):
    hosts = rig.hosts(4, rig.new_address(), TWO, LONG_HEARTBEAT, workers=1)
    await_members(hosts[3], 2)
    hosts.pop(2).kill()
    await_members(hosts[0], 1)
    assert rig.finish(*hosts) == [0, 1]
    assert "rank 2 was lost with host 2" in hosts[2].log
    assert "was not restarted, for lack of host 2" in hosts[2].log
