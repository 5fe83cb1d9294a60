"""A coordinator that is killed, and started again from its directory."""

import random
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest

import muster
from rig import FIXTURES, LONG_HEARTBEAT, await_members, check_stored_job, connect, kill_worker
from watched import eventually


def test_its_death_costs_no_step_and_it_then_mends_the_next_failure(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    first, second = rig.hosts(2, address)
    before = await_members(first, 4)["step"]
    server.kill()
    first.await_record(lambda record: record["step"] > before + 10)
    rig.serve(address, *flags)
    status = rig.await_status(address, lambda status: len(status["hosts"]) == 2)
    assert status["quorum"] == 1
    assert not first.records("redo") + second.records("redo")

    kill_worker(second, 4, rank=2)
    assert rig.finish(first, second) == [0, 1, 2, 3]


def test_muster_run_learns_of_a_finish_that_came_before_it_had_reconnected(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    (host,) = rig.hosts(1, address, workers=1)
    worker = Path(f"/proc/{await_members(host, 1)['pid']}/stat")
    rig.await_status(address, lambda status: status["step"] > 0)
    host.send(signal.SIGSTOP)
    server.kill()
    server = rig.serve(address, *flags)
    (rig.folder / "hurry").touch()
    eventually(lambda: ") Z " in worker.read_text(), "the worker has exited")
    server.send(signal.SIGSTOP)
    host.send(signal.SIGCONT)
    eventually(lambda: not worker.exists(), "its exit has been seen")
    server.send(signal.SIGCONT)
    assert rig.finish(host) == [0]
    assert "the job finished 4000 steps" in host.log


@pytest.mark.parametrize("supervised", [True, False])
def test_a_worker_that_dies_while_it_is_away_is_not_waited_for(rig, supervised):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT, "--join-timeout=10m")
    server = rig.serve(address, *flags)
    if supervised:
        programs = rig.hosts(3, address, workers=1)
    else:
        programs = [rig.by_hand(address, rank, 3) for rank in range(3)]
    victim = await_members(programs[2], 3)["pid"]
    server.kill()
    rig.start("kill", "-KILL", victim).wait()
    rig.serve(address, *flags)
    rig.await_status(address, lambda status: status["quorum"] > 1)
    assert rig.finish(*programs[:2]) == [0, 1]


def test_each_write_and_barrier_counts_once_however_it_is_killed(rig, at_once):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", "--nodes=3", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    clients = at_once(lambda node: connect(address, node), range(3))
    sums, enough = [], threading.Event()

    def work(node):
        store, rounds = clients[node].store, 0
        while store.try_get("last") != str(rounds).encode():
            rounds += 1
            sums.append(store.add("count", 1))
            assert store.compare_and_set(f"own/{node}", None, b"x" * 30000)[0]
            store.delete("own/" + str(node))
            if node == 0 and enough.is_set() and not store.try_get("last"):
                store.set("last", str(rounds + 1))
            clients[node].barrier("round", timeout=100)
        clients[node].shutdown()

    def strike():
        nonlocal server
        moments = random.Random(8)
        for number in [signal.SIGKILL] * 7 + [signal.SIGTERM]:
            due = len(sums) + moments.randrange(1, 60)
            eventually(lambda due=due: len(sums) >= due, "the clients are at work")
            server.send(number)
            server.wait()
            server = rig.serve(address, *flags)
        enough.set()

    at_once(lambda node: strike() if node == 3 else work(node), range(4))
    assert sorted(sums) == list(range(1, len(sums) + 1))
    assert len(sums) % 3 == 0


def test_new_processes_find_the_keys_of_those_that_died_with_it(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", "--nodes=1", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    with connect(address) as client:
        client.store.set("a/b", b"\0kept")
    server.kill()
    rig.serve(address, *flags)
    with connect(address) as client:
        assert client.store.get("a/b") == b"\0kept"


def test_a_client_is_told_if_the_directory_was_lost(rig):
    address = rig.new_address()
    server = rig.serve(address, "--state-dir", rig.folder / "one", "--nodes=1", LONG_HEARTBEAT)
    client = connect(address, shutdown_on_destruction=False)
    server.kill()
    rig.serve(address, "--state-dir", rig.folder / "another", "--nodes=1", LONG_HEARTBEAT)
    with pytest.raises(muster.MusterError, match="has forgotten this job"):
        client.store.get("anything", timeout=100)


def test_a_full_disk_stops_it_before_the_write_is_answered(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", "--nodes=1", LONG_HEARTBEAT)
    limited = ("sh", "-c", 'trap "" XFSZ; ulimit -f 64; exec "$@"', "sh")
    server = rig.serve(address, *flags, on=limited)
    with connect(address) as client:
        writer = threading.Thread(target=lambda: client.store.add("k" * 60000, 1))
        writer.start()
        assert server.wait() == 1
        assert "cannot write" in server.log
        assert writer.is_alive()
        rig.serve(address, *flags).await_log("listening")
        writer.join()
        assert client.store.get("k" * 60000) == b"1"


def test_strangers_cannot_take_the_descriptors_that_its_files_need(rig):
    address = rig.new_address()
    limited = ("sh", "-c", 'ulimit -n 96; exec "$@"', "sh")
    server = rig.serve(address, "--state-dir", rig.folder / "state", LONG_HEARTBEAT, on=limited)
    workers = [rig.by_hand(address, rank, 2) for rank in range(2)]
    await_members(workers[0], 2)
    host, port = address.split(":")
    for _ in range(120):
        rig.stack.enter_context(socket.create_connection((host, port)))
    server.await_log("cannot take more connections")
    workers[1].kill()
    await_members(workers[0], 1)
    assert rig.finish(workers[0]) == [0]


def test_a_directory_of_format_1_opens_whole(rig):
    address = rig.new_address()
    shutil.copytree(FIXTURES / "directory-1", rig.folder / "state")
    rig.serve(address, "--state-dir", rig.folder / "state", "--recoverable", LONG_HEARTBEAT)
    check_stored_job(rig, address)


def test_a_stray_that_comes_first_after_a_restart_disturbs_nothing(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", "--nodes=1", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    script = "import muster, signal, os\nwith muster.init() as job:\n"
    script += "  os.kill(os.getpid(), signal.SIGSTOP); job.barrier('after')"
    member = rig.by_hand(address, 0, 1, sys.executable, "-c", script)
    eventually(lambda: ") T " in Path(f"/proc/{member.pid}/stat").read_text(), "it has stopped")
    server.kill()
    rig.serve(address, *flags)
    for node, count in ((7, 9), (0, 1)):
        with pytest.raises(muster.MusterError):
            connect(address, node, node_count=count, init_timeout=0)
    member.send(signal.SIGCONT)
    assert member.wait() == 0, member.log


def test_a_second_run_finds_nothing_of_the_first(rig):
    program = [sys.executable, "-c", "import muster; print(muster.init().store.add('runs', 1))"]
    for _ in range(2):
        flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
        (host,) = rig.hosts(1, rig.new_address(), *flags, program=program, workers=1)
        assert (host.wait(), host.out) == (0, ["1"])


def test_a_job_that_has_finished_is_said_to_have(rig):
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    assert rig.finish(*rig.hosts(1, rig.new_address(), *flags)) == [0, 1]
    (again,) = rig.hosts(1, rig.new_address(), *flags)
    # Its checkpoints went with the first run, so this one cannot give rank 0 the result.
    assert (again.wait(), "has already finished" in again.log) == (1, True)


def test_a_job_that_was_killed_whole_says_whom_it_waits_for_when_it_starts_again(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state")
    hosts = rig.hosts(2, address, *flags, LONG_HEARTBEAT, workers=1)
    await_members(hosts[0], 2)
    for host in hosts:
        host.kill()
    line = rig.hosts(2, address, *flags, workers=1)[0].await_log("--rollback-after")
    assert "warning: waiting for ranks 0, 1" in line
