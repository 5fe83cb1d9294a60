"""Replicas of two hosts each, whose hosts are network namespaces."""

import contextlib
import os
import random
import signal
import sys
from pathlib import Path

import pytest

from hosts import ROUTER
from rig import await_members
from watched import eventually

FLAGS = ("--ranks-per-replica=2", "--heartbeat-timeout=5s")
ADDRESS = f"{ROUTER}:29510"


@pytest.fixture
def fsdp(rig):
    python = Path(os.environ["PEERS"]) / "torch/bin/python"
    return python, Path(__file__).with_name("sharded_worker.py"), rig.folder, "dp", "sampler", 400


def start(rig, host, program, *flags, address="h0:29510"):
    return rig.host(address, *FLAGS, *flags, program=program, workers=1, on=host.enter)


def start_all(rig, hosts, program, *flags, **options):
    return [
        start(rig, host, program, f"--nnodes={len(hosts)}", f"--node-rank={i}", *flags, **options)
        for i, host in enumerate(hosts)
    ]


@pytest.mark.parametrize("lost", [2, 3])
def test_fsdp_survives_the_loss_of_a_host_while_the_other_is_blocked_in_gloo(
    rig, hosts, fsdp, lost
):
    runs = start_all(rig, hosts, fsdp)
    await_members(runs[lost], 2)
    other = 5 - lost
    (rig.folder / f"block-{other}").touch()
    blocked = runs[other].await_record(lambda record: record["event"] == "blocked", 0)["pid"]
    (rig.folder / f"block-{other}").unlink()
    with hosts[lost].cut_off():
        runs[lost].kill()
        await_members(runs[0], 1)
        runs[other].await_log(f"waiting for host {lost}, to start the replica of ranks 2-3")
        assert not Path(f"/proc/{blocked}").exists()
    runs[lost] = start(rig, hosts[lost], fsdp)
    await_members(runs[lost], 2)
    assert rig.finish(*runs) == [0, 1, 2, 3]
    assert "healed" in runs[other].log
    assert not any("rollback" in run.log for run in runs)


def test_a_replica_returns_after_each_kind_of_partition_and_a_freeze(rig, hosts):
    runs = start_all(rig, hosts, None)
    await_members(runs[3], 2)
    for fault in (hosts[2].cut_off(), hosts[3].cut_off(), hosts[2].cut_off(hosts[3])):
        with fault:
            await_members(runs[0], 1)
        await_members(runs[3], 2)
    os.kill(await_members(runs[2], 2)["pid"], signal.SIGSTOP)
    await_members(runs[0], 1)
    await_members(runs[3], 2)
    assert rig.finish(*runs) == [0, 1, 2, 3]


def test_no_replica_is_ended_while_only_the_coordinator_is_out_of_reach(rig, hosts):
    server = rig.serve("0.0.0.0:29510", FLAGS[1], on=hosts[3].enter)
    runs = start_all(rig, hosts[:2], None, address="h3:29510")
    before = await_members(runs[1], 1)["pid"]
    with hosts[3].cut_off():
        for node in (0, 1):
            server.await_log(f'host {node} ("h{node}") is out of reach')
            runs[node].await_log("the coordinator is out of reach")
    assert rig.finish(*runs) == [0, 1]
    assert runs[1].records("done")[0]["pid"] == before


def test_the_only_replica_is_rolled_back_when_its_first_host_is_replaced(rig, hosts):
    rig.serve("0.0.0.0:29510", FLAGS[1])
    runs = start_all(rig, hosts[:2], None, address=ADDRESS)
    await_members(runs[1], 1)
    with hosts[0].cut_off():
        runs[0].kill()
        runs[1].await_log("waiting for host 0")
        runs[0] = start(rig, hosts[2], None, address=ADDRESS)
        await_members(runs[1], 1)
        assert rig.finish(*runs) == [0, 1]
    assert "rollback" in runs[1].log


def test_the_job_fails_if_a_host_of_rank_zeros_replica_never_returns(rig, hosts):
    runs = start_all(rig, hosts, None, "--start-timeout=20s")
    await_members(runs[1], 2)
    with hosts[1].cut_off():
        runs[1].kill()
        await_members(runs[2], 1)
        assert rig.finish(*runs[2:]) == [2, 3]
        assert runs[0].wait() == 1
    assert "(--start-timeout) of waiting for host 1" in runs[0].log
    assert "step 4000 is saved in" in runs[0].log


def test_under_another_launcher_the_rest_of_a_replica_fails_and_names_the_lost_rank(rig, hosts):
    rig.serve("0.0.0.0:29510", FLAGS[1])

    def start_rank(rank):
        program = (*hosts[rank].enter, *rig.worker)
        return rig.by_hand(ADDRESS, rank, 4, *program, MUSTER_RANKS_PER_REPLICA=2)

    ranks = [start_rank(rank) for rank in range(4)]
    await_members(ranks[3], 2)
    with hosts[2].cut_off():
        ranks[2].kill()
        assert (ranks[3].wait(), "rank 2 sent no heartbeat" in ranks[3].log) == (1, True)
        await_members(ranks[0], 1)
    ranks[2:] = start_rank(2), start_rank(3)
    await_members(ranks[3], 2)
    assert rig.finish(*ranks) == [0, 1, 2, 3]


def test_a_signal_to_every_host_saves_the_last_step_for_the_next_run(rig, hosts):
    folder = ("--checkpoint-dir", rig.folder / "saved")
    runs = start_all(rig, hosts, None, *folder)
    reached = await_members(runs[3], 2)["step"]
    for run in runs:
        run.send(signal.SIGTERM)
    assert [run.wait() for run in runs] == [128 + signal.SIGTERM] * 4
    runs = start_all(rig, hosts, None, *folder)
    assert runs[3].await_record(lambda record: record["event"] == "commit", 0)["step"] > reached
    assert rig.finish(*runs) == [0, 1, 2, 3]


@pytest.mark.parametrize("drill", ["kill", "stop"])
def test_a_drill_spares_the_first_replica_and_restarts_the_other_warm(rig, hosts, drill):
    flags = (f"--drill={drill}", "--drill-interval=8s", "--max-restarts=1", "--log-dir", rig.folder)
    runs = start_all(rig, hosts, None, *flags)
    eventually(lambda: runs[3].log.count(" and recovered in ") > 1, "two faults are over")
    assert rig.finish(*runs) == [0, 1, 2, 3]
    assert not any("drill: sending" in run.log for run in runs[:2])
    for rank in (2, 3):
        assert "which stood by" in (rig.folder / f"rank-{rank}.log").read_text()


def test_a_replica_of_three_hosts_returns_after_each_of_many_faults(rig):
    address, choices = rig.new_address(), random.Random(int(os.environ.get("FAULT_SEED", "1")))
    serve = (address, "--heartbeat-timeout=2s", "--state-dir", rig.folder / "state")
    server = rig.serve(*serve)
    runs = rig.hosts(6, address, "--ranks-per-replica=3", workers=1)
    for _ in range(20):
        replica = choices.choice([range(3), range(3, 6)])
        nodes = choices.sample(replica, choices.choice([1, 1, 2, 3]))
        pids = [await_members(run, 2)["pid"] for run in runs]
        fault = choices.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
        hits_hosts = fault != signal.SIGSTOP and choices.random() < 0.6
        loses_coordinator = fault != signal.SIGTERM and choices.random() < 0.3
        print(fault.name, nodes, f"{hits_hosts=} {loses_coordinator=}")
        if loses_coordinator:
            server.kill()
        for node in nodes:
            with contextlib.suppress(ProcessLookupError):  # It may have gone with another.
                os.kill(runs[node].pid if hits_hosts else pids[node], fault)
        if loses_coordinator:
            server = rig.serve(*serve)
        for node in nodes if hits_hosts else ():
            runs[node].wait()
            flags = ("--ranks-per-replica=3", f"--node-rank={node}", "--nnodes=6")
            runs[node] = rig.host(address, *flags, workers=1)
        old = pids[nodes[0]]
        runs[nodes[0]].await_record(lambda r, old=old: r["event"] == "commit" and r["pid"] != old)
    assert rig.finish(*runs) == list(range(6))
    assert "rollback" not in server.log


def test_two_hosts_that_are_added_become_a_replica(rig, hosts):
    runs = start_all(rig, hosts[:2], None)
    await_members(runs[1], 1)
    runs.append(start(rig, hosts[2], None))
    runs[2].await_log("waiting for host 3, to start the replica of ranks 2-3")
    runs.append(start(rig, hosts[3], None))
    await_members(runs[3], 2)
    assert rig.finish(*runs) == [0, 1, 2, 3]


STAGES = """
import numpy as np, muster
total = np.zeros(1)
for stage in range(30):
    with muster.Replica({"total": total}) as replica:
        for step in replica.steps(2):
            part = np.array([float(len(step.share(4)))])
            step.allreduce(part)
            if step.commit():
                total += part
print(total[0])
"""


def test_the_end_of_a_stage_is_not_taken_for_the_loss_of_a_rank(rig, hosts):
    runs = start_all(rig, hosts, (sys.executable, "-c", STAGES), "--max-restarts=0")
    assert [(run.wait(), run.out) for run in runs] == [(0, ["240.0"])] * 4
