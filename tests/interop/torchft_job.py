"""A torchft job of three replicas, through a kill and a restart of the Lighthouse.

Run by test_torchft.py.
"""

import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("torchft_ddp.py")


@pytest.mark.parametrize(
    ("runner", "variables"),
    [
        pytest.param(["-m", "muster.torchft"], {}, id="our Manager"),
        # With no retry, its Manager never answers a request that the old Lighthouse had.
        pytest.param([], {"TORCHFT_QUORUM_RETRIES": 600}, id="their Manager"),
    ],
)
def test_a_replica_is_killed_and_the_lighthouse_restarted(start, tmp_path, runner, variables):
    def start_lighthouse():
        return start(sys.executable, "-m", "muster", "lighthouse", "--min_replicas", 2)

    def start_replica(name):
        command = [
            "sh",
            "-c",
            f'exec "$@" >{name}.out 2>{name}.log',
            "sh",
            sys.executable,
            *runner,
            SCRIPT,
            name,
            "stop",
        ]
        (tmp_path / f"{name}.out").touch()
        replicas[name] = start(*command, TORCHFT_LIGHTHOUSE="http://localhost:29510", **variables)

    def commits(name):
        lines = (tmp_path / f"{name}.out").read_text().split("\n")[:-1]
        return [(int(step), int(size), digest) for step, size, digest in map(str.split, lines)]

    def await_that(condition):
        deadline = time.monotonic() + 200
        while not condition():
            for name, replica in replicas.items():
                assert replica.poll() is None, (tmp_path / f"{name}.log").read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def await_commit(name, size):
        """One that has not begun yet, with so many replicas."""
        first = len(commits(name)) + 2
        await_that(lambda: size in (each[1] for each in commits(name)[first:]))

    def hold_between_steps(name):
        """torchft's DDP hook raises if an allreduce fails, under any Lighthouse."""
        (tmp_path / f"{name}.slow").touch()
        await_that((tmp_path / f"{name}.waits").exists)

    lighthouse, replicas = start_lighthouse(), {}
    for name in ("a0", "b1", "c2"):
        start_replica(name)
    await_commit("c2", 3)

    hold_between_steps("c2")
    replicas.pop("c2").kill()
    await_commit("a0", 2)
    start_replica("d2")
    await_commit("d2", 3)
    assert commits("d2")[0][0] > commits("c2")[-1][0]

    hold_between_steps("b1")
    lighthouse.kill()
    lighthouse.wait()
    start_lighthouse()
    (tmp_path / "b1.slow").unlink()
    await_commit("a0", 3)

    hold_between_steps("a0")  # Or the job could pass the last step before it is told of it.
    (tmp_path / "next").write_text(str(commits("a0")[-1][0] + 200))
    (tmp_path / "next").rename(tmp_path / "stop")
    (tmp_path / "a0.slow").unlink()
    assert [replica.finish()[0] for replica in replicas.values()] == [0] * 3
    assert len({commits(name)[-1] for name in replicas}) == 1
