"""A new process gets the state and catches up while the others train."""

import pytest

# The job ends once the replacement has taken a step with the others. Its `load` returns only when
# they have taken five more steps, so a job that waited for it would never end.
PROGRAM = """
CASE = os.environ["CASE"]
is_new = os.path.exists("died") and RANK == 2
big = np.zeros(1 << 20)
replayed = warm_ups = 0

def progress():
    return len(os.listdir("steps"))

def load(state):
    w[:], big[:] = state["w"], state["big"]
    if is_new and once("held"):
        until = progress() + 5
        time.sleep(0.06)
        while progress() < until:
            time.sleep(0.01)

os.makedirs("steps", exist_ok=True)
replica = muster.Replica((lambda: {"w": w, "big": big}, load), checkpoint_every=2)
for step in replica.steps(1_000_000):
    if step.number == 6 and RANK == 2:
        die_once()
    if RANK == 1 and CASE == "a source dies" and os.path.exists("held"):
        die_once("source")
    assert step.once(int, step.number) == step.number or step.failed
    share = step.share(6)
    if step.learner and not share:
        if CASE == "it needs a share":
            raise ZeroDivisionError
        if CASE == "it is slow":
            time.sleep(0.2)
    time.sleep(0.01 * len(share))
    warm_ups += step.learner and len(share) == 1
    total = np.array([float(sum(index + step.number for index in share))])
    step.allreduce(total)
    if step.learner and CASE == "plain":
        assert total[0] == 15 + 6 * step.number
    if step.number > 6 and step.members == 3 and os.path.exists("held") and not step.learner:
        step.stop()
    if step.commit():
        replayed += step.learner
        w += [total[0], 1, 0, 0]
        big[::1000] += total[0] + (CASE == "its update differs" and step.learner)
        pathlib.Path(f"steps/{step.number}").touch()

assert w[0] == sum(15 + 6 * number for number in range(int(w[1])))
assert (big[::1000] == w[0]).all()
report()
if is_new:
    print(f"warm-ups: {warm_ups}, replayed: {replayed >= 5}")
"""


def finish(run, case):
    job = run(PROGRAM, workers=3, CASE=case, MUSTER_LOG="debug").ends()
    assert len(job.results) == 3
    assert len(set(job.results.values())) == 1
    return job


def test_the_members_train_on_and_the_newcomer_reads_no_checkpoint(run):
    job = finish(run, "plain")
    assert "warm-ups: 1, replayed: True" in job.out
    assert "pauses" not in job.log
    assert "from the checkpoint" not in job.log


def test_a_source_may_die(run):
    finish(run, "a source dies")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("its update differs", "led to another state"),
        ("it is slow", "does not catch up"),
        ("it needs a share", "died while it followed"),
    ],
)
def test_if_it_cannot_follow_the_job_pauses_once_and_says_why(run, case, reason):
    lines = [line for line in finish(run, case).log.splitlines() if "pauses" in line]
    assert len(lines) == 1
    assert reason in lines[0]


def test_nobody_waits_for_a_warm_up(run):
    job = run(
        """
        is_new = os.path.exists("died")
        for step in muster.Replica({"w": w}).steps(1_000_000):
            if step.number == 3 and RANK == 1:
                die_once()
            for _ in step.share(2):
                if is_new and once("compiles"):
                    await_file("went on")
            if RANK == 0 and os.path.exists("compiles"):
                if not once("one more"):
                    once("went on")
            time.sleep(0.01)
            if step.number > 3 and step.members == 2:
                step.stop()
            if step.commit():
                w += 1
        report()
        """
    ).ends()
    assert job.results[0] == job.results[1]


def test_a_step_fails_as_soon_as_a_member_is_gone(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(5):
            if step.number == 3 and RANK == 1:
                await_file("waits")
                die_once()
            if step.number == 3 and RANK == 0 and once("waits"):
                while not step.failed:
                    time.sleep(0.01)
            if step.commit():
                w += 1
        report()
        """
    ).ends()
    assert job.results[0] == 5
