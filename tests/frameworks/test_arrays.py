"""The frameworks' arrays in the package's own calls."""


def test_torch_tensors_and_data_loaders(start, root, build, frameworks):
    python, variables = frameworks
    run = [build / "bin/muster", "run", "-n2", "--max-restarts=0", "--", python]
    first, second = (
        start(*run, root / "tests/frameworks/torch_worker.py", **variables).output().splitlines()
    )
    assert first == second


def test_the_frameworks_arrays_are_neither_lost_track_of_nor_written_if_immutable(
    start, root, frameworks
):
    python, variables = frameworks
    start(
        python, "-m", "pytest", root / "tests/frameworks/framework_arrays.py", **variables
    ).output()
