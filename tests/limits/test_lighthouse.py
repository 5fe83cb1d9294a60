"""The limits of docs/torchft.md, at `muster lighthouse`."""

import gzip

import pytest
from capped import KIB, MIB, ROOM, zeros
from raw_grpc import FINE, INVALID_ARGUMENT, Connection, field
from raw_session import assert_over

HEARTBEAT = "/torchft.LighthouseService/Heartbeat"
QUORUM = "/torchft.LighthouseService/Quorum"


def test_an_id_and_a_request(rig):
    server = rig.lighthouse()
    connection = Connection(server)
    with server.refusing("Lighthouse: an id of 1 KiB + 1"):
        assert_over(connection.ask(HEARTBEAT, field(1, b"r" * 1025)), "1 KiB", INVALID_ARGUMENT)
    with server.refusing("Lighthouse: a request of 4 MiB + 1"):
        assert_over(connection.ask(QUORUM, zeros(4 * MIB + 1)), str(4 * MIB))
    packed = gzip.compress(bytes(4 * MIB + 1))
    with server.refusing("Lighthouse: the same in gzip"):
        call = connection.call(QUORUM, grpc_encoding="gzip")
        assert_over(call.send(packed, compressed=True, end=True).outcome(), "4 MiB")
    assert connection.ask(HEARTBEAT, field(1, b"r" * KIB)) == FINE


def test_the_waiting_calls_of_a_replica(rig):
    server = rig.lighthouse()
    connection = Connection(server)
    with server.refusing("Lighthouse: 65 waiting calls of a replica"):
        for _ in range(65):
            connection.call(QUORUM).send(field(1, field(1, b"r")), end=True)
        assert_over(connection.first_outcome(), "64 calls")
    assert connection.ask(HEARTBEAT, field(1, b"r")) == FINE
    assert sum(not call.ended for call in connection.calls.values()) == 64


@pytest.mark.heavy
def test_the_bytes_of_the_waiting_requests(rig):
    server = rig.lighthouse(room=256 * MIB + 2 * ROOM)
    connection, data = Connection(server), field(7, bytes(MIB - 3))

    def request(number):
        connection.call(QUORUM).send(field(1, field(1, b"%3d" % number) + data), end=True)

    for number in range(256):
        request(number)
        assert connection.ask(HEARTBEAT, field(1, b"r")) == FINE
    with server.refusing("Lighthouse: one more request, when 256 MiB wait"):
        request(256)
        assert_over(connection.first_outcome(), "256 MiB")
    assert connection.ask(HEARTBEAT, field(1, b"r")) == FINE


@pytest.mark.heavy
def test_the_number_of_replicas(rig):
    server = rig.lighthouse(room=128 * MIB)
    connection = Connection(server)
    for first in range(0, 2**17, 256):
        names = [field(1, b"%d" % number) for number in range(first, first + 256)]
        calls = [connection.call(HEARTBEAT).send(name, end=True) for name in names]
        assert [call.outcome() for call in calls] == [FINE] * 256
    with server.refusing("Lighthouse: one more than 131,072 replicas"):
        assert_over(connection.ask(HEARTBEAT, field(1, b"late")), "131072 replicas")
    assert connection.ask(HEARTBEAT, field(1, b"0")) == FINE
