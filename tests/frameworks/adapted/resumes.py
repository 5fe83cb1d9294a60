"""A job that has ended as a whole goes on from the framework's checkpoint, or from Muster's."""

import functools
import shutil
import signal
from pathlib import Path

import pytest
import torch

import jobs
from compare import assert_same, calm
from jobs import Kill
from programs import accelerate_loop, lightning_fit, trainer


@pytest.mark.parametrize(
    ("program", "shorter"),
    [
        (trainer, {"max_steps": 12, "ends_at": 8}),
        (lightning_fit, {"max_epochs": 1}),
        (accelerate_loop, {"epochs": 1}),
    ],
)
def test_a_job_resumes_from_the_frameworks_own_checkpoint(program, shorter, tmp_path):
    def twice(folder, on_muster, kills=()):
        jobs.run(functools.partial(program, **shorter), folder, 2, on_muster)
        return jobs.run(program, folder, 2, on_muster, kills)

    kill = Kill(0, 2, "before the end of a step's")
    assert_same(twice(tmp_path / "ours", True, [kill]), twice(tmp_path / "gloo", False), repeats=3)


@pytest.mark.parametrize("program", [trainer, lightning_fit, accelerate_loop])
def test_a_job_that_is_preempted_resumes_from_musters_checkpoint(program, tmp_path):
    run = functools.partial(jobs.run, program, tmp_path / "out", 2, checkpoints=tmp_path / "saved")
    kills = [Kill(rank, 6, "before the end of a step's", signal.SIGTERM) for rank in range(2)]
    assert not run(kills=kills, replace="never").results
    outcome = run()
    assert "starts at step 6" in outcome.output
    for weights in outcome.results.values():
        torch.testing.assert_close(weights, calm(program, 2).results[0])


def test_a_break_before_a_lost_ranks_batches_loses_no_update(tmp_path):
    settings = {"epochs": 1, "breaks_at": 5}
    program = functools.partial(accelerate_loop, **settings)
    run = functools.partial(jobs.run, program, tmp_path / "out", 2, checkpoints=tmp_path / "saved")
    with pytest.raises(AssertionError, match="put the break under"):
        run(kills=[Kill(1, 4, "training")], replace="never")
    assert not list((tmp_path / "out").iterdir())
    torch.testing.assert_close(run().results[0], calm(accelerate_loop, 2, **settings).results[0])


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """It is that of the test above, for Accelerate."""
    saved = shutil.copytree(Path(__file__).parent / "../checkpoints/world-1", tmp_path / "saved")
    outcome = jobs.run(accelerate_loop, tmp_path / "out", 2, checkpoints=saved)
    assert "starts at step 6" in outcome.output
    torch.testing.assert_close(outcome.results[0], calm(accelerate_loop, 2).results[0])
    with pytest.raises(AssertionError, match="that of 2 ranks, and this run has 3"):
        jobs.run(accelerate_loop, tmp_path / "more", 3, checkpoints=saved)


@pytest.mark.parametrize("program", [trainer, lightning_fit, accelerate_loop])
@pytest.mark.parametrize("keeps_musters", [False, True])
def test_a_finished_job_that_is_run_again_trains_no_more(program, keeps_musters, tmp_path):
    saved = tmp_path / "saved" if keeps_musters else None
    first, again = (jobs.run(program, tmp_path / "out", 2, checkpoints=saved) for _ in range(2))
    for weights in again.results.values():
        torch.testing.assert_close(weights, first.results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("program", "shorter"), [(lightning_fit, {"max_epochs": 1}), (accelerate_loop, {"epochs": 1})]
)
def test_a_finished_job_goes_on_for_more_epochs(program, shorter, tmp_path):
    saved = tmp_path / "saved"
    jobs.run(functools.partial(program, **shorter), tmp_path / "first", 2, checkpoints=saved)
    outcome = jobs.run(program, tmp_path / "second", 2, checkpoints=saved)
    torch.testing.assert_close(outcome.results[0], calm(program, 2).results[0])
