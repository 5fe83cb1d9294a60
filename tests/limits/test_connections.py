"""The limits of docs/security.md on connections and on HTTP."""

import socket
from contextlib import suppress

import pytest
from capped import KIB, MIB, ROOM, STACK
from raw_grpc import MOST_STREAMS, Connection, field
from raw_stream import PREFACE

from watched import TIMEOUT, eventually

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


def dial(server, source="127.0.0.1"):
    connection = socket.create_connection(("127.0.0.1", server.port), TIMEOUT, (source, 0))
    return server.rig.stack.enter_context(connection)


def ask(connection, request):
    """The start of the answer, which is empty if the server hangs up."""
    with suppress(ConnectionError):
        connection.sendall(request)
    with suppress(ConnectionError):
        return connection.recv(4096)
    return b""


def is_served(connection):
    return ask(connection, HEALTH).startswith(b"HTTP/1.1 200")


def await_close(connection):
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


def test_a_long_http_request(rig):
    server = rig.serve()
    post = b"POST /drain?rank=0 HTTP/1.1\r\nHost: localhost\r\n"
    chunk = b"400\r\n" + bytes(KIB) + b"\r\n"
    for what, request, answer in [
        ("a path of 32 KiB", b"GET /" + b"a" * 32 * KIB + b" HTTP/1.1\r\n\r\n", b"431"),
        ("a header of 32 KiB", post + b"A: " + b"a" * 32 * KIB + b"\r\n\r\n", b"431"),
        ("a body of 64 KiB + 1, announced", post + b"Content-Length: 65537\r\n\r\n", b"413"),
        ("a body of 2^62 bytes, announced", post + b"Content-Length: %d\r\n\r\n" % 2**62, b"413"),
        (
            "a body of 65 KiB, in chunks",
            post + b"Transfer-Encoding: chunked\r\n\r\n" + chunk * 65 + b"0\r\n\r\n",
            b"413",
        ),
    ]:
        with server.refusing(f"HTTP: {what}"):
            assert ask(dial(server), request)[9:12] == answer, what
    longest = HEALTH[:-2] + b"Content-Length: 65536\r\n\r\n" + bytes(64 * KIB)
    connection = dial(server)
    assert [ask(connection, longest)[9:12] for _ in range(2)] == [b"200"] * 2


@pytest.mark.parametrize(("most", "whence"), [(32, "one address"), (256, "all addresses")])
def test_http_connections(rig, most, whence):
    server = rig.serve(room=most * (STACK + 256 * KIB) + ROOM)
    held = [dial(server, f"127.0.0.{1 + number // 32}") for number in range(most)]
    assert all(map(is_served, held))
    source = "127.0.0.1" if most == 32 else "127.0.0.99"
    with server.refusing(f"HTTP: one more than {most} connections from {whence}"):
        assert not is_served(dial(server, source))
    assert is_served(held[0])
    assert server.status()["members"] == []
    held[0].close()
    eventually(lambda: is_served(dial(server, source)), "there is room again")


def test_connections_beyond_the_open_files(rig):
    server = rig.serve(limits=["--nofile=64"])
    held = []
    with server.refusing("Connections: more than the open files allow"), suppress(ConnectionError):
        while len(held) <= 64 - 16:
            held.append(Connection(server))
    assert 0 < len(held) < 64 - 16
    server.program.await_log("raise its limit with ulimit -n")
    assert held[0].ask("/grpc.health.v1.Health/Check", b"") == (0, "")


def test_grpc_clients_are_told_how_many_calls_they_may_make(rig):
    assert Connection(rig.serve()).settings[MOST_STREAMS] == 16_384


@pytest.mark.heavy
def test_the_calls_of_a_grpc_connection(rig):
    server = rig.serve(room=384 * MIB)
    connection, get = Connection(server), "/tensorflow.CoordinationService/GetKeyValue"
    for _ in range(16_384 // 256):  # In turns, or both ends would wait to write.
        for _ in range(256):
            connection.call(get).send(field(1, b"absent"), end=True)
        assert Connection(server).ask("/grpc.health.v1.Health/Check", b"") == (0, "")
    with (
        server.refusing("gRPC: one more than 16,384 calls of a connection"),
        suppress(ConnectionError),
    ):
        assert connection.call(get).outcome()[0] is None
    assert server.status()["members"] == []


@pytest.mark.heavy
def test_silent_connections_are_closed(rig):
    server = rig.serve(room=4 * ROOM, heartbeat_timeout="5s")
    silent = [dial(server) for _ in range(300)]
    silent[0].sendall(PREFACE)
    http, idle = dial(server), Connection(server)
    assert is_served(http)
    await_close(http)
    with pytest.raises(ConnectionError):
        while True:
            idle.read_frame()
    for connection in silent:
        await_close(connection)
    assert server.status()["members"] == []
