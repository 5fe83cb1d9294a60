"""muster.torchft by itself, and the Lighthouse's command and pages."""

import http.client
import re
import signal
import socket
import sys
import time
from datetime import timedelta
from urllib.parse import quote

import numpy as np
import pytest

from muster import torchft

LONG = timedelta(minutes=10)
ODD_ID = "<script>\"a'/b&\n\x1b[2J"


def port_of(address):
    return int(address.rpartition(":")[2])


def fetch(port, method, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=200)
    connection.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    with connection.getresponse() as response:
        result = response.status, response.read().decode()
    connection.close()
    return result


@pytest.fixture
def port():
    with torchft.LighthouseServer("127.0.0.1:0", 1) as server:
        yield port_of(server.address())


@pytest.fixture
def rank(port):
    with torchft.ManagerServer(
        "a", f"http://127.0.0.1:{port}", "127.0.0.1", "127.0.0.1:0", "s:1", 1, LONG, LONG
    ) as manager:
        yield torchft.ManagerClient(manager.address(), LONG)


def test_both_generations_of_arguments_and_attributes_work(rank):
    results = [
        rank._quorum(0, 3, "m", False, LONG),
        rank._quorum(rank=0, step=3, checkpoint_metadata="m", shrink_only=False, timeout=LONG),
        rank._quorum(0, 3, "m", np.False_, np.False_, 0, LONG),
    ]
    assert results == [results[0]] * 3
    result = results[0]
    assert (result.max_step, result.store_address, result.replica_ids) == (3, "s:1", ["a"])
    assert (result.max_rank, result.recover_src_rank, result.recover_dst_ranks) == (0, None, [])
    result.recover_src_rank = 4
    assert result.recover_src_replica_rank == 4

    assert rank._checkpoint_metadata(0, LONG) == "m"
    assert rank.should_commit(rank=0, step=3, should_commit=True, timeout=LONG)
    assert not rank.should_commit(0, 3, False, LONG)
    with pytest.raises(TypeError, match="timeout"):
        rank._quorum(0, 3, "m", False)
    with pytest.raises(TypeError, match="bool"):
        rank.should_commit(0, 3, "no", LONG)
    with pytest.raises(TypeError, match="group_rank"):
        rank.should_commit(step=3, should_commit=True, timeout=LONG)


def test_a_rank_gets_back_the_handles_for_its_process_group(rank):
    assert rank._quorum(0, 3, "m", False, True, 0, LONG).reconfigure_handles == [""]
    assert rank._quorum(0, 3, "m", False, True, 0, LONG, "h").reconfigure_handles == ["h"]
    result = rank._quorum(0, 3, "m", False, timeout=LONG, reconfigure_handle="\u00e9")
    assert result.reconfigure_handles == ["\u00e9"]


def test_the_page_shows_a_replicas_name_as_text(port):
    assert "No quorum yet" in fetch(port, "GET", "/")[1]
    client = torchft.LighthouseClient(f"127.0.0.1:{port}", LONG)
    quorum = client.quorum(ODD_ID, LONG, address="<b>", step=7)
    for path in ("/", "/status?x", f"/replica/{quote(ODD_ID, safe='')}/kill"):
        status, page = fetch(port, "GET", path)
        assert status == 200
        assert "&lt;script&gt;&quot;a&#39;/b&amp;\\x0a\\x1b[2J" in page
        assert "<script" not in page
    assert f"Quorum {quorum.quorum_id}" in fetch(port, "GET", "/status")[1]
    assert fetch(port, "GET", "/other")[0] == 404
    assert fetch(port, "POST", "/status")[0] == 405


def test_a_slow_or_silent_visitor_holds_up_nobody(port):
    with socket.create_connection(("127.0.0.1", port)) as slow:
        slow.sendall(b"G")
        assert fetch(port, "GET", "/")[0] == 200
        slow.sendall(b"ET /status HTTP/1.0\r\n\r\n")
        assert b" 200 " in slow.recv(100)


MANAGER = """
    from muster import torchft
    server = torchft.ManagerServer(*sys.argv[1:], "127.0.0.1", "127.0.0.1:0", "", 1, 0.1, 600)
    print(torchft.ManagerClient(server.address(), 600)._quorum(0, 0, "", False, timeout=600).heal)
    input()
"""


@pytest.mark.parametrize(
    "command", [["lighthouse", "--min_replicas=1"], ["serve", "--allow=127.0.0.1"]]
)
def test_only_the_page_key_kills_a_replica_and_never_across_sites(start, build, python, command):
    server = start(build / "bin/muster", *command, "--bind", "127.0.0.1:0", MUSTER_TOKEN="secret")
    port = port_of(server.stderr.readline())
    manager = python(MANAGER, ODD_ID, f"127.0.0.1:{port}")
    assert manager.line() == "False"

    path = f"/replica/{quote(ODD_ID, safe='')}/kill"
    key = start(build / "bin/muster", "dashboard", "--key", MUSTER_TOKEN="secret").output().strip()
    shown = {"Authorization": f"bearer {key}"}
    for headers in (
        {"Origin": "http://a.invalid"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ):
        assert fetch(port, "POST", path, **shown, **headers)[0] == 403
    for headers in ({}, {"Authorization": "Bearer secret"}):
        assert fetch(port, "POST", path, **headers)[0] == 401
    assert fetch(port, "POST", "/replica/b/kill", Origin=f"http://127.0.0.1:{port}", **shown) == (
        500,
        "Something went wrong: failed to find replica\n",
    )
    assert manager.poll() is None

    assert fetch(port, "POST", path, Host="elsewhere.invalid", **shown)[0] == 200
    assert manager.wait(200) == 1


def test_a_pause_of_the_lighthouse_is_nobodys_silence(start, build):
    flags = ["--min_replicas=1", "--heartbeat_timeout_ms=3000", "--bind=127.0.0.1:0"]
    server = start(build / "bin/muster", "lighthouse", *flags)
    client = torchft.LighthouseClient(f"127.0.0.1:{port_of(server.stderr.readline())}", LONG)
    client.heartbeat("other")
    server.send_signal(signal.SIGSTOP)
    time.sleep(3.1)  # The fault itself.
    server.send_signal(signal.SIGCONT)
    with pytest.raises(TimeoutError):
        client.quorum("first", 0.2)


def test_the_command_takes_torchfts_flags_and_warns_that_it_is_open(start):
    flags = "--min_replicas 2 --join_timeout_ms 1 --quorum_tick_ms=5 --heartbeat_timeout_ms 9"
    main = [sys.executable, "-c", "import muster.torchft; muster.torchft.lighthouse_main()"]
    server = start(*main, *flags.split(), "--bind", "0.0.0.0:0")
    assert "is open" in server.stderr.readline()
    assert re.search(r"listening on http://\S+:\d+$", server.stderr.readline())
    server.send_signal(signal.SIGINT)
    assert server.finish()[0] == 0

    assert "[::]:29510" in start(*main, "--help").output()
    for arguments, text in [([], "--min_replicas"), (["--min_replicas=1", "--bind=x"], "bind")]:
        status, _, err = start(*main, *arguments).finish()
        assert status == 2
        assert text in err
