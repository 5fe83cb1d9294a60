"""One `muster run` for each host, all on loopback."""

import json
import os
import signal
import sys

import pytest

from rig import PATIENT, TOKEN, await_members, events_in, kill_worker

SHOW = (
    "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE $MUSTER_LOCAL_RANK $RANK/$WORLD_SIZE "
    "$LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
)
SLURM = {"SLURM_JOB_ID": 7, "SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_TASKS": 2}


def test_every_worker_has_musters_variables_and_torchruns(rig):
    hosts = rig.hosts(2, rig.new_address(), program=["sh", "-c", SHOW])
    assert [host.wait() for host in hosts] == [0, 0]
    places, masters = zip(
        *(line.rsplit(" ", 1) for host in hosts for line in sorted(host.out)), strict=True
    )
    assert places == (
        "0/4 0 0/4 0/2 0/2",
        "1/4 1 1/4 1/2 0/2",
        "2/4 0 2/4 0/2 1/2",
        "3/4 1 3/4 1/2 1/2",
    )
    assert len(set(masters)) == 1
    assert masters[0].startswith("127.0.0.1:")


def test_an_outer_launcher_places_the_hosts_unless_nnodes_is_one(rig):
    port = rig.new_address().split(":")[1]
    run = ("run", "-n", 1, "sh", "-c", "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE")
    outer = {**SLURM, "MUSTER_COORDINATOR": f":{port}", "MUSTER_TOKEN": ""}
    hosts = [rig.muster(*run, SLURM_PROCID=node, **outer) for node in (1, 0)]
    assert [(host.wait(), host.out) for host in hosts] == [(0, ["1/2"]), (0, ["0/2"])]
    assert "stops strays but not attackers" in hosts[1].log
    assert rig.ask("run", "--nnodes", 1, *run[1:], SLURM_PROCID=1, **outer)[:2] == (0, "0/1")


def test_a_launcher_that_says_too_little_leaves_each_host_a_job_by_itself(rig):
    code, out, err = rig.ask(
        "run", "-n", 1, "printenv", "MUSTER_WORLD_SIZE", JOB_COMPLETION_INDEX=3
    )
    assert (code, out) == (0, "1")
    assert "a job by itself" in err


def test_a_failure_on_another_host_is_mended_and_logged_there(rig):
    first, second = rig.hosts(2, rig.new_address(), PATIENT, "--log-dir", rig.folder / "logs")
    kill_worker(second, 4, rank=3)
    line = second.await_log("rank 3 was killed by SIGKILL")
    assert all(phase in line for phase in ("survivors resumed", "restart", "healed 8 B", "commit"))
    assert rig.finish(first, second) == [0, 1, 2, 3]
    log = (rig.folder / "logs/rank-3.log").read_text()
    assert log.count("muster: started rank 3") == 2
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert lines == [record for record in map(json.loads, second.out) if record["rank"] == 3]


def test_hosts_join_and_leave_without_a_step_being_redone(rig):
    address, log = rig.new_address(), rig.folder / "events"
    first, second = rig.hosts(2, address, PATIENT, "--event-log", log)
    await_members(first, 4)
    third = rig.host(address)
    assert "this is host 2, with ranks 4, 5" in third.await_log("this is host")
    await_members(first, 6)

    second.send(signal.SIGTERM)
    assert second.wait() == 128 + signal.SIGTERM
    await_members(first, 4)
    assert rig.ask("drain", address, "--node", 0)[:2] == (0, "drained ranks 0, 1")
    await_members(third, 2)
    fourth = rig.host(address)
    assert "this is host 0" in fourth.await_log("this is host")
    await_members(third, 4)

    assert rig.finish(first, third, fourth) == [0, 1, 4, 5]
    assert "goes on without this host" in first.log
    assert not any(host.records("redo") for host in (first, second, third, fourth))
    assert "quorum_broken" not in {event["event"] for event in events_in(log)}


def test_a_drain_that_would_stop_the_job_or_names_nothing_is_refused(rig):
    address = rig.new_address()
    host = rig.muster("run", "-n", 3, "--min-replicas=2", PATIENT, "--bind", address, *rig.worker)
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
    rig.serve(address, PATIENT)
    stays, goes = (
        rig.by_hand(address, rank, 2, MUSTER_REPLICA_NAME=f"a,{rank}") for rank in (0, 1)
    )
    await_members(stays, 2)
    assert rig.ask("drain", address, "--name=a,1")[:2] == (0, "drained rank 1")
    assert (goes.wait(), len(goes.records("left"))) == (0, 1)
    assert rig.finish(stays) == [0]
    assert not stays.records("redo")


def test_a_worker_that_hangs_on_another_host_is_killed_there(rig):
    first, second = rig.hosts(2, rig.new_address(), "--step-timeout=2s", workers=1)
    await_members(first, 2)
    (rig.folder / "stall-1").touch()
    await_members(first, 1)
    (rig.folder / "stall-1").unlink()
    assert "made no progress" in second.await_log("rank 1 hung")
    await_members(first, 2)
    assert rig.finish(first, second) == [0, 1]


def test_hosts_with_one_worker_each_never_drill_away_the_state(rig):
    hosts = rig.hosts(
        2, rig.new_address(), PATIENT, "--drill=kill", "--drill-interval=1ms", workers=1
    )
    for _ in range(3):
        hosts[1].await_log("recovered in", len(hosts[1].err))
    assert 0 in rig.finish(*hosts)
    assert "rollback" not in hosts[0].log


@pytest.mark.parametrize(
    ("flags", "variables", "code", "message"),
    [
        (["--node-rank=1", "-n3"], {}, 2, "this host has -n 3"),
        (["--node-rank=1", "-n2", "--restart=all"], {}, 2, "--restart all, but the job's"),
        (["--node-rank=1", "-n2", "--nnodes=3"], {}, 2, "makes 6 workers, but"),
        (["--node-rank=1", "-n2"], {"MUSTER_TOKEN": "another"}, 1, "the token is wrong"),
        (["--node-rank=0", "-n2", "--heartbeat-timeout=100ms"], {}, 1, "its own --node-rank"),
    ],
)
def test_a_host_that_does_not_fit_starts_no_worker(rig, flags, variables, code, message):
    address = rig.new_address()
    first = rig.host(address, "--nnodes=2", "--node-rank=0", PATIENT)
    first.await_log("this is host 0")
    status, out, err = rig.ask("run", "--coordinator", address, *flags, "echo", "ran", **variables)
    assert (status, out, message in err) == (code, "", True), err
    assert rig.finish(first, rig.host(address, "--node-rank=1")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 2", "give --coordinator HOST:PORT"),
        ("--nnodes 2 --coordinator head", '--coordinator: "head" is not an address'),
        ("--state-dir x", "for a job of several hosts"),
        ("--restart some", "neither failed nor all"),
        ("--restart all --drill kill", "not for --restart all"),
        ("--log-dir /dev/null/x", "--log-dir: cannot use"),
        ("--event-log /dev/null/x", "--event-log: cannot write"),
    ],
)
def test_wrong_flags_are_named(rig, flags, message):
    code, _, err = rig.ask("run", "-n", 2, *flags.split(), "true")
    assert (code, message in err) == (2, True), err


def test_a_wait_for_the_coordinator_or_the_first_host_ends_and_says_for_whom(rig):
    address = rig.new_address()
    flags = ("--nnodes=2", "--node-rank=1")
    lonely = rig.host(address, *flags, "--start-timeout=200ms")
    assert lonely.wait() == 1
    assert f"--start-timeout) of waiting for the coordinator at {address}" in lonely.log
    rig.serve(address)
    early = rig.host(address, *flags)
    rig.await_status(address, lambda status: status["waiting"] == ["waiting for host 0 to start"])
    early.send(signal.SIGINT)
    assert (early.wait(), early.out) == (128 + signal.SIGINT, [])


def test_the_token_is_on_no_command_line(rig):
    (host,) = rig.hosts(1, rig.new_address(), PATIENT, MUSTER_LOG="debug")
    for pid in (host.pid, await_members(host, 2)["pid"]):
        with open(f"/proc/{pid}/cmdline") as command:
            assert TOKEN not in command.read()
    assert rig.finish(host) == [0, 1]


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
    hosts = rig.hosts(2, rig.new_address(), PATIENT, "--restart=all", program=program)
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
    flags = (PATIENT, "--restart=all", "--max-restarts=1")
    for host in rig.hosts(2, rig.new_address(), *flags, program=program):
        assert (host.wait(), len(host.out)) == (1, 4)
        assert "rank 3 exited with status 3 and the job has no restarts left" in host.log


def test_restart_all_waits_for_a_lost_hosts_successor_and_reruns_a_host_that_was_done(rig):
    address = rig.new_address()
    script = 'echo "{\\"attempt\\": $TORCHELASTIC_RESTART_COUNT}"; [ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] || exec sleep 600'
    options = {"program": ["sh", "-c", script], "workers": 1}
    first, second = rig.hosts(2, address, "--restart=all", **options)
    for host in (first, second):
        host.await_record(lambda _: True, 0)
    os.kill(second.pid, signal.SIGKILL)
    first.await_log("restart 1 of all workers: host 1")
    successor = rig.host(address, "--restart=all", **options)
    assert (first.wait(), successor.wait()) == (0, 0)
    assert [json.loads(line)["attempt"] for line in first.out + successor.out] == [0, 1, 1]
