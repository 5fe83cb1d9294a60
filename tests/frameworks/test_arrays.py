"""The frameworks' arrays in the package's own calls."""

import pytest


def test_torch_tensors_and_data_loaders(start, root, build, frameworks):
    python, variables = frameworks
    run = [build / "bin/muster", "run", "-n2", "--max-restarts=0", "--", python]
    first, second = (
        start(*run, root / "tests/frameworks/torch_worker.py", **variables).output().splitlines()
    )
    assert first == second


@pytest.mark.parametrize("checks", ["framework_arrays.py", "stored_types.py"])
def test_on_threads(start, root, frameworks, checks):
    python, variables = frameworks
    start(python, "-m", "pytest", root / "tests/frameworks" / checks, **variables).output()
