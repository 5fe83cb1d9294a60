"""Hugging Face's Trainer, Lightning and Accelerate. The checks are in the folder `adapted`."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent / "adapted"


@pytest.mark.parametrize("checks", ["refusals.py", "resumes.py"])
def test_on_forks(run_adapted, checks):
    run_adapted(checks)


def test_a_job_succeeds_as_under_torchrun_though_rank_0_never_returns(start, build, with_torch):
    python, variables = with_torch

    def weights(launcher, *arguments):
        script = [HERE / "launched.py", "trainer", *arguments]
        return set(re.findall("^weights .*", start(*launcher, *script, **variables).output(), re.M))

    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    expected = weights([*torchrun, "--nproc-per-node=2"], "gloo")
    assert len(expected) == 1
    run = [build / "bin/muster", "run", "-n2", "--heartbeat-timeout=10m", "--", python]
    assert weights(run, "muster", "lose rank 0") == expected
