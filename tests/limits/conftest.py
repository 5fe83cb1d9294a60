"""Input past each limit of the manual, given to real processes whose memory is capped.

--times prints how long each refusal took. --heavy adds the cases that need gigabytes or minutes.
"""

import resource
from contextlib import ExitStack

import pytest
from capped import MIB, Rig

REFUSALS = []


def pytest_addoption(parser):
    parser.addoption("--times", action="store_true", help="print each refusal's cap and seconds")
    parser.addoption("--heavy", action="store_true", help="also run the cases marked heavy")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: needs gigabytes or minutes, so only with --heavy")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def pytest_collection_modifyitems(config, items):
    if config.getoption("heavy", False):
        return
    heavy = [item for item in items if item.get_closest_marker("heavy")]
    config.hook.pytest_deselected(items=heavy)
    items[:] = [item for item in items if item not in heavy]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("times", False) or not REFUSALS:
        return
    terminalreporter.write_line("| Input | Cap, MiB | Seconds |\n|---|--:|--:|")
    for what, cap, seconds in REFUSALS:
        terminalreporter.write_line(f"| {what} | {cap / MIB:.0f} | {seconds:.3f} |")


@pytest.fixture
def rig(build, tmp_path):
    with ExitStack() as stack:
        made = Rig(stack, build, tmp_path, REFUSALS)
        yield made
        for program in made.started:
            print(" ".join(program.command)[:200], program.log, sep="\n")  # If it has failed.
