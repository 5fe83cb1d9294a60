"""Shares by speed, and the ways to see and restart a worker that holds the job up."""

import json
import re
import secrets
import socket

import pytest


def test_a_slow_member_gets_fewer_micro_batches_and_gets_them_back(run):
    job = run(
        """
        phase = 0
        for step in muster.Replica({"w": w}, shares_by_speed=True).steps(1_000_000):
            share = step.share(12)
            time.sleep(len(share) * (0.08 if RANK == 1 and not phase else 0.02))
            counts = np.zeros(3)
            counts[RANK] = len(share)
            step.allreduce(counts)
            assert counts.sum() == 12
            if phase and counts[1] == 4:
                step.stop()
            if step.commit():
                phase |= counts[1] < 3
        """,
        workers=3,
    ).ends()
    assert re.search(r"rank 1 .* times as", job.log)


@pytest.mark.parametrize(("by_speed", "op", "members"), [(True, "average", 1), (None, "sum", 3)])
def test_a_mean_of_the_members_means_keeps_their_shares_equal(run, by_speed, op, members):
    run(
        f"""
        for step in muster.Replica({{"w": w}}, shares_by_speed={by_speed}).steps(25):
            share = step.share(12)
            time.sleep(len(share) * (0.06 if RANK == 1 else 0.01))
            mean = np.array([np.mean(share)])
            step.allreduce(mean, "{op}")
            assert step.failed or mean[0] / {members} == 5.5
            step.commit()
        """,
        workers=3,
    ).ends()


STUCK = """
def compute():
    if RANK == 1 and w[0] == 20 and once("stuck"):
        hang()

for step in muster.Replica({"w": w}, checkpoint_every=5).steps(1_000_000):
    compute()
    time.sleep(0.02)
    if os.path.exists("enough"):
        step.stop()
    if step.commit():
        w += 1
print("done", flush=True)
"""


@pytest.fixture
def job_and_command(run, start, build):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    token = {"MUSTER_TOKEN": secrets.token_hex(16)}
    flags = ["--bind", address, "--grace-period=1s", "--tag-output"]
    job = run(STUCK, *flags, **token).await_files("stuck")
    return job, lambda name, *words: start(build / "bin/muster", name, address, *words, **token)


def test_a_stuck_worker_is_shown_and_can_be_restarted(job_and_command, start, tmp_path):
    job, muster = job_and_command
    while " in commit" not in (stacks := muster("status", "--stacks").output()):
        pass
    first, second = stacks.partition("\nrank 0:\n")[2].split("\nrank 1:\n")
    assert " in commit" in first
    assert " in compute" in second

    watch = muster("status", "--json", "--watch", "--interval=200ms")
    while (status := json.loads(watch.line()))["members"][1]["activity"] != "stuck":
        pass
    assert status["goodput"] < 0.5
    assert re.search(r"checkpoint +step \d+, .* ago", muster("status").output())

    assert "has no rank 2" in muster("restart", "--rank=2").finish()[2]
    assert muster("restart", "--rank=1").output() == "restarted rank 1\n"
    (tmp_path / "enough").touch()
    assert sorted(job.ends().out.splitlines()) == ["[rank 0] done", "[rank 1] done"]
    assert "waiting for rank 1" in job.log
