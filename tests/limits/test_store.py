"""The coordinator enforces the limits of docs/coordination.md itself, whatever a client checks."""

import pytest
from capped import KIB, MIB, ROOM, zeros
from raw_grpc import FINE, INVALID_ARGUMENT, field
from raw_session import (
    BARRIER,
    GET,
    REGISTER,
    SET,
    TRY_GET,
    Session,
    assert_over,
    following,
    key,
    value,
)

BULK_ROOM = 128 * MIB  # A large message grows in steps, and malloc leaves gaps.


def assert_holds(server, keys):
    """And that it still takes one more."""
    assert server.status()["store"]["keys"] == keys
    assert Session(server, node=99).ask(SET, key(b"later"), *value(b"1")) == FINE


def registered(server, count):
    sessions = [Session(server, node) for node in range(count)]
    for session in sessions:
        session.post(REGISTER)
    assert [session.answer() for session in sessions] == [FINE] * count
    return sessions


def test_a_key_or_a_name(rig):
    server = rig.serve("--nodes=1")
    [session] = registered(server, 1)
    longest, long = key(b"k" * 64 * KIB), key(b"k" * (64 * KIB + 1))
    with server.refusing("Store: a key of 64 KiB + 1"):
        assert_over(session.ask(SET, key(b"a"), *value(b""), long, *value(b"")), "64 KiB")
    with server.refusing("Store: a barrier's name of 64 KiB + 1"):
        assert_over(session.ask(BARRIER, long), "64 KiB")
    assert_over(session.ask(GET, long), "64 KiB")
    assert session.ask(BARRIER, longest) == session.ask(SET, longest, *value(b"")) == FINE
    assert_holds(server, 1)


@pytest.mark.parametrize("place", ["in its call", "after its call"])
def test_a_value(rig, place):
    server = rig.serve()
    session, large = Session(server), zeros(256 * MIB + 1)
    with server.refusing(f"Store: a value of 256 MiB + 1, {place}"):
        if place == "in its call":
            session.post(SET, key(b"k"), *value(large))
        else:
            session.post(SET, key(b"k"), following(0))
            session.stream.send(large)
        assert_over(session.stream.outcome(), "256 MiB")
    assert_holds(server, 0)


def test_the_bytes_of_a_call(rig):
    server = rig.serve(room=136 * MIB + BULK_ROOM)
    session, half = Session(server), zeros(136 * MIB)
    with server.refusing("Store: a call of 272 MiB + 1"):
        session.post(SET, key(b""), following(0), key(b"k"), following(1))
        assert_over(session.stream.send(half).send(half).outcome(), "272 MiB")
    assert_holds(server, 0)


def test_a_value_for_a_place_that_its_call_lacks(rig):
    server = rig.serve()
    session = Session(server)
    session.post(SET, key(b"k"), following(1))
    assert_over(session.stream.send(b"value").outcome(), "malformed", INVALID_ARGUMENT)
    assert_holds(server, 0)


@pytest.mark.parametrize("kind", ["read", "write"])
def test_the_keys_of_a_call(rig, kind):
    each = field(15, b"") if kind == "write" else b""
    server = rig.serve()
    session, keys = Session(server), (key(b"") + each) * (2**20 + 1)
    with server.refusing(f"Store: a {kind} of 2^20 + 1 keys"):
        session.post(SET if each else TRY_GET, keys)
        assert_over(session.stream.outcome(), "1048576 keys")
    assert_holds(server, 0)


def test_an_answer(rig):
    server = rig.serve()
    session = Session(server)
    assert session.ask(SET, key(b"k"), *value(zeros(MIB))) == FINE
    for count in (272, 10_000):
        with server.refusing(f"Store: an answer of {count:,} values of 1 MiB"):
            assert_over(session.ask(GET, key(b"k") * count), "272 MiB")
    assert_holds(server, 1)


def test_the_waiting_calls_of_a_client(rig):
    server = rig.serve()
    session = Session(server)
    with server.refusing("Store: 4,097 waiting calls of a client"):
        session.post_many(4097, GET, key(b"later"))
        assert_over(session.answer(), "4096 calls")
    assert_holds(server, 0)
    assert [session.answer() for _ in range(4096)] == [FINE] * 4096


def test_unread_answers(rig):
    server = rig.serve()
    session = Session(server)
    with server.refusing("Store: 16,385 answers left unread"):
        session.post_many(16_385, TRY_GET, key(b"k"))
        assert_over(session.stream.outcome(), "16384 answers")
    assert_holds(server, 0)


@pytest.mark.parametrize(("most", "length"), [(16_384, 8), (512, 64 * KIB)])
def test_open_barriers(rig, most, length):
    server = rig.serve("--nodes=6", room=4 * most * length + 4 * ROOM)
    *sessions, last = registered(server, 6)
    for number in range(most):
        sessions[number % 5].post(BARRIER, key(b"%*d" % (length, number)))
    for session in sessions:
        assert session.ask(TRY_GET, key(b"k")) == FINE
    with server.refusing(
        f"Store: one more than {most:,} open barriers, with names of {length:,} bytes"
    ):
        assert_over(last.ask(BARRIER, key(b"%*d" % (length, most))), "the limit is 16384 or 64 MiB")
    assert_holds(server, 0)


@pytest.mark.heavy
def test_a_full_store(rig):
    server = rig.serve(room=4096 * MIB + 4 * BULK_ROOM)
    session, filling = Session(server), value(zeros(4 * MIB - 128 - 4))
    for number in range(1024):
        assert session.ask(SET, key(b"%4d" % number), *filling) == FINE
    with server.refusing("Store: one more key in a store of 4 GiB"):
        assert_over(session.ask(SET, key(b"k"), *value(b"")), "4 GiB")
    assert_over(session.ask(GET, key(b"k")), "4 GiB")
    assert session.ask(field(12, b""), key(b"   0")) == FINE
    assert_holds(server, 1023)


@pytest.mark.heavy
def test_the_waiting_calls_of_all_clients(rig):
    server = rig.serve(room=3072 * MIB)
    for node in range(100, 100 + 1024):
        session = Session(server, node)
        session.post_many(4096, GET, key(b"k"))
        assert_over(session.ask(GET, key(b"k")), "4096 calls")
    session = Session(server)
    with server.refusing("Store: one more than 4,194,304 waiting calls"):
        assert_over(session.ask(GET, key(b"k")), "4194304 waiting calls")
    assert_holds(server, 0)
