"""Processes of different releases refuse each other, and are not tried again."""

import pytest

OTHER = "9.9.9"


@pytest.fixture
def release(rig):
    return rig.ask("--version")[1].split()[1]


@pytest.fixture
def other_muster(rig, release):
    """A copy of the command that takes itself for another release."""
    path = rig.folder / "muster"
    own = release.encode() + b"\0"
    program = (rig.build / "bin/muster").read_bytes()
    path.write_bytes(program.replace(own, OTHER.encode().ljust(len(own), b"\0")))
    path.chmod(0o755)
    return path


def assert_refused(program, release):
    assert program.wait() == 1, program.log
    assert f"Muster {release}" in program.log and f"Muster {OTHER}" in program.log, program.log


def test_muster_run_does_not_restart_a_worker_of_another_release(rig, release, other_muster):
    run = rig.start(other_muster, "run", "-n", 2, "--log-dir=logs", "--", *rig.worker)
    assert_refused(run, release)
    for rank in range(2):
        assert (rig.folder / f"logs/rank-{rank}.log").read_text().count("muster: started") == 1
