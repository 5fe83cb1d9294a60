"""The size of one message: as sent, as announced, and as it would be once unpacked."""

import gzip
import struct
import zlib

import pytest
from capped import KIB, MIB, ROOM, zeros
from raw_grpc import (
    FAILED_PRECONDITION,
    FINE,
    INVALID_ARGUMENT,
    NOT_FOUND,
    OK,
    UNAUTHENTICATED,
    Connection,
    field,
    field_head,
    fixed64,
    prefix,
)
from raw_session import SESSION, SET, Session, assert_over, key, value
from raw_stream import END, OPEN, OTHER_RELEASE, PACKED, RELEASE, Stream, header

PARTICIPATE = "/muster.v1.Coordinator/Participate"
SUPERVISE = "/muster.v1.Agents/Supervise"
DRAIN = "/muster.v1.Coordination/Operate"
INSERT = "/tensorflow.CoordinationService/InsertKeyValue"
TRY_GET = "/tensorflow.CoordinationService/TryGetKeyValue"
HEARTBEAT = "/torchft.LighthouseService/Heartbeat"

OWN_LIMITS = {
    "a replica": (PARTICIPATE, 64 * KIB, "64 KiB"),
    "a host": (SUPERVISE, 64 * KIB, "64 KiB"),
    "the store": (SESSION, 288 * MIB, "288 MiB"),
    "a drain": (DRAIN, 64 * KIB, "64 KiB"),
}
LIMITS = {
    "JAX, without a value": (TRY_GET, 16 * MIB, "16 MiB"),
    "JAX, with a value": (INSERT, 272 * MIB, str(272 * MIB)),
    "torchft": (HEARTBEAT, 4 * MIB, "4 MiB"),
}
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress}


def assert_unchanged(server):
    status = server.status()
    assert (status["store"]["keys"], status["members"]) == (0, [])
    assert Connection(server).ask(HEARTBEAT, field(1, b"replica")) == FINE


@pytest.mark.parametrize("whose", LIMITS)
def test_one_byte_too_many(rig, whose):
    path, most, named = LIMITS[whose]
    server = rig.serve(room=most * 3 // 2 + 2 * ROOM)
    with server.refusing(f"gRPC: a message of {whose}, 1 byte over {most // KIB:,} KiB"):
        assert_over(Connection(server).ask(path, zeros(most + 1)), named)
    assert_unchanged(server)


@pytest.mark.parametrize("whose", OWN_LIMITS)
def test_one_byte_too_many_on_a_stream(rig, whose):
    method, most, named = OWN_LIMITS[whose]
    server = rig.serve()
    with server.refusing(f"Stream: a message of {whose}, 1 byte over {most // KIB:,} KiB"):
        assert_over(Stream(server, method).send(zeros(most + 1)).outcome(), named)
    packed = zlib.compress(bytes(min(most + 1, MIB)))
    with server.refusing(f"Stream: a message of {whose}, 1 byte too long once unpacked"):
        stream = Stream(server, method).write(header(most + 1, PACKED, len(packed)), packed)
        assert_over(stream.outcome(), named)
    assert_unchanged(server)


def test_an_announced_length_takes_no_memory(rig):
    server = rig.serve()
    connection = Connection(server)
    with server.refusing("gRPC: 4 GiB announced to each method, and not sent"):
        calls = [connection.call(path) for path, _, _ in LIMITS.values()]
        for call in calls:
            call.write(prefix(2**32 - 1), bytes(KIB), end=True)
        codes = [call.outcome()[0] for call in calls]
    assert codes == [INVALID_ARGUMENT] * 3
    with server.refusing("Stream: the longest message announced to each method, and not sent"):
        for method, most, _ in OWN_LIMITS.values():
            stream = Stream(server, method).write(header(most), field(1, 1))
            assert stream.hang_up().outcome() == FINE  # The client has just left.
    assert_unchanged(server)


@pytest.mark.parametrize("release", ["9.9.9", ""])
def test_a_client_of_another_release_is_refused_unread(rig, release):
    server = rig.serve()
    others = ("Probe", "Status", "Lead", "OpenXlaRuntime")
    paths = [PARTICIPATE, SUPERVISE, DRAIN, SESSION]
    for path in paths + [f"/muster.v1.Coordination/{name}" for name in others]:
        stream = Stream(server, path, release)
        stream.outcome()
        assert (stream.messages, stream.last) == ([], (OTHER_RELEASE, RELEASE.encode()))
    assert_unchanged(server)


def test_a_release_that_calls_by_grpc_is_told_why_it_cannot(rig):
    server = rig.serve()
    for path in (PARTICIPATE, SUPERVISE, DRAIN, SESSION, "/muster.v1.Coordination/Probe"):
        assert_over(Connection(server).call(path).outcome(), "same release", FAILED_PRECONDITION)
    # JAX and torchft know nothing of Muster's releases.
    for path, expected in ((TRY_GET, NOT_FOUND), (HEARTBEAT, OK)):
        assert Connection(server).ask(path, field(1, b"replica"))[0] == expected
    assert_unchanged(server)


def test_a_strangers_message_is_not_taken_in(rig):
    rig.variables["MUSTER_TOKEN"] = "secret"
    server = rig.serve()
    connection = Connection(server)
    with server.refusing("4 GiB sent to each method, without the token"):
        for method, _, _ in OWN_LIMITS.values():
            outcome = Stream(server, method, key="").send(zeros(2**32 - 1)).outcome()
            assert_over(outcome, "token", UNAUTHENTICATED)
        outcomes = [connection.ask(path, zeros(2**32 - 1)) for path, _, _ in LIMITS.values()]
    assert all("--allow" in message for _, message in outcomes), outcomes
    assert server.status()["members"] == []


def send_packed(server, path, message, encoding):
    call = Connection(server).call(path, grpc_encoding=encoding)
    return call.send(message, compressed=True, end=True).outcome()


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_message_is_not_unpacked_beyond_the_limit(rig, encoding):
    server = rig.serve()
    for whose, (path, most, _) in LIMITS.items():
        packed = PACKERS[encoding](zeros(most + 1))
        with server.refusing(f"gRPC: a message of {whose}, 1 byte too long in {encoding}"):
            outcome = send_packed(server, path, packed, encoding)
        assert_over(outcome, f"{most // MIB} MiB" if most > MIB else "64 KiB")
    assert_unchanged(server)


@pytest.mark.parametrize("encoding", PACKERS)
def test_damaged_packing_is_refused(rig, encoding):
    server = rig.serve()
    packed = PACKERS[encoding](bytes(50 * KIB))
    understated = packed[:-4] + struct.pack("<I", 1000)
    overstated = PACKERS[encoding](b"")[:-4] + struct.pack("<I", 50 * KIB)
    for path, _, _ in LIMITS.values():
        for message in (understated, overstated, packed[:3], packed + bytes(4)):
            outcome = send_packed(server, path, message, encoding)
            assert_over(outcome, "compression is damaged", INVALID_ARGUMENT)
    assert_unchanged(server)


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_message_within_the_limit_is_unpacked(rig, encoding):
    server, pack = rig.serve(), PACKERS[encoding]
    request = pack(field(1, field(1, b"jax") + field(2, bytes(MIB))))
    assert send_packed(server, INSERT, request, encoding) == FINE
    assert server.status()["store"]["keys"] == 1


def test_a_packed_message_on_a_stream_is_unpacked(rig):
    server = rig.serve()
    session = Session(server)
    call = b"".join([session.head(), SET, key(b"native"), *value(bytes(MIB))])
    for piece in map(zlib.compress, (call[:MIB], call[MIB:])):
        session.stream.write(header(len(call), PACKED, len(piece)), piece)
    assert session.answer() == FINE
    assert server.status()["store"]["keys"] == 1


def test_a_frame_that_is_malformed_is_refused(rig):
    server = rig.serve()
    packed, piece = zlib.compress(bytes(KIB)), zlib.compress(bytes(MIB))
    for frames, why in [
        (header(0, kind=0), "malformed"),
        (header(0, kind=END + 1), "malformed"),
        (header(1, length=2), "malformed"),
        (header(KIB, PACKED, 2**32 - 1), "malformed"),
        (header(MIB + 1, PACKED, len(piece)) + piece + header(1), "malformed"),
        (header(0, OPEN), "out of place"),
        (header(KIB - 1, PACKED, len(packed)) + packed, "damaged"),
        (header(KIB + 1, PACKED, len(packed)) + packed, "damaged"),
        (header(KIB, PACKED, len(packed) + 1) + packed + b"x", "damaged"),
    ]:
        assert_over(Stream(server, SESSION).write(frames).outcome(), why, INVALID_ARGUMENT)
    assert_over(Stream(server, "x" * 8 * KIB).outcome(), "8 KiB")
    assert_unchanged(server)


def test_a_value_of_jax(rig):
    server = rig.serve(room=2 * 256 * MIB + 4 * ROOM)  # As gRPC took it in, and unpacked.
    size = 256 * MIB + 1
    entry = field(1, b"k") + field_head(2, size)
    with server.refusing("JAX: a value of 256 MiB + 1"):
        outcome = Connection(server).ask(
            INSERT, field_head(1, len(entry) + size), entry, zeros(size)
        )
    assert_over(outcome, "256 MiB")
    packed = gzip.compress(field_head(1, len(entry) + size) + entry + bytes(size))
    with server.refusing("JAX: the same in gzip"):
        assert_over(send_packed(server, INSERT, packed, "gzip"), "256 MiB")
    assert_unchanged(server)


def test_a_key_of_jax(rig):
    server = rig.serve()
    with server.refusing("JAX: a key of 64 KiB + 1"):
        assert_over(
            Connection(server).ask(INSERT, field(1, field(1, bytes(64 * KIB + 1)))), "64 KiB"
        )
    assert_unchanged(server)


def registration(rank, world_size):
    return field(1, field(1, rank) + fixed64(2, 1) + field(4, world_size))


@pytest.mark.parametrize(
    ("what", "path", "message"),
    [
        ("a replica of a job of 2^20 + 1", PARTICIPATE, registration(0, 2**20 + 1)),
        ("a replica of a job of 2^31 - 1", PARTICIPATE, registration(0, 2**31 - 1)),
        (
            "a host of 1,025 workers",
            SUPERVISE,
            field(1, fixed64(3, 1) + field(6, 1025) + field(7, 1)),
        ),
    ],
    ids=["ranks", "absurd-ranks", "workers"],
)
def test_a_job_that_is_too_large(rig, what, path, message):
    server = rig.serve()
    with server.refusing(f"Stream: {what}"):
        stream = Stream(server, path).send(message)
        stream.outcome()
    assert b"world size" in stream.messages[-1] or b"out of range" in stream.messages[-1]
    assert_unchanged(server)


def test_a_replica_that_reads_nothing(rig):
    server = rig.serve()
    heartbeats = (header(2) + field(2, b"")) * 1000
    with server.refusing("Stream: a replica that leaves 1,025 messages unread"):
        stream = Stream(server, PARTICIPATE).send(registration(0, 2))
        with pytest.raises(ConnectionError):
            for _ in range(10_000):  # The kernel holds some megabytes of the answers.
                stream.socket.sendall(heartbeats)
    assert not any(member["connected"] for member in server.status()["members"])
