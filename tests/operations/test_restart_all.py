"""`muster run --restart all`, on several hosts."""

import json
import os
import signal
import sys

from rig import LONG_HEARTBEAT, await_members

# A program that cannot heal. In its first attempts the last rank fails, and the others never end.
FRAGILE = """
import os, sys, time, muster
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
job = muster.init()
arrivals = job.store.add("arrivals", 1)
job.barrier("all are here")
print(attempt, job.rank, arrivals <= job.world_size, os.environ["MASTER_PORT"], flush=True)
job.barrier("all have printed")
if attempt < int(sys.argv[1]):
    os._exit(3) if job.rank == job.world_size - 1 else time.sleep(600)
"""


def test_restart_all_starts_every_host_afresh(rig):
    program = [sys.executable, "-c", FRAGILE, 2]
    hosts = rig.hosts(2, rig.new_address(), LONG_HEARTBEAT, "--restart=all", program=program)
    assert [host.wait() for host in hosts] == [0, 0]
    lines = [line.split() for host in hosts for line in host.out]
    expected = [[str(attempt), str(rank), "True"] for attempt in range(3) for rank in range(4)]
    assert sorted(line[:3] for line in lines) == expected
    ports = [{line[3] for line in lines if line[0] == attempt} for attempt in "012"]
    assert [len(port) for port in ports] == [1, 1, 1]
    assert ports[0] != ports[1] != ports[2]
    assert "restart 2 of all workers: rank 3 exited with status 3" in hosts[0].log


def test_restart_all_fails_on_every_host_at_its_limit(rig):
    program = [sys.executable, "-c", FRAGILE, 9]
    flags = (LONG_HEARTBEAT, "--restart=all", "--max-restarts=1")
    for host in rig.hosts(2, rig.new_address(), *flags, program=program):
        assert (host.wait(), len(host.out)) == (1, 4)
        assert "rank 3 exited with status 3 and the job has no restarts left" in host.log


def test_restart_all_waits_for_a_lost_hosts_successor_and_reruns_a_host_that_was_done(rig):
    address = rig.new_address()
    script = 'echo "{\\"attempt\\": $TORCHELASTIC_RESTART_COUNT}"; '
    script += "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] || exec sleep 600"
    options = {"program": ["sh", "-c", script], "workers": 1}
    first, second = rig.hosts(2, address, "--restart=all", **options)
    for host in (first, second):
        host.await_record(lambda _: True, 0)
    os.kill(second.pid, signal.SIGKILL)
    first.await_log("restart 1 of all workers: host 1")
    successor = rig.host(address, "--restart=all", **options)
    assert (first.wait(), successor.wait()) == (0, 0)
    assert [json.loads(line)["attempt"] for line in first.out + successor.out] == [0, 1, 1]


def test_each_run_on_one_coordinator_has_its_own_outcome(rig):
    address = rig.new_address()
    rig.serve(address)
    for program, status in (("true", 0), ("false", 1), ("true", 0)):
        hosts = rig.hosts(2, address, "--restart=all", "--max-restarts=0", program=[program])
        assert [host.wait() for host in hosts] == [status, status]


def test_a_run_that_gave_up_on_a_lost_host_does_not_fail_the_next(rig):
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT)
    flags = ("--restart=all", "--nnodes=2")
    program = ["sh", "-c", "echo running >&2; exec sleep 600"]
    lost = rig.host(address, *flags, "--node-rank=0", program=program)
    lost.await_log("this is host 0")
    left = rig.host(address, *flags, "--node-rank=1", "--start-timeout=5s", program=program)
    left.await_log("running")
    lost.kill()
    assert (left.wait(), "waiting for host 0" in left.log) == (1, True)
    assert [host.wait() for host in rig.hosts(2, address, flags[0], program=["true"])] == [0, 0]


def test_replicas_leave_at_once_for_a_restart_and_all_come_back(rig):
    flags = (
        LONG_HEARTBEAT,
        "--restart=all",
        "--min-replicas=2",
        "--grace-period=1h",
        "--join-timeout=1h",
    )
    first, second = rig.hosts(2, rig.new_address(), *flags, workers=1)
    os.kill(await_members(second, 2)["pid"], signal.SIGKILL)
    first.await_log("rollback to step")
    assert "rollback to step 0" not in first.log
    await_members(first, 2)
    assert rig.finish(first, second) == [0, 1]
