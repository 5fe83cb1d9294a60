"""Coordinators that elect a leader in a real etcd."""

import base64
import json
import os
import shutil
import signal
import sys
import threading

import pytest

from rig import (
    FIXTURES,
    LONG_HEARTBEAT,
    TOKEN,
    Authority,
    await_members,
    check_stored_job,
    connect,
    events_in,
    fetch,
    kill_worker,
)
from watched import Etcd, eventually


@pytest.fixture
def etcd(rig):
    return Etcd(rig.stack, rig.folder)


class Council:
    """Three coordinators."""

    def __init__(self, rig, etcd, *flags, lease="2s"):
        self.rig, self.flags = rig, (etcd.flag, "--lease", lease, LONG_HEARTBEAT, *flags)
        self.servers = {}
        for _ in range(3):
            self.start(rig.new_address())
        self.addresses = ",".join(self.servers)

    def start(self, address):
        log = ("--event-log", self.events(address))
        self.servers[address] = self.rig.serve(address, *self.flags, *log)

    def events(self, address):
        return self.rig.folder / f"events-{address}"

    def leader(self, but=None):
        def look():
            others = (address for address in self.servers if address != but)
            return next((a for a in others if fetch(a, "/readyz")[0] == 200), None)

        return eventually(look, "a coordinator leads")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_leader_and_then_a_worker_fail(rig, etcd, fault):
    council = Council(rig, etcd)
    first, second = rig.hosts(2, council.addresses, MUSTER_HOSTING="provided")
    await_members(first, 4)
    old = council.leader()
    server, term = council.servers[old], rig.status(council.addresses)["term"]
    server.send(fault)
    kill_worker(second, 4, rank=3)
    status = rig.status(council.addresses)
    assert status["term"] > term
    assert status["quorum"] > 1

    if fault == signal.SIGSTOP:
        # All that the members said of the failure is waiting in its sockets.
        server.send(signal.SIGCONT)
        server.await_log("no longer leading")
        server.await_log(f"standing by: {council.leader(but=old)} leads")
        assert "stands by" in rig.ask("status", old)[2]
        formed = [e for e in events_in(council.events(old)) if e["event"] == "quorum_formed"]
        assert [event["quorum"] for event in formed] == [1]
    assert rig.finish(first, second) == [0, 1, 2, 3]


def test_a_leading_host_that_is_drained_hands_over_and_exits(rig, etcd):
    addresses = [rig.new_address() for _ in range(2)]
    flags = (",".join(addresses), etcd.flag, LONG_HEARTBEAT, "--nnodes=2", "--grace-period=1s")
    first = rig.host(*flags, "--node-rank=0")
    first.await_log("is leading")
    second = rig.host(*flags, "--node-rank=1")
    await_members(second, 4)
    assert rig.ask("drain", flags[0], "--node=0")[0] == 0
    assert first.wait() == 0
    second.await_log("is leading")
    assert rig.finish(second) == [2, 3]


def test_a_leading_host_that_is_stopped_stays_for_the_others_last_step(rig, etcd):
    flags = (rig.new_address(), etcd.flag, LONG_HEARTBEAT, "--nnodes=2", "--grace-period=10m")
    first = rig.host(*flags, "--node-rank=0")
    first.await_log("is leading")
    second = rig.host(*flags, "--node-rank=1")
    await_members(second, 4)
    first.send(signal.SIGTERM)
    first.await_log("keeping the coordinator up for host 1")
    second.send(signal.SIGTERM)
    assert [first.wait(), second.wait()] == [128 + signal.SIGTERM] * 2


def test_a_leader_that_does_not_know_it_is_deposed_cannot_write(rig, etcd):
    address = rig.new_address()
    server = rig.serve(address, etcd.flag, "--lease=1h", "--nodes=1", LONG_HEARTBEAT)
    client = connect(address, shutdown_on_destruction=False)
    client.store.set("before", "1")
    etcd.control("del", "/muster/leader")
    etcd.control("put", "/muster/leader", "another")
    stored = etcd.control("get", "--prefix", "/muster")
    writer = threading.Thread(target=lambda: client.store.add("after", 1))
    writer.start()
    server.await_log("no longer leading: it has been deposed")
    server.await_log("standing by: another leads")
    assert etcd.control("get", "--prefix", "/muster") == stored
    assert writer.is_alive()

    etcd.control("del", "/muster/leader")
    writer.join()
    assert client.store.list("") == {"before": b"1", "after": b"1"}


def test_a_leader_cannot_write_to_a_new_etcd_that_repeats_its_term(rig):
    etcd = Etcd(rig.stack, rig.folder, 1)
    flags = (etcd.flag, "--lease=1h", "--nodes=1", LONG_HEARTBEAT)
    address = rig.new_address()
    old = rig.serve(address, *flags)
    term = old.await_log("in term").split()[-1]
    etcd.members[0].kill()
    shutil.rmtree(rig.folder / "etcd0")
    rig.start(*etcd.members[0].command).await_log("ready to serve client requests")
    new = rig.serve(rig.new_address(), *flags)
    assert new.await_log("in term").split()[-1] == term

    stored = etcd.control("get", "--prefix", "/muster")
    rig.by_hand(address, 0, 1)
    old.await_log("no longer leading: it has been deposed")
    assert etcd.control("get", "--prefix", "/muster") == stored


def test_a_lease_that_etcd_lengthens_is_reported(rig):
    etcd = Etcd(rig.stack, rig.folder, 1, ["--election-timeout=4000"])
    server = rig.serve(rig.new_address(), etcd.flag, "--lease=2s")
    assert "a lease of 6s, not 2s" in server.await_log("etcd has granted")
    server.await_log("leading")


def test_each_write_counts_once_through_the_loss_of_leaders_and_of_an_etcd_member(
    rig, etcd, at_once
):
    council = Council(rig, etcd, "--nodes=2")
    clients = at_once(lambda node: connect(council.addresses, node), range(2))
    large = os.urandom(3 << 20)  # More than etcd takes in one request.
    clients[0].store.set("large", large)
    sums, enough = [], threading.Event()

    def work(client):
        while not enough.is_set():
            sums.append(client.store.add("count", 1))
        client.barrier("end", timeout=100)

    def await_work():
        due = len(sums) + 20
        eventually(lambda: len(sums) >= due, "the clients are at work")

    def strike():
        try:
            for fault in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
                await_work()
                old = council.leader()
                council.servers[old].send(fault)
                await_work()
                council.servers[old].kill()
                council.start(old)
            etcd.members[0].kill()
            await_work()
        finally:
            enough.set()

    at_once(lambda client: work(client) if client else strike(), [*clients, None])
    assert sorted(sums) == list(range(1, len(sums) + 1))
    assert clients[1].store.get("large") == large
    at_once(lambda client: client.shutdown(), clients)


def test_training_goes_on_while_etcd_is_away(rig, etcd):
    council = Council(rig, etcd)
    (host,) = rig.hosts(1, council.addresses, MUSTER_HOSTING="provided")
    await_members(host, 2)
    server = council.servers[council.leader()]
    seen = len(server.err)
    for member in etcd.members:
        member.send(signal.SIGSTOP)
    server.await_log("no longer leading", seen)
    await_members(host, 2)
    for member in etcd.members:
        member.send(signal.SIGCONT)
    assert rig.await_status(council.addresses, lambda status: status["hosts"])["quorum"] == 1
    assert not host.records("redo")
    kill_worker(host, 2, rank=0)
    assert rig.finish(host) == [0, 1]


def test_mutual_tls(rig):
    ours, theirs = Authority(rig.folder, "ours"), Authority(rig.folder, "theirs")
    certificate, key = ours.sign("etcd")
    tls = ("--cert-file", certificate, "--key-file", key, "--trusted-ca-file", ours.certificate)
    etcd = Etcd(rig.stack, rig.folder, 1, flags=(*tls, "--client-cert-auth"))
    own = ("--etcd-cert", certificate, "--etcd-key", key)
    for flags in (("--etcd-ca", theirs.certificate, *own), ("--etcd-ca", ours.certificate)):
        assert "--etcd-c" in rig.serve(rig.new_address(), etcd.flag, *flags).await_log(
            "standing by"
        )
    rig.serve(rig.new_address(), etcd.flag, "--etcd-ca", ours.certificate, *own).await_log(
        "leading"
    )


def test_format_1_opens_whole_and_a_later_one_is_left_alone(rig, etcd):
    stored = json.loads((FIXTURES / "etcd-1.json").read_text())
    for key, value in stored.items():
        etcd.control("put", key, value=base64.b64decode(value))
        etcd.control("put", "/later" + key, value=b"\2" + base64.b64decode(value)[1:])
    address = rig.new_address()
    rig.serve(address, etcd.flag, "--recoverable", LONG_HEARTBEAT)
    check_stored_job(rig, address)

    before = etcd.control("get", "--prefix", "/later")
    code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", etcd.flag, "--etcd-prefix=/later/muster")
    assert (code, "has a later format" in err) == (1, True), err
    assert etcd.control("get", "--prefix", "/later") == before


@pytest.mark.parametrize("alive", [True, False])
def test_a_job_with_another_token_is_refused_and_changes_nothing(rig, etcd, alive):
    first = rig.serve(rig.new_address(), etcd.flag, "--lease=1h")
    first.await_log("leading")
    if not alive:
        first.send(signal.SIGTERM)
        first.wait()
    before = etcd.control("get", "--prefix", "/muster")
    assert TOKEN.encode() not in before

    address = rig.new_address()
    worker = rig.by_hand(address, 0, 1, MUSTER_TOKEN="another")
    second = rig.serve(address, etcd.flag, MUSTER_TOKEN="another")
    assert (second.wait(), '"/muster" belongs to another job' in second.log) == (1, True)
    assert (worker.wait(), "its own --etcd-prefix" in worker.log) == (1, True)
    assert etcd.control("get", "--prefix", "/muster") == before


def test_without_a_token_only_a_named_prefix_has_standbys(rig, etcd):
    rig.variables["MUSTER_TOKEN"] = ""
    flags = (etcd.flag, "--lease=2s")
    first = rig.serve(rig.new_address(), *flags)
    first.await_log("leading")
    stranger = rig.serve(rig.new_address(), *flags)
    assert (stranger.wait(), "may be another job's" in stranger.log) == (1, True)

    standby = rig.serve(rig.new_address(), *flags, "--etcd-prefix=/muster")
    standby.await_log("standing by")
    first.kill()
    standby.await_log("leading, in term")
    standby.kill()
    rig.serve(rig.new_address(), etcd.flag, "--lease=1m").await_log("leading, in term")


def test_a_piece_of_an_outdated_edition_that_came_late_is_passed_over(rig, etcd):
    address = rig.new_address()
    server = rig.serve(address, etcd.flag, "--nodes=1", LONG_HEARTBEAT)
    with connect(address) as client:
        client.store.set("key", "kept")
    server.send(signal.SIGTERM)
    server.wait()
    etcd.control("put", f"/muster/store/{0:016x}/{3:016x}", value=b"\1\0late")
    rig.serve(address, etcd.flag, "--nodes=1", LONG_HEARTBEAT)
    with connect(address) as client:
        assert client.store.get("key") == b"kept"


def test_an_answer_that_only_waits_for_etcd_is_not_withdrawn(rig, etcd):
    address = rig.new_address()
    rig.serve(address, etcd.flag, "--lease=1h", "--nodes=1", LONG_HEARTBEAT)
    with connect(address) as client:
        client.store.set("old", "1")
        for member in etcd.members:
            member.send(signal.SIGSTOP)
        writer = threading.Thread(target=lambda: client.store.set("new", "1"))
        writer.start()
        rig.await_status(address, lambda status: status["store"]["keys"] == 2)
        with pytest.raises(TimeoutError, match="did not answer"):
            client.store.get("old", timeout=0.01)
        for member in etcd.members:
            member.send(signal.SIGCONT)
        writer.join()


def test_a_single_attempt_finds_the_leader(rig, etcd):
    council = Council(rig, etcd, "--nodes=1", "--recoverable", lease="1h")
    council.leader()
    for _ in range(30):
        with connect(council.addresses, init_timeout=0) as client:
            count = client.store.add("count", 1)
    assert count == 30


def test_a_full_etcd_is_named_with_its_remedy(rig):
    etcd = Etcd(rig.stack, rig.folder, 1, flags=["--quota-backend-bytes=1000000"])
    address = rig.new_address()
    server = rig.serve(address, etcd.flag, "--lease=2s", "--nodes=1", LONG_HEARTBEAT)
    script = "import muster\nstore = muster.init().store\nwhile True: store.add(60000 * 'k', 1)"
    rig.by_hand(address, 0, 1, sys.executable, "-c", script)
    assert "--auto-compaction-retention" in server.await_log("no longer leading")
    server.await_log("standing by", len(server.err) - 1)
