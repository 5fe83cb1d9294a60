"""Every mix of torchft's and Muster's servers and clients. Run by test_torchft.py."""

import subprocess
import sys
import time
import urllib.request
from datetime import timedelta

import pytest
import torchft
import torchft._torchft as theirs

from muster import torchft as ours

LONG = timedelta(minutes=3)
SHORT = timedelta(milliseconds=50)
HAS_HANDLES = hasattr(theirs.QuorumResult, "reconfigure_handles")  # Release 0.2.0 has none.


def handle(text):
    return [text] if HAS_HANDLES else []


def timing_out(client):
    # Now and then gRPC's own timer is the first in our servers, and their client shows its words.
    other = "|status: DeadlineExceeded" if client is theirs else ""
    return pytest.raises(TimeoutError, match=f"status: Cancelled, message.*Timeout expired{other}")


def ask_again_if_reset(caller, timeout):
    """Now and then gRPC resets a call to our servers whose time runs out as it arrives."""
    try:
        caller.quorum("a", timeout)
    except RuntimeError as error:
        if "h2 protocol error" not in str(error):
            raise
        caller.quorum("a", timeout)


def either(name):
    return pytest.mark.parametrize(name, [theirs, ours], ids=[f"their {name}", f"our {name}"])


def start_manager(module, name, lighthouse, ranks, retries=0):
    return module.ManagerServer(
        name, lighthouse, "localhost", "[::]:0", f"{name}:1", ranks, SHORT, LONG, retries
    )


@either("lighthouse")
@either("client")
def test_the_lighthouse(lighthouse, client, at_once):
    server = lighthouse.LighthouseServer("[::]:0", 2, heartbeat_timeout_ms=600_000)
    caller = client.LighthouseClient(server.address(), LONG)
    assert caller.heartbeat("b") is None
    requests = [("b", LONG, "m:1", "s:1", 2**40, 8, True, {"k": [1, "\u00e9"]}), ("a", LONG)]
    for quorum in at_once(lambda request: caller.quorum(*request), requests):
        fields = (
            "replica_id",
            "address",
            "store_address",
            "step",
            "world_size",
            "shrink_only",
            "data",
        )
        assert [tuple(getattr(each, name) for name in fields) for each in quorum.participants] == [
            ("a", "", "", 0, 0, False, None),
            ("b", *requests[0][2:]),
        ]
        assert abs(quorum.created.seconds - time.time()) < 600

    for timeout in (timedelta(0), timedelta(milliseconds=10), SHORT):
        with timing_out(client):
            ask_again_if_reset(caller, timeout)
    with pytest.raises(RuntimeError, match="status: Unimplemented"):
        client.ManagerClient(server.address(), LONG).should_commit(0, 0, True, LONG)


@either("client")
def test_bad_arguments_raise_alike(client):
    server = client.LighthouseServer("127.0.0.1:0", 1)
    caller = client.LighthouseClient(server.address(), LONG)
    for kind, call in [
        (ValueError, lambda: caller.quorum("a", -LONG)),
        (TypeError, lambda: caller.quorum("a", LONG, data=[1])),
        (RuntimeError, lambda: caller.quorum("a", LONG, data={"a": object()})),
        (RuntimeError, lambda: client.LighthouseServer("nonsense", 1)),
        (
            RuntimeError,
            lambda: client.LighthouseServer(
                server.address().replace("http://localhost", "127.0.0.1"), 1
            ),
        ),
        (RuntimeError, lambda: client.LighthouseClient("http://127.0.0.1:1", SHORT)),
        (RuntimeError, lambda: client.ManagerClient("http://127.0.0.1:1", SHORT)),
    ]:
        with pytest.raises(kind):
            call()


@either("lighthouse")
@either("manager")
@either("client")
def test_two_replicas_of_two_ranks(lighthouse, manager, client, at_once):
    server = lighthouse.LighthouseServer("[::]:0", 2)
    managers = {name: start_manager(manager, name, server.address(), 2) for name in "ab"}
    callers = {name: client.ManagerClient(each.address(), LONG) for name, each in managers.items()}
    with pytest.raises(RuntimeError, match='status: InvalidArgument, message: "rank not found"'):
        callers["a"]._checkpoint_metadata(0, LONG)

    def ask(place):
        name, rank = place
        return callers[name]._quorum(
            rank,
            7 if name == "a" else 0,
            f"{name}{rank}",
            False,
            True,
            0,
            LONG,
            *handle(f"{rank}@{name}"),
        )

    a0, a1, b0, b1 = at_once(ask, [(name, rank) for name in "ab" for rank in range(2)])
    for ahead, behind in [(a0, b0), (a1, b1)]:
        assert (ahead.heal, ahead.max_replica_rank, ahead.recover_dst_replica_ranks) == (
            False,
            0,
            [1],
        )
        assert (behind.heal, behind.max_replica_rank, behind.recover_src_replica_rank) == (
            True,
            None,
            0,
        )
        assert (ahead.recover_src_replica_rank, behind.replica_rank) == (None, 1)
        assert (behind.max_step, behind.max_world_size, behind.replica_world_size) == (7, 1, 2)
        assert (behind.store_address, behind.replica_ids) == ("a:1", ["a", "b"])
        assert behind.quorum_id == a0.quorum_id
    if HAS_HANDLES:
        assert a0.reconfigure_handles == b0.reconfigure_handles == ["0@a", "0@b"]
        assert a1.reconfigure_handles == b1.reconfigure_handles == ["1@a", "1@b"]
    source = client.ManagerClient(b1.recover_src_manager_address, LONG)
    assert source._checkpoint_metadata(1, LONG) == "a1"

    for votes in ([True, True], [True, False]):
        verdicts = at_once(
            lambda vote: callers["a"].should_commit(*vote, LONG),
            [(r, 7, votes[r]) for r in range(2)],
        )
        assert verdicts == [all(votes)] * 2
    with timing_out(client):
        callers["a"].should_commit(0, 8, True, SHORT)
    with timing_out(client):
        at_once(ask_briefly(callers["b"]), range(2))


def ask_briefly(caller):
    return lambda rank: caller._quorum(rank, 8, "", False, True, 0, SHORT, *handle(""))


THEIR_MANAGER = """
import sys, importlib.util
from datetime import timedelta
spec = importlib.util.spec_from_file_location("_torchft", sys.argv[1])
native = importlib.util.module_from_spec(spec)
long = timedelta(minutes=3)
beat = timedelta(milliseconds=100)
server = native.ManagerServer("victim", sys.argv[2], "localhost", "[::]:0", "", 1, beat, long, 0)
client = native.ManagerClient(server.address(), long)
print(client._quorum(0, 0, "", False, True, 0, long, *sys.argv[3:]).replica_ids, flush=True)
input()
"""


@pytest.mark.parametrize("how", ["SIGKILL", "the kill route"])
def test_our_lighthouse_sees_the_death_of_their_manager_at_once(how):
    server = ours.LighthouseServer(
        "[::]:0", 1, join_timeout_ms=600_000, heartbeat_timeout_ms=600_000
    )
    command = [sys.executable, "-c", THEIR_MANAGER, theirs.__file__, server.address(), *handle("h")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
        assert victim.stdout.readline() == b"['victim']\n"
        if how == "SIGKILL":
            victim.kill()
        else:
            command = [sys.executable, "-m", "muster", "dashboard", "--key"]
            shown = {"Authorization": f"Bearer {subprocess.check_output(command).decode().strip()}"}
            url = f"{server.address()}/replica/victim/kill"
            urllib.request.urlopen(urllib.request.Request(url, b"", shown)).close()
            assert victim.wait() == 1
        quorum = theirs.LighthouseClient(server.address(), LONG).quorum("survivor", LONG)
    assert len(quorum.participants) == 1


def test_install_takes_effect_although_torchft_was_imported():
    ours.install()
    ours.install()
    assert torchft.manager.ManagerServer is ours.ManagerServer
    assert torchft._torchft is sys.modules["torchft._torchft"] is ours
