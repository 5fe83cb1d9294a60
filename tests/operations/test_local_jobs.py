"""The commands that find the user's own jobs on this host, in a network that has no other job."""

import json
import re
import subprocess

import pytest

from rig import LONG_HEARTBEAT, await_members

FETCH = """
import sys, urllib.request as web
web.urlopen(web.Request(sys.argv[1], headers={sys.argv[2]: sys.argv[3]}))
"""


@pytest.fixture
def host(rig):
    """What runs a command there."""
    unshare = ("unshare", "--net", "--map-root-user")
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    holder = rig.start(
        *unshare, "sh", "-c", "ip link set lo up && echo $$ ready >&2 && exec sleep 1000"
    )
    rig.variables = {"HOME": rig.folder}
    holder.await_log("ready")
    target = f"--target={holder.log.split()[0]}"
    return ("nsenter", target, "--user", "--net", "--preserve-credentials")


def test_no_job(rig, host):
    for command in (["status"], ["drain", "--rank=0"], ["dashboard"]):
        code, _, err = rig.ask(*command, on=host)
        assert (code, "no job of yours runs on this host" in err) == (2, True)


def test_one_job_needs_no_flag_and_no_token(rig, host):
    run = rig.muster("run", "-n2", LONG_HEARTBEAT, *rig.worker, on=host)
    await_members(run, 2)
    assert "rank 1      training" in rig.ask("status", on=host)[1]
    address, key = re.fullmatch(
        r"http://(127\.0\.0\.1:\d+)/dashboard#(page-\w+)", rig.ask("dashboard", on=host)[1]
    ).groups()
    assert rig.ask("dashboard", "--key", on=host)[1] == key
    assert key not in run.log
    fetch = (rig.worker[0], "-c", FETCH, f"http://{address}/metrics", "Authorization")
    assert rig.start(*fetch, f"Bearer {key}", on=host).wait() == 0
    assert rig.status(address, on=host, MUSTER_TOKEN="that of another job")["quorum"] == 1
    assert rig.ask("drain", "--rank=1", on=host)[:2] == (0, "drained rank 1")
    assert rig.finish(run) == [0]
    assert rig.ask("status", on=host)[0] == 2


def test_several_jobs_are_each_shown_once_and_none_is_drained_by_a_guess(rig, host):
    nodes = rig.hosts(2, "127.0.0.1:7000", LONG_HEARTBEAT, workers=1, on=host)
    other = rig.muster("serve", "--bind=0.0.0.0:7001", on=host, MUSTER_TOKEN="x" * 16)
    other.await_log("listening")
    await_members(nodes[1], 2)
    code, out, _ = rig.ask("status", on=host)
    assert code == 0
    assert re.findall(r'(\S+) \(process \d+, "muster (\w+)', out) == [
        ("127.0.0.1:7001", "serve"),
        ("127.0.0.1:7000", "run"),
    ]
    lines = rig.ask("status", "--json", on=host)[1].splitlines()
    assert [len(json.loads(line)["members"]) for line in lines] == [0, 2]
    code, _, err = rig.ask("drain", "--rank=1", on=host)
    assert (code, "2 jobs of yours" in err, "127.0.0.1:7000" in err) == (2, True, True)
    assert rig.finish(*nodes) == [0, 1]
