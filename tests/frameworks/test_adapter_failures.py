"""It takes minutes, so it has a time limit of its own, and runs beside test_adapters.py."""


def test_on_forks(run_adapted):
    run_adapted("failures.py")
