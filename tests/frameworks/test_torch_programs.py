"""Whole programs of `muster.torch`: their data, their resumes, and some that are drawn by lot."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("checks", ["streams", "resumes", "programs"])
def test_in_one_interpreter(start, with_torch, checks):
    python, variables = with_torch
    start(
        python, "-m", "pytest", Path(__file__).with_name(f"torch_{checks}.py"), **variables
    ).output()
