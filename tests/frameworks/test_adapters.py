"""Hugging Face's Trainer, Lightning and Accelerate. The checks are in the folder `adapted`."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent / "adapted"


@pytest.mark.parametrize("checks", [["failures", "refusals"], ["features"]], ids="-".join)
def test_on_forks(start, with_torch, checks):
    python, variables = with_torch
    files = [HERE / f"{each}.py" for each in checks]
    start(python, "-m", "pytest", "-p", "no:cacheprovider", *files, **variables).output()
