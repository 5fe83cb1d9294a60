"""Checkpoints that the members write together, and that open with any number of ranks."""

import glob
import json
import os
import random
import re
import select
import signal
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import muster

MIB = 1 << 20
LIVES = int(os.environ.get("CHECKPOINT_KILLS", "4"))


@pytest.fixture
def train(start, build):
    def call(workers, steps, every, folder="saved", flags=(), **variables):
        launcher = [build / "bin/muster", "run", "-n", workers, "--heartbeat-timeout=10m", *flags]
        program = [sys.executable, Path(__file__).with_name("large_state.py"), folder, steps, every]
        return start(*launcher, "--", *program, OPENBLAS_NUM_THREADS=1, **variables)

    return call


@pytest.fixture
def command(start, build):
    return lambda *words: start(build / "bin/muster", "checkpoint", *words)


def children(job):
    return map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split())


def sizes_in(checkpoint):
    return sorted(each.stat().st_size // MIB for each in checkpoint.glob("*.safetensors"))


def read_safetensors(path):
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    del header["__metadata__"]
    return {
        name: np.frombuffer(data[8 + length :][slice(*entry["data_offsets"])])
        .reshape(entry["shape"])
        .tolist()
        for name, entry in header.items()
        if entry["dtype"] == "F64"
    }


def test_four_replicas_write_a_quarter_each_and_a_frozen_base_only_once(train, command, tmp_path):
    train(4, 1, 1, FROZEN=12, TRAINED=4).output()
    assert train(4, 2, 1, FROZEN=12, TRAINED=4).output() == "began at 1\n" * 4
    first, second = sorted(tmp_path.glob("saved/step-*"))
    assert (sizes_in(first), sizes_in(second)) == ([32] * 4, [8] * 4 + [32] * 4)
    files = {each.stat().st_ino for each in tmp_path.glob("saved/*/*.safetensors")}
    assert len(files) == 8
    rows = [line.split()[:5] for line in command("list", "saved").output().splitlines()[1:]]
    assert rows == [["1", "128", "MiB", "1", "4"], ["2", "128", "MiB", "1", "4"]]

    with max(second.iterdir(), key=lambda each: each.stat().st_size).open("r+b") as file:
        file.seek(MIB)
        file.write(b"damage")
    status, out, _ = command("verify", second).finish()
    assert (status, 'the checksum of the buffer "frozen/' in out) == (1, True), out


@pytest.mark.parametrize("renames", [True, False])
def test_kills_during_a_shared_write_always_resume_right(train, command, build, tmp_path, renames):
    variables = {"TRAINED": 8}
    if not renames:
        variables["LD_PRELOAD"] = build.resolve() / "tests/end_to_end/libno_rename.so"
    draw, folder, reached = random.Random(5), tmp_path / "saved", 0

    def complete_steps():
        listed = command("list", folder).finish()[1].splitlines()[1:]
        return [int(line.split()[0]) for line in listed if "MiB" in line]

    def files():  # Unlike pathlib's, this glob lets a directory go while it looks.
        return set(glob.glob("*step-*/state.writer-*", root_dir=folder, include_hidden=True))

    def await_a_write(job):
        before = files()
        while not files() - before:
            assert job.poll() is None, job.finish()
            time.sleep(0.001)
        time.sleep(draw.uniform(0, 0.05))  # The moment of the kill.

    for life in range(LIVES):
        job = train(2, 10**6, 1, **variables)
        assert [job.line(), job.line()] == [f"began at {reached}"] * 2
        await_a_write(job)
        if life % 2:  # The survivor must then write one by itself.
            ranks = {each: Path(f"/proc/{each}/environ").read_bytes() for each in children(job)}
            victim = f"\0MUSTER_RANK={draw.randrange(2)}\0".encode()
            os.kill(next(pid for pid in ranks if victim in ranks[pid]), signal.SIGKILL)
            assert job.line().startswith("began at")
            await_a_write(job)
        workers = [os.pidfd_open(pid) for pid in children(job)]
        job.kill()
        for worker in workers:  # One that is flushing a file takes a while to go.
            select.select([worker], [], [])
            os.close(worker)
        assert "passes over" not in job.finish()[2]
        reached = max(complete_steps(), default=0)
        # Where nothing can be renamed, a dead job's lock holds until it has been silent for long.
        for lock in folder.glob(".muster-*_none_*"):
            os.utime(lock, (0, 0))

    train(2, reached + 2, 1, **variables).output()
    assert "not complete" not in command("verify", folder).output()
    assert all(each.name.startswith("step-") for each in folder.iterdir() if each.is_dir())


def test_a_signal_in_a_long_step_has_all_members_write(train, tmp_path):
    job = train(2, 10**6, 10**6, flags=["--grace-period=10m"], TRAINED=8, LONG_STEP=2)
    assert sorted(job.line() for _ in range(4))[2:] == ["in the long step"] * 2
    job.terminate()
    status, _, log = job.finish()
    assert (status, sizes_in(max(tmp_path.glob("saved/step-*")))) == (143, [32, 32]), log
    assert muster.load_checkpoint(tmp_path / "saved").step == 2


def test_members_that_all_leave_after_a_step_all_write(run, tmp_path):
    job = run(
        """
        replica = muster.Replica({"w": (w := np.zeros(1 << 23))}, checkpoint_dir="saved")
        try:
            for step in replica.steps(9):
                if step.number == 2:
                    replica.leave_after_step()
                if step.commit():
                    w += 1
        except muster.Left:
            pass
        """
    ).ends(1)
    assert sizes_in(max(tmp_path.glob("saved/step-*"))) == [32, 32], job.log
    assert (muster.load_checkpoint(tmp_path / "saved").state["w"] == 3).all()


def test_members_that_each_have_a_folder_of_their_own_still_get_checkpoints(train, tmp_path):
    job = train(2, 10**6, 1, folder="node-{MUSTER_RANK}", TRAINED=8)
    while "one member writes each from now on" not in (line := job.stderr.readline()):
        assert line
    assert muster.load_checkpoint(tmp_path / "node-0").step > 0


def test_weights_that_are_swapped_in_a_step_never_reach_a_checkpoint(run, tmp_path):
    job = run(
        """
        w, average = np.zeros(1 << 23), np.full(1 << 23, -1.0)
        options = {"checkpoint_dir": "saved", "checkpoint_every": 2, "checkpoints_kept": 9}
        for step in muster.Replica({"w": w}, **options).steps(9):
            if step.number % 2 == 0:
                w[:] = average
                time.sleep(0.2)  # An evaluation.
                w[:] = step.number
            if step.commit():
                w += 1
        """,
        workers=1,
    ).ends()
    assert job.log.count("changed its state before the next commit") <= 1
    assert len(job.saved("saved")) > 1
    for each in tmp_path.glob("saved/step-*"):
        step, state = muster.load_checkpoint(each)
        assert (state["w"] == step).all()


@pytest.mark.parametrize("state", ["{'w': part}", "(lambda: {'w': part}, load)"])
def test_a_sharded_array_resumes_on_other_numbers_of_ranks(run, command, tmp_path, state):
    program = f"""
        count = int(os.environ["WORLD_SIZE"])
        begin, end = 5 * RANK // count, 5 * (RANK + 1) // count
        columns = np.arange(10.0).reshape(2, 5)[:, begin:end]
        part = muster.ShardedArray(np.zeros(columns.shape), (2, 5), (0, begin))

        def load(theirs):
            assert theirs["w"].offset == part.offset
            part.local[:] = theirs["w"].local

        for step in muster.Replica({state}, checkpoint_dir="saved").steps(int(os.environ["STEPS"])):
            if step.commit():
                print("step", step.number)
                part.local[:] += columns
    """
    for steps, ranks in enumerate((2, 3, 1, 2), 1):
        job = run(program, f"--ranks-per-replica={ranks}", workers=ranks, STEPS=steps).ends()
        assert re.findall(r"step (\d)", job.out) == [str(steps - 1)] * ranks
    expected = (4 * np.arange(10.0).reshape(2, 5)).tolist()
    assert muster.load_checkpoint(tmp_path / "saved").state["w"].tolist() == expected
    command("export", "saved", "out.safetensors").output()
    assert list(read_safetensors(tmp_path / "out.safetensors").values()) == [expected]


@pytest.mark.parametrize("steps", [1, 10**9])
def test_a_replica_whose_ranks_do_not_share_the_folder_fails(run, steps):
    program = f"""
        options = dict(checkpoint_dir=f"node{{RANK}}", checkpoint_every=5, shutdown_timeout=2)
        for step in muster.Replica({{"w": w}}, **options).steps({steps}):
            step.commit()
    """
    job = run(program, "--ranks-per-replica=2").ends(1)
    assert "do not see each other's files" in job.log


def test_offsets_that_do_not_add_up_are_reported_at_the_first_checkpoint(run, command):
    program = """
        state = {"w": muster.ShardedArray(w, 8, RANK)}
        for step in muster.Replica(state, checkpoint_dir="saved").steps(1):
            step.commit()
    """
    assert "check their offsets" in run(program, "--ranks-per-replica=2").ends().log
    status, out, _ = command("verify", "saved").finish()
    assert (status, "check their offsets" in out) == (1, True)


def test_a_part_that_does_not_fit_its_array_is_refused():
    with pytest.raises(muster.InvalidArgumentError, match=r"\(3,\) does not fit at \(2,\)"):
        muster.ShardedArray(np.zeros(3), 4, 2)
