"""One `muster run` for each host, all on loopback."""

import json
import os
import signal

import pytest

from rig import LONG_HEARTBEAT, TOKEN, await_members, events_in, kill_worker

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
    assert rig.ask("run", "--nnodes", 1, *run[1:], SLURM_PROCID=1, **outer)[:2] == (0, "0/1")


@pytest.mark.parametrize(
    ("rank", "outer"),
    [
        ("SLURM_PROCID", {**SLURM, "SLURM_STEP_NUM_NODES": 1}),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}),
        ("PMI_RANK", {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2, "MPI_LOCALRANKID": 0}),
    ],
)
def test_several_that_a_launcher_starts_on_one_host_are_separate_jobs(rig, rank, outer):
    run = ("-n", 1, "sh", "-c", "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE")
    outer = {**outer, "MUSTER_COORDINATOR": rig.new_address()}
    code, out, err = rig.ask("run", *run, **{rank: 1}, **outer)
    assert (code, out) == (0, "0/1")
    assert "--nnodes 2 would join them" in err
    joined = [rig.muster("run", "--nnodes=2", *run, **{rank: node}, **outer) for node in (0, 1)]
    assert [(each.wait(), each.out) for each in joined] == [(0, ["0/2"]), (0, ["1/2"])]


@pytest.mark.parametrize(
    ("outer", "named"),
    [
        ({"JOB_COMPLETION_INDEX": 3}, "MUSTER_WORLD_SIZE"),
        ({"PALS_RANKID": 1, "PALS_LOCAL_SIZE": 1}, "PMI_SIZE"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 1, "MPI_LOCALRANKID": 0}, "COORDINATOR"),
        ({"FLUX_TASK_RANK": 0, "FLUX_JOB_SIZE": 2}, "FLUX_JOB_SIZE"),
        ({"SM_HOSTS": '["algo-1","algo-2"]'}, "SM_HOSTS"),
    ],
)
def test_a_host_that_its_launcher_does_not_place_is_refused(rig, outer, named):
    run = ("-n", 1, "printenv", "MUSTER_WORLD_SIZE")
    code, out, err = rig.ask("run", *run, **outer)
    assert (code, out) == (2, "")
    assert named in err
    assert "--nnodes 1" in err
    assert rig.ask("run", "--nnodes=1", *run, **outer)[:2] == (0, "1")


@pytest.mark.parametrize("outer", [{}, {**SLURM, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0}])
def test_a_rank_that_the_user_has_set_is_left_to_the_program(rig, outer):
    assert rig.ask("run", "-n1", "printenv", "RANK", RANK=1, WORLD_SIZE=2, **outer)[:2] == (0, "1")


def kubeflow(rig, **variables):
    """A pod's variables, with a free port in place of the derived one."""
    port = rig.new_address().split(":")[1]
    common = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PET_NPROC_PER_NODE": 2}
    return {**common, "MUSTER_COORDINATOR": f":{port}", **variables}


def places_in_pods(rig, pods):
    run = ("run", "sh", "-c", "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE $RANK/$WORLD_SIZE")
    hosts = [rig.muster(*run, **pod) for pod in pods]
    assert [host.wait() for host in hosts] == [0] * len(hosts)
    return [sorted(host.out) for host in hosts]


FOUR_PLACES = [["0/4 0/4", "1/4 1/4"], ["2/4 2/4", "3/4 3/4"]]


def test_kubeflows_variables_stand_for_the_flags(rig):
    job = kubeflow(rig, PET_NNODES=2, PET_MASTER_ADDR="127.0.0.1", PET_MASTER_PORT=29500)
    pods = [{**job, "PET_NODE_RANK": pod, "JOB_COMPLETION_INDEX": pod} for pod in (0, 1)]
    assert places_in_pods(rig, pods) == FOUR_PLACES


def test_the_pods_of_an_elastic_kubeflow_job_get_their_numbers_from_the_coordinator(rig):
    job = kubeflow(rig, PET_NNODES="2:4", PET_RDZV_ENDPOINT="127.0.0.1:23456")
    assert sorted(places_in_pods(rig, [job, job])) == FOUR_PLACES


def test_an_elastic_kubeflow_job_takes_in_a_pod_beyond_its_fewest(rig):
    job = kubeflow(rig, PET_NNODES="1:2", PET_RDZV_ENDPOINT="127.0.0.1:23456", PET_NPROC_PER_NODE=1)
    wait = f"echo $MUSTER_RANK; until [ -e '{rig.folder}/go' ]; do sleep 0.05; done"
    first = rig.muster("run", "sh", "-c", wait, **job)
    first.await_log("stops strays")
    assert rig.ask("run", "sh", "-c", f"echo $MUSTER_RANK; touch '{rig.folder}/go'", **job)[:2] == (
        0,
        "1",
    )
    assert (first.wait(), first.out) == (0, ["0"])


def test_the_workers_of_a_lone_pytorchjob_pod_do_not_keep_its_rank(rig):
    pod = kubeflow(rig, PET_NNODES=1, RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=1)
    assert places_in_pods(rig, [pod]) == [["0/2 0/2", "1/2 1/2"]]


def test_under_a_launcher_the_hosts_dial_the_port_of_bind(rig):
    run = ("run", "-n1", "--bind", address := rig.new_address(), "printenv", "MUSTER_COORDINATOR")
    hosts = [rig.muster(*run, SLURM_PROCID=node, **SLURM) for node in (1, 0)]
    assert [host.wait() for host in hosts] == [0, 0]
    assert {host.out[0].split(":")[1] for host in hosts} == {address.split(":")[1]}


def test_the_same_command_on_every_host_needs_no_numbers(rig):
    address = rig.new_address()
    hosts = [rig.host(address, "--nnodes=2", LONG_HEARTBEAT) for _ in range(2)]
    assert rig.finish(*hosts) == [0, 1, 2, 3]
    assert all(("dashboard" in host.log) == ("this is host 0" in host.log) for host in hosts)


def test_a_coordinator_that_only_a_variable_names_is_not_passed_over_in_silence(rig):
    code, _, err = rig.ask("run", "-n1", "true", MUSTER_COORDINATOR=rig.new_address())
    assert (code, "give that as --coordinator" in err) == (0, True)


def test_a_run_that_formed_no_quorum_leaves_the_next_to_wait_for_all(rig):
    address = rig.new_address()
    rig.serve(address, "--min-replicas=4", LONG_HEARTBEAT)
    assert [host.wait() for host in rig.hosts(2, address, program=["true"])] == [0, 0]
    first = rig.host(address, "--nnodes=2", "--node-rank=0")
    wanted = "waiting for ranks 2, 3 to join the first quorum"
    rig.await_status(address, lambda status: wanted in status["waiting"] or status.get("failure"))
    assert rig.finish(first, rig.host(address, "--node-rank=1")) == [0, 1, 2, 3]


def test_a_failure_on_another_host_is_mended_and_logged_there(rig):
    first, second = rig.hosts(
        2, rig.new_address(), LONG_HEARTBEAT, "--log-dir", rig.folder / "logs"
    )
    kill_worker(second, 4, rank=3)
    line = second.await_log("recovered in")  # A slow recovery has another line before it.
    assert "rank 3 was killed by SIGKILL" in line
    assert all(phase in line for phase in ("survivors resumed", "restart", "healed 8 B", "commit"))
    assert rig.finish(first, second) == [0, 1, 2, 3]
    log = (rig.folder / "logs/rank-3.log").read_text()
    assert log.count("muster: started rank 3") == 2
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert lines == [record for record in map(json.loads, second.out) if record["rank"] == 3]


def test_hosts_join_and_leave_without_a_step_being_redone(rig):
    address, log = rig.new_address(), rig.folder / "events"
    first, second = rig.hosts(2, address, LONG_HEARTBEAT, "--event-log", log)
    await_members(first, 4)
    third = rig.host(address)
    assert "this is host 2, with ranks 4, 5" in third.await_log("this is host")
    await_members(first, 6)

    second.send(signal.SIGTERM)
    assert second.wait() == 128 + signal.SIGTERM
    await_members(first, 4)
    assert rig.ask("drain", address, "--node", 0)[:2] == (0, "drained ranks 0, 1")
    await_members(third, 2)
    # A drain ends with the workers, and the host's number is free only after that.
    rig.await_status(address, lambda status: status["hosts"][0]["state"] == "left")
    fourth = rig.host(address)
    assert "this is host 0" in fourth.await_log("this is host")
    await_members(third, 4)

    assert rig.finish(first, third, fourth) == [0, 1, 4, 5]
    assert "goes on without this host" in first.log
    assert not any(host.records("redo") for host in (first, second, third, fourth))
    assert "quorum_broken" not in {event["event"] for event in events_in(log)}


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
        2, rig.new_address(), LONG_HEARTBEAT, "--drill=kill", "--drill-interval=1ms", workers=1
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
    first = rig.host(address, "--nnodes=2", "--node-rank=0", LONG_HEARTBEAT)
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
    (host,) = rig.hosts(1, rig.new_address(), LONG_HEARTBEAT, MUSTER_LOG="debug")
    for pid in (host.pid, await_members(host, 2)["pid"]):
        with open(f"/proc/{pid}/cmdline") as command:
            assert TOKEN not in command.read()
    assert rig.finish(host) == [0, 1]


def test_the_users_own_master_port_stands(rig):
    assert rig.ask("run", "-n1", "printenv", "MASTER_PORT", MASTER_PORT=1234)[:2] == (0, "1234")


def test_a_host_that_never_comes_is_named(rig):
    host = rig.host(
        rig.new_address(), "--nnodes=2", "--node-rank=0", "--start-timeout=1s", LONG_HEARTBEAT
    )
    assert host.wait() == 1
    assert "(--start-timeout) of waiting for host 1 to start" in host.log


def test_a_host_that_needs_a_coordinator_that_has_gone_gives_up(rig):
    address = rig.new_address()
    server = rig.serve(address, LONG_HEARTBEAT)
    (host,) = rig.hosts(1, address, "--start-timeout=3s", "--grace-period=100ms")
    victim = await_members(host, 2)["pid"]
    server.kill()
    os.kill(victim, signal.SIGKILL)
    assert host.wait() == 1
    assert "of waiting for the coordinator, whose job may have ended" in host.log


def test_a_host_with_wrong_flags_that_has_left_binds_nobody(rig):
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT)
    mistaken = rig.host(address, "--nnodes=2", "--node-rank=1", workers=3)
    mistaken.await_log("this is host 1")
    mistaken.send(signal.SIGINT)
    mistaken.wait()
    assert rig.finish(*rig.hosts(2, address)) == [0, 1, 2, 3]


def test_flags_that_have_no_effect_are_named(rig):
    address = rig.new_address()
    rig.serve(address)
    (host,) = rig.hosts(1, address, "--state-dir", rig.folder / "state", program=["true"])
    assert (host.wait(), "have no effect here" in host.log) == (0, True)
    assert rig.ask("run", "-n1", "true", MUSTER_TLS_CERT="absent")[0] == 0
