"""Jobs whose hosts are network namespaces."""

import json
import sys

import pytest

from hosts import ROUTER
from rig import LONG_HEARTBEAT, TOKEN, assert_refused, await_members, fetch, page_key
from testbed import is_real_root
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
        ready = (h for h in candidates if fetch(f"{h.ip}:29510", "/readyz")[0] == 200)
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
import ssl, sys, urllib.error, urllib.request as web
url, method, key, times, authority = sys.argv[1:]
headers = {"Authorization": "Bearer " + key} if key else {}
context = ssl.create_default_context(cadata=authority)
for _ in range(int(times)):
    try:
        answer = web.urlopen(web.Request(url, method=method, headers=headers), context=context)
    except urllib.error.HTTPError as error:
        answer = error
    print(answer.status, answer.read().decode())
"""
HEARTBEAT = """
import sys, datetime, muster.torchft
muster.torchft.LighthouseClient(sys.argv[1], datetime.timedelta(seconds=100)).heartbeat("stranger")
"""


def fetch_from(rig, host, path, method="GET", key="", times=1, scheme="https"):
    request = (f"{scheme}://h0:29510{path}", method, key, times)
    authority = rig.ask("dashboard", "--certificate")[1]
    program = rig.start(*host.enter, sys.executable, "-c", FETCH, *request, authority)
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


def test_an_address_outside_allow_only_is_refused_on_every_entry_point(rig, hosts):
    run = start_job(rig, hosts, "--allow-only")
    stranger = hosts[2]
    assert_refused(rig, "h0:29510", "--allow", on=stranger.enter)
    manager = rig.start(*stranger.enter, sys.executable, "-c", HEARTBEAT, "h0:29510")
    assert (manager.wait(), "--allow" in manager.log) == (1, True), manager.log
    for path in ("/", "/status", "/status.json", "/metrics", "/drain?rank=1"):
        answer = fetch_from(rig, stranger, path, "POST" if "drain" in path else "GET", page_key())
        assert (answer[:3], "--allow" in answer) == ("403", True), answer
    assert fetch_from(rig, hosts[1], "/metrics", key=page_key()).startswith("200")
    assert_undisturbed(rig, hosts, run)


def test_many_strangers_at_once_are_each_told_why(rig, hosts):
    rig.serve("0.0.0.0:29510", "--allow", hosts[1].ip, "--allow-only", on=hosts[0].enter)
    answers = fetch_from(rig, hosts[2], "/", times=128).splitlines()
    assert [answer[:3] for answer in answers if answer] == ["403"] * 128


def test_from_another_host_a_page_needs_https_and_the_key(rig, hosts):
    run = start_job(rig, hosts)
    for path in ("/status.json", "/metrics"):
        for key in ("", "guess", TOKEN):
            answer = fetch_from(rig, hosts[1], path, key=key)
            assert (answer[:3], "--key" in answer) == ("401", True), answer
        answer = fetch_from(rig, hosts[2], path, key=page_key(), scheme="http")
        assert (answer[:3], "https://" in answer) == ("403", True), answer
        assert fetch_from(rig, hosts[2], path, key=page_key()).startswith("200")
    assert fetch_from(rig, hosts[2], "/healthz", scheme="http").startswith("200")
    assert_undisturbed(rig, hosts, run)


def test_a_node_finds_its_job_although_the_coordinator_is_elsewhere(rig, hosts):
    run = start_job(rig, hosts)
    here = {"on": hosts[1].enter, "MUSTER_TOKEN": ""}
    assert "rank 1      training" in rig.ask("status", **here)[1]
    assert rig.ask("dashboard", **here)[1] == f"https://h0:29510/dashboard#{page_key()}"
    assert rig.ask("status", on=hosts[2].enter)[0] == 2
    assert_undisturbed(rig, hosts, run)


def test_one_host_cannot_turn_encryption_off_for_the_job(rig, hosts):
    run = start_job(rig, hosts)
    assert_refused(rig, "h0:29510", "MUSTER_ENCRYPTION", on=hosts[2].enter, MUSTER_ENCRYPTION="off")
    assert_undisturbed(rig, hosts, run)


def test_hosts_that_share_no_home_folder_are_told_at_once(rig, hosts):
    rig.variables["MUSTER_TOKEN"] = ""
    runs = []
    for node in range(2):
        (home := rig.folder / f"home{node}").mkdir()
        place = ("--nnodes=2", f"--node-rank={node}")
        runs.append(rig.host("h0:29510", *place, on=hosts[node].enter, HOME=home))
    assert (runs[1].wait(), "the same MUSTER_TOKEN" in runs[1].log) == (1, True)


MANAGER = """
import sys, muster.torchft
kept = muster.torchft.ManagerServer("a", "http://h0:29510", "h1", "[::]:7000", "h1:1", 1, 0.1, 100)
"""
CHECKPOINT = """
import sys, datetime, muster.torchft
wait = datetime.timedelta(seconds=100)
muster.torchft.ManagerClient("http://h1:7000", wait)._checkpoint_metadata(0, wait)
"""


def test_torchfts_servers_admit_only_the_addresses_that_were_named(rig, hosts):
    def refusal(host, script, *arguments, **variables):
        client = rig.start(*host.enter, sys.executable, "-c", script, *arguments, **variables)
        client.wait()
        return "MUSTER_TORCHFT_ALLOW" in client.log

    closed = rig.muster("lighthouse", "--min_replicas=1", on=hosts[0].enter)
    closed.await_log("listening")
    assert [refusal(host, HEARTBEAT, "h0:29510") for host in hosts[:2]] == [False, True]
    closed.kill()

    named = {"MUSTER_TORCHFT_ALLOW": f"{hosts[1].ip}, {hosts[2].ip}"}
    rig.muster("lighthouse", "--min_replicas=1", on=hosts[0].enter, **named).await_log("listening")
    assert [refusal(host, HEARTBEAT, "h0:29510") for host in hosts] == [False, False, False, True]
    assert refusal(hosts[1], MANAGER)
    stays = MANAGER + "print('up', file=sys.stderr); import signal; signal.pause()"
    rig.start(*hosts[1].enter, sys.executable, "-c", stays, **named).await_log("up")
    assert [refusal(host, CHECKPOINT) for host in hosts[1:]] == [False, False, True]


AS_ANOTHER_USER = """
import os, socket, sys, urllib.error, urllib.request, encodings.idna
name = next(line.split()[-1] for line in open("/proc/net/unix") if "@muster-job/" in line)
os.setuid(65534)
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listing:
    listing.connect(name.replace("@", "\\0"))
    print(listing.recv(1000))
for port in (29510, 29511):
    try:
        print(urllib.request.urlopen(f"http://127.0.0.1:{port}/status").status)
    except urllib.error.HTTPError as error:
        print(error.status)
"""


@pytest.mark.skipif(not is_real_root(), reason="only root can act as another user")
def test_another_user_of_the_host_gets_no_token_and_is_no_torchft_client(rig, hosts):
    here = {"on": hosts[0].enter, "MUSTER_TOKEN": "", "HOME": rig.folder}
    rig.serve("127.0.0.1:29510", **here)
    rig.muster("lighthouse", "--min_replicas=1", "--bind=[::]:29511", **here).await_log("listening")
    other = rig.start(sys.executable, "-c", AS_ANOTHER_USER, **here)
    assert (other.wait(), other.out) == (0, ["b''", "401", "403"]), other.log
    own = rig.start(sys.executable, "-c", AS_ANOTHER_USER.replace("65534", "0"), **here)
    assert (own.wait(), own.out[1:]) == (0, ["200", "200"]), own.log
    assert (rig.folder / ".muster/token").read_text().strip() in own.out[0]
