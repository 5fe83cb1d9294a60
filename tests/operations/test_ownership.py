"""A state directory belongs to one job."""

import shutil
import sys

import pytest

from rig import FIXTURES, LONG_HEARTBEAT, TOKEN, connect

REFUSAL = "belongs to another job"


def serve_once(rig, state, **variables):
    server = rig.serve(rig.new_address(), "--state-dir", state, **variables)
    server.kill()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("first", "second"), [(TOKEN, "another"), (TOKEN, ""), ("", TOKEN)])
def test_a_job_with_another_token_is_refused_and_changes_nothing(rig, first, second):
    state, address = rig.folder / "state", rig.new_address()
    serve_once(rig, state, MUSTER_TOKEN=first)
    before = contents(state)
    assert not any(TOKEN.encode() in content for content in before.values())

    server = rig.muster("serve", "--bind", address, "--state-dir", state, MUSTER_TOKEN=second)
    server.await_log("another job")
    assert server.wait() == 1
    assert f'"{state}" {REFUSAL}' in server.log
    assert "give this job its own --state-dir" in server.log
    assert contents(state) == before
    serve_once(rig, state, MUSTER_TOKEN=first)


def test_every_host_of_a_second_job_is_told_why(rig):
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    assert rig.finish(*rig.hosts(1, rig.new_address(), *flags)) == [0, 1]
    for host in rig.hosts(2, rig.new_address(), *flags, MUSTER_TOKEN="another"):
        assert (host.wait(), REFUSAL in host.log) == (1, True), host.log


def test_a_job_without_a_token_resumes_but_is_not_told_of_anothers_finish(rig):
    rig.variables["MUSTER_TOKEN"] = ""
    serve_once(rig, rig.folder / "state")
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    assert rig.finish(*rig.hosts(1, rig.new_address(), *flags)) == [0, 1]
    (again,) = rig.hosts(1, rig.new_address(), *flags)
    assert (again.wait(), "has ended" in again.log) == (1, True), again.log


def test_a_requeued_slurm_job_resumes_and_another_is_refused(rig):
    def start(job, step, program=None):
        variables = {
            "MUSTER_TOKEN": "",
            "SLURM_JOB_ID": job,
            "SLURM_STEP_ID": step,
            "SLURM_STEP_NUM_TASKS": 2,
            "SLURM_STEP_NODELIST": "127.0.0.1",
        }
        flags = ("--nnodes=2", "--state-dir", rig.folder / "state", LONG_HEARTBEAT)
        port = ":" + rig.new_address().split(":")[1]
        return [
            rig.host(port, *flags, program=program, workers=1, SLURM_PROCID=task, **variables)
            for task in range(2)
        ]

    for host in start(7, 0, [sys.executable, "-c", "pass"]):
        assert host.wait() == 0, host.log
    other = start(8, 0)[0]
    assert (other.wait(), REFUSAL in other.log) == (1, True), other.log
    assert rig.finish(*start(7, 1)) == [0, 1]
    later = start(7, 2)[0]
    assert (later.wait(), "has ended" in later.log) == (1, True), later.log


def test_a_directory_without_an_owner_goes_to_the_first_job(rig):
    state = shutil.copytree(FIXTURES / "directory-1", rig.folder / "state")
    serve_once(rig, state, MUSTER_TOKEN="first")
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", "--state-dir", state)
    assert (code, REFUSAL in err) == (1, True), err


def test_an_owner_of_format_1_is_known_and_a_later_one_is_left_alone(rig):
    state = shutil.copytree(FIXTURES / "directory-1", rig.folder / "state")
    owner = (FIXTURES / "owner-1").read_bytes()
    (state / "owner").write_bytes(b"\2" + owner[1:])
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", "--state-dir", state)
    assert (code, "it has format 2" in err) == (1, True), err

    (state / "owner").write_bytes(owner)
    address = rig.new_address()
    rig.serve(address, "--state-dir", state, "--recoverable", LONG_HEARTBEAT)
    with connect(address, 1) as client:
        assert client.store.get("count") == b"5"
    assert (state / "owner").read_bytes() == owner


def test_a_live_job_keeps_its_directory_and_a_dead_one_leaves_no_lock(rig):
    state = rig.folder / "state"
    first = rig.serve(rig.new_address(), "--state-dir", state)
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", "--state-dir", state)
    assert (code, "another coordinator is using it" in err) == (1, True), err
    first.kill()
    serve_once(rig, state)


def test_a_directory_that_takes_no_writes_is_refused_at_the_start(rig):
    (rig.folder / "probe.new").symlink_to("/dev/full")
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", "--state-dir", rig.folder)
    assert (code, "No space left" in err, "rename and sync" in err) == (1, True, True), err


@pytest.mark.parametrize("flag", ["--state-dir", "--event-log"])
def test_a_path_may_start_at_home_but_is_no_url(rig, flag):
    rig.serve(rig.new_address(), f"{flag}=~/kept", HOME=rig.folder)
    assert (rig.folder / "kept").exists()
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", flag, "s3://bucket/kept")
    assert (code, flag in err, "is a URL (s3://)" in err) == (2, True, True), err
