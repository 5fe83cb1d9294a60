"""Jobs whose hosts are network namespaces."""

import json
import sys

import pytest

from hosts import ROUTER
from rig import LONG_HEARTBEAT, TOKEN, assert_refused, await_members, fetch
from watched import Etcd, eventually


@pytest.mark.parametrize("coordinator", ["on the first host", "elected"])
def test_a_lost_host_a_partition_and_an_added_host(rig, hosts, training, coordinator):
    address, flags = "h0:29510", ["--heartbeat-timeout=3s"]
    if coordinator == "elected":
        address = "h0:29510,h1:29510,h2:29510"
        flags += [Etcd(rig.stack, rig.folder, host=ROUTER).flag, "--lease=3s"]

    def start(host, *place):
        program = (*training.pace, *training.command)
        return rig.host(address, *flags, *place, program=program, on=host.enter)

    def leader(candidates):
        if coordinator != "elected":
            return candidates[-1]
        asked = {"Authorization": f"Bearer {TOKEN}"}
        ready = (h for h in candidates if fetch(f"{h.ip}:29510", "/readyz", **asked)[0] == 200)
        return next(ready, None)

    runs = {h: start(h, "--nnodes=3", f"--node-rank={i}") for i, h in enumerate(hosts[:3])}
    await_members(runs[hosts[0]], 6)

    lost = eventually(lambda: leader(list(runs)), "a host leads")
    rig.stack.enter_context(lost.cut_off())
    runs.pop(lost).kill()
    await_members(next(iter(runs.values())), 4)

    apart = eventually(lambda: leader(list(runs)), "a host leads")
    (other,) = (run for host, run in runs.items() if host is not apart)
    with apart.cut_off():
        await_members(other, 2)
    await_members(other, 4)

    runs[hosts[3]] = start(hosts[3])
    await_members(other, 6)
    gone = hosts.index(lost)
    assert training.finish(*runs.values()) == [rank for rank in range(8) if rank // 2 != gone]
    assert not any("rollback" in run.log for run in runs.values())


def test_the_doctor_names_both_ranks_of_a_blocked_link_and_the_fix(rig, hosts):
    doctor = (rig.build / "bin/muster", "doctor", "--json", "--link-timeout=2s")
    with hosts[1].cut_off(hosts[2]):
        runs = [
            rig.by_hand("h0:29510", rank, 3, *hosts[rank].enter, *doctor, MUSTER_HOSTING="hosted")
            for rank in range(3)
        ]
        assert [run.wait() for run in runs] == [1, 1, 1]
    report = json.loads(runs[0].out[0])
    problems = [found for found in report["findings"] if found["level"] == "problem"]
    print(*problems, sep="\n")
    assert any("rank 1 cannot connect to rank 2 at 10.78.2.2:" in str(p) for p in problems)
    assert all("firewall" in problem["remedy"] for problem in problems)
    measured = {
        (link["from"], link["to"]) for link in report["links"] if "bytes_per_second" in link
    }
    assert measured == {(0, 1), (1, 0), (0, 2), (2, 0)}


FETCH = """
import sys, urllib.error, urllib.request as web
url, method, token, times = sys.argv[1:]
headers = {"Authorization": "Bearer " + token} if token else {}
for _ in range(int(times)):
    try:
        answer = web.urlopen(web.Request(url, method=method, headers=headers))
    except urllib.error.HTTPError as error:
        answer = error
    print(answer.status, answer.read().decode())
"""
HEARTBEAT = """
import sys, datetime, muster.torchft
muster.torchft.LighthouseClient(sys.argv[1], datetime.timedelta(seconds=100)).heartbeat("stranger")
"""


def fetch_from(rig, host, path, method="GET", token="", times=1):
    program = rig.start(
        *host.enter, sys.executable, "-c", FETCH, f"http://h0:29510{path}", method, token, times
    )
    assert program.wait() == 0, program.log
    return "\n".join(program.out)


def start_job(rig, hosts, *flags):
    rig.serve("0.0.0.0:29510", LONG_HEARTBEAT, "--allow", hosts[1].ip, *flags, on=hosts[0].enter)
    run = rig.host("h0:29510", "--nnodes=1", on=hosts[1].enter)
    await_members(run, 2)
    return run


def assert_undisturbed(rig, hosts, run):
    assert rig.status("h0:29510", on=hosts[1].enter)["quorum"] == 1
    assert rig.finish(run) == [0, 1]


@pytest.mark.parametrize(("token", "flags"), [("", []), (TOKEN, ["--allow-only"])])
def test_an_address_outside_allow_is_refused_on_every_entry_point(rig, hosts, token, flags):
    rig.variables["MUSTER_TOKEN"] = token
    run = start_job(rig, hosts, *flags)
    stranger = hosts[2]
    assert_refused(rig, "h0:29510", "--allow", on=stranger.enter)
    manager = rig.start(*stranger.enter, sys.executable, "-c", HEARTBEAT, "h0:29510")
    assert (manager.wait(), "--allow" in manager.log) == (1, True), manager.log
    for path in ("/", "/status", "/status.json", "/metrics", "/drain?rank=1"):
        answer = fetch_from(rig, stranger, path, "POST" if "drain" in path else "GET", token)
        assert (answer[:3], "--allow" in answer) == ("403", True), answer
    assert fetch_from(rig, hosts[1], "/metrics", token=token).startswith("200")
    assert_undisturbed(rig, hosts, run)


def test_many_strangers_at_once_are_each_told_why(rig, hosts):
    rig.serve("0.0.0.0:29510", "--allow", hosts[1].ip, on=hosts[0].enter, MUSTER_TOKEN="")
    answers = fetch_from(rig, hosts[2], "/", times=128).splitlines()
    assert [answer[:3] for answer in answers if answer] == ["403"] * 128


def test_off_loopback_http_needs_the_token(rig, hosts):
    run = start_job(rig, hosts)
    for path in ("/status.json", "/metrics"):
        for token in ("", "guess"):
            answer = fetch_from(rig, hosts[2], path, token=token)
            assert (answer[:3], "MUSTER_TOKEN" in answer) == ("401", True), answer
        assert fetch_from(rig, hosts[2], path, token=TOKEN).startswith("200")
    assert fetch_from(rig, hosts[1], "/metrics").startswith("401")
    assert fetch_from(rig, hosts[2], "/healthz").startswith("200")
    assert_undisturbed(rig, hosts, run)
