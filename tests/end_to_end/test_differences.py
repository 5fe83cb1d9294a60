"""Replicas that differ are never told apart by a guess."""

import pytest

DAMAGE = """
bias = np.zeros(1)
for step in muster.Replica({"w": w, "bias": bias}, **OPTIONS).steps(60):
    if step.commit():
        w += 1
        if RANK == 0 and w[0] == int(os.environ["AT"]) and once("damaged"):
            w[0] = np.nan
report()
"""


def damage(options="{}"):
    return DAMAGE.replace("OPTIONS", options)


@pytest.mark.parametrize("at", [20, 60])
def test_the_majority_wins_over_rank_0_even_after_the_last_update(run, at):
    job = run(damage(), workers=3, AT=at).ends()
    assert job.results == {0: 60, 1: 60, 2: 60}
    assert "the state of rank 0 differs from the others'" in job.log
    assert "1 heal" in job.last_line


@pytest.mark.parametrize("at", [25, 60])
def test_a_tie_goes_back_to_the_last_checkpoint(run, at):
    job = run(damage("{'checkpoint_every': 20}"), AT=at).ends()
    assert job.results == {0: 60, 1: 60}
    assert "there is no majority" in job.log
    assert "1 rollback" in job.last_line


def test_a_tie_with_no_checkpoint_fails_and_names_the_buffer(run):
    job = run(damage(), AT=20).ends(1)
    assert 'states differ in "w", and there is neither' in job.log
    assert (job.results, job.saved()) == ({}, [])


def test_a_state_that_differs_is_not_saved_on_a_signal(run):
    pause = "    if step.number == 25:\n        once(f'there{RANK}')\n        hang()\n"
    program = damage("{'checkpoint_every': 20}").replace(
        "    if step.commit", pause + "    if step.commit"
    )
    job = run(program, AT=24).await_files("there0", "there1").signal().ends(143)
    assert job.saved() == [20]


def test_a_healer_takes_nothing_from_sources_that_differ(run):
    job = run(
        """
        w = np.zeros(1 << 17)
        for step in muster.Replica({"w": w}, hash_interval=10**6, checkpoint_every=40).steps(10**9):
            if step.commit():
                w += 1
                if RANK == 1 and step.number == 41 and once("damaged"):
                    w[40_000] += 1000
                if RANK == 2 and step.number == 41:
                    die_once()
                if step.number > 41 and step.members < 3:
                    time.sleep(0.2)
                if step.number > 50 and step.members == 3:
                    step.stop()
        assert (w == w[0]).all()
        """,
        workers=3,
    ).ends()
    assert "differs from the others'" in job.log


def test_a_difference_that_keeps_coming_back_fails_the_job_early(run):
    job = run(
        """
        mean = np.zeros(1)
        for step in muster.Replica({"w": w, "mean": mean}).steps(1000):
            if step.commit():
                w += 1
                mean += RANK == 2
        """,
        workers=3,
    ).ends(1)
    assert 'have come to differ 5 times, last after 5 steps, in "mean"' in job.log


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_the_program_does_not_train_fails_the_job(run, workers):
    job = run(
        """
        for step in muster.Replica({"weights": w}, checkpoint_dir="saved").steps(1000):
            gradient = w - 1
            step.allreduce(gradient)
            if step.commit():
                w = w - 0.001 * gradient
        """,
        workers=workers,
    ).ends(1)
    assert 'the state ("weights") is still as it began, after 200 commits' in job.log
    assert job.saved("saved") == []


def test_a_state_that_has_converged_or_is_only_evaluated_is_no_fault(run):
    run("""
        for step in muster.Replica({"w": w}).steps(300):
            step.allreduce(np.ones(4))
            if step.commit():
                w[:] = 1
        for step in muster.Replica({"w": w}).steps(300):
            step.allreduce(np.ones(2))
            step.commit()
    """).ends()
