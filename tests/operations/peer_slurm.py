"""`muster run` and deploy/train.sbatch under real Slurm."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rig import LONG_HEARTBEAT
from testbed import ADDRESSES, is_real_root
from watched import Etcd, eventually

pytestmark = pytest.mark.skipif(not is_real_root(), reason="slurmd needs root")
with_and_without_etcd = pytest.mark.parametrize("etcd", [False, True], ids=["plain", "etcd"])


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def fail_node(rig, name):
    slurm("scontrol", "update", f"NodeName={name}", "State=down", "Reason=test")
    rig.stack.callback(slurm, "scontrol", "update", f"NodeName={name}", "State=resume")


class Batch:
    """A job of deploy/train.sbatch, with two workers on each of two nodes."""

    def __init__(self, rig, root, etcd, *flags, program=None, **variables):
        self.rig = rig
        self.etcd = Etcd(rig.stack, rig.folder, 1, host=ADDRESSES[0]) if etcd else None
        submit = rig.start(
            *("sbatch", "--parsable", "--nodes=2", "--chdir", rig.folder, *flags),
            *(root / "deploy/train.sbatch", *(program or rig.worker)),
            PATH=f"{rig.build / 'bin'}:{os.environ['PATH']}",
            HOME=rig.folder,
            MUSTER_TOKEN="",
            WORKERS=2,
            ETCD=self.etcd.urls[0] if etcd else "",
            **variables,
        )
        assert submit.wait() == 0, submit.log
        (self.number,) = submit.out
        self.folder = rig.folder / f"muster-{self.number}"
        rig.stack.callback(self._cancel)

    @property
    def log(self):
        """Without what the workers print."""
        lines = (self.rig.folder / f"muster-{self.number}.out").read_text().splitlines()
        return "\n".join(line for line in lines if not line.startswith("{"))

    def ask(self, field):
        squeue = ("squeue", "--noheader", "--states=all", "--jobs", self.number)
        return slurm(*squeue, f"--Format={field}")

    def await_state(self, *states):
        def look():
            time.sleep(0.2)
            return (state := self.ask("State")) in states and state

        return eventually(look, f"the job is {' or '.join(states)}")

    def records(self, rank, event, start=-1):
        """What one start of the rank has printed."""
        path = self.folder / f"rank-{rank}.log"
        starts = (path.read_text() if path.exists() else "").split("muster: started rank")[1:]
        lines = starts[start].split("\n")[:-1] if len(starts) > max(start, 0) else []
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if record["event"] == event]

    def await_step(self, step):
        eventually(
            lambda: any(commit["step"] > step for commit in self.records(0, "commit")),
            f"step {step} is past",
        )

    def save(self):
        """Has it write a checkpoint, and returns the number of steps in that."""
        os.kill(self.records(0, "commit")[0]["pid"], signal.SIGUSR1)
        saved = eventually(lambda: [*self.rig.folder.glob("**/step-*")], "there is a checkpoint")
        return int(saved[0].name.split("-")[1])

    def kill(self):
        """No process of the job lives to see another die."""
        pids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"SLURM_JOB_ID={self.number}".encode() in path.read_bytes().split(b"\0"):
                    pids.append(int(path.parent.name))
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def resume(self, *changes):
        """Spares the requeued job Slurm's two minutes of rest, and returns its first step."""
        self.await_state("PENDING")
        time.sleep(2)  # A node refuses a run that begins in the second in which the last one ended.
        update = ("scontrol", "update", f"JobId={self.number}", "StartTime=now", *changes)

        def starts():
            # Slurm may refuse this, or undo it, until the last node has cleaned up.
            subprocess.run(update, capture_output=True, check=False)
            return self.await_state("PENDING", "RUNNING") == "RUNNING"

        eventually(starts, "it starts again")
        began = time.monotonic()
        first = eventually(lambda: self.records(0, "commit", start=1), "it trains again")[0]
        print(f"step {first['step']} was committed {time.monotonic() - began:.1f}s into the run")
        return first["step"]

    def finish(self):
        (self.rig.folder / "hurry").touch()
        assert self.await_state("COMPLETED", "FAILED") == "COMPLETED"
        return [end for rank in range(4) for end in self.records(rank, "done")]

    def check_second_run(self):
        assert [end["right"] for end in self.finish()] == [True] * 4
        assert self.log.count("this is host 0") == 2
        assert ("leading, in term" in self.log) == bool(self.etcd)

    def _cancel(self):
        self.kill()
        subprocess.run(["scancel", "--quiet", self.number], check=False)
        print(self.log)  # If the test has failed.


@pytest.fixture(autouse=True)
def cluster(testbed):
    testbed.start_slurm()


def test_srun_on_two_nodes_with_a_kill_drill(rig, training):
    drill = ("--drill=kill", "--drill-interval=200ms", LONG_HEARTBEAT)
    srun = ("srun", "--nodes=2", "--ntasks-per-node=1")
    job = rig.muster("run", "-n2", *drill, "--", *training.pace, *training.command, on=srun)
    job.await_log("recovered in")
    for rank in range(4):
        job.await_record(lambda r, rank=rank: (r["rank"], r.get("members")) == (rank, 4), start=0)
    # A worker that is killed in the last steps is not needed again.
    assert training.finish(job)


@with_and_without_etcd
def test_the_sbatch_script_trains_the_example(rig, root, training, etcd):
    job = Batch(rig, root, etcd, program=training.command)
    assert [end["digest"] for end in job.finish()] == [training.digest] * 4
    assert '"finished"' in (job.folder / "events").read_text()
    assert (rig.folder / ".muster/token").read_text().strip() not in job.log
    assert ("leading, in term" in job.log) == etcd


@with_and_without_etcd
@pytest.mark.parametrize(("partition", "nodes"), [("main", "n[1-2]"), ("elsewhere", "n[3-4]")])
def test_a_requeue_after_sigkill_resumes_from_the_checkpoint(rig, root, etcd, partition, nodes):
    job = Batch(rig, root, etcd)
    job.await_step(5)
    saved = job.save()
    job.await_step(saved + 5)
    job.kill()
    job.await_state("FAILED")
    slurm("scontrol", "requeue", job.number)
    assert job.resume(f"Partition={partition}") == saved
    assert job.ask("NodeList") == nodes
    job.check_second_run()
    if etcd:
        (prefix,) = set(re.findall(r"etcdctl del --prefix (\S+)", job.log))
        job.etcd.control("del", "--prefix", prefix)
        assert job.etcd.control("get", "--prefix", "/").strip() == b""


@with_and_without_etcd
@pytest.mark.parametrize("cause", ["requeue", "preemption", "preemption with a grace time"])
def test_a_job_that_slurm_stops_and_requeues_loses_no_step(rig, root, etcd, cause):
    job = Batch(rig, root, etcd, "--partition=" + ("warned" if "grace" in cause else "main"))
    job.await_step(5)
    if cause == "requeue":
        slurm("scontrol", "requeue", job.number)
    else:
        urgent = rig.start("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
        assert urgent.wait() == 0, urgent.log
    first = job.resume()
    assert first > max(c["step"] for rank in range(4) for c in job.records(rank, "commit", start=0))
    assert "the workers have 16s to exit" in job.log  # The testbed's KillWait is 20.
    job.check_second_run()


def test_slurm_leaves_a_stopped_program_time_to_save(rig, root):
    slow = 'trap : TERM; "$@"; sleep 3; touch "saved-$MUSTER_RANK"'
    job = Batch(rig, root, False, program=("sh", "-c", slow, "sh", *rig.worker))
    job.await_step(5)
    slurm("scontrol", "requeue", job.number)
    job.await_state("PENDING")
    assert len([*rig.folder.glob("saved-*")]) == 4


@with_and_without_etcd
def test_the_job_goes_on_without_its_second_node_and_is_requeued_without_its_first(rig, root, etcd):
    job = Batch(rig, root, etcd, "--partition=apart")
    job.await_step(5)
    fail_node(rig, "n5")
    eventually(lambda: job.records(0, "commit")[-1]["members"] == 2, "n4 trains alone")
    saved = job.save()
    fail_node(rig, "n4")
    assert job.resume("Partition=main") >= saved
    job.check_second_run()


def test_the_time_limit_costs_no_step_of_the_job_that_takes_over_the_folder(rig, root):
    job = Batch(rig, root, False, "--time=10")
    job.await_step(5)
    slurm("scontrol", "update", f"JobId={job.number}", "TimeLimit=2")
    job.await_state("FAILED")
    successor = Batch(rig, root, False, MUSTER_CHECKPOINT_DIR=job.folder / "checkpoints")
    successor.await_step(0)
    assert successor.records(0, "commit")[0]["step"] > job.records(0, "commit")[-1]["step"]
