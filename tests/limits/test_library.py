"""Arguments that are past a limit, given to the library in this process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from capped import GIB, KIB, MIB, ROOM, zeros

import muster
from watched import TIMEOUT

RANKS = "1048576"


def raises(limit):
    return pytest.raises(muster.MusterError, match=limit)


def test_the_cap_binds(rig):
    with pytest.raises(MemoryError), rig.refusing_here("never listed"):
        bytearray(2 * ROOM)


def test_the_store(rig):
    with muster.CoordinationClient(rig.serve("--nodes=1").address, 0) as client:
        store, long_key, many_keys = client.store, "k" * (64 * KIB + 1), [""] * (2**20 + 1)
        small, most, long, absurd = (
            zeros(size) for size in (16 * MIB, 256 * MIB, 256 * MIB + 1, 1024 * GIB)
        )
        for what, call, limit, room in [
            ("a key of 64 KiB + 1", lambda: store.set(long_key, b""), "64 KiB", 0),
            ("a barrier's name of 64 KiB + 1", lambda: client.barrier(long_key), "64 KiB", 0),
            ("a value of 256 MiB + 1", lambda: store.set("k", long), "256 MiB", 0),
            ("a value of 1 TiB", lambda: store.set("k", absurd), "256 MiB", 0),
            ("a swap for 1 TiB", lambda: store.compare_and_set("k", None, absurd), "256 MiB", 0),
            (
                "a call of 272 MiB + 1",
                lambda: store.set_many({"": small, "k": most}),
                "272 MiB",
                16,
            ),
            ("a call of 2^20 + 1 keys", lambda: store.get_many(many_keys), f"{RANKS} keys", 16),
        ]:
            with rig.refusing_here(f"Library: {what}", room * MIB + ROOM), raises(limit) as error:
                call()
            assert error.value.code == "RESOURCE_EXHAUSTED"
        assert store.list("") == {}
        store.set("strided", memoryview(b"a-b-c")[::2])
        assert store.get("strided") == b"abc"


def test_options(rig):
    connect, alone, ranks = muster.Communicator.connect, [rig.new_address()], [""] * (2**20 + 1)
    state, long = {"weights": np.zeros(1)}, alone[0].replace(":", ":" + "0" * (263 - len(alone[0])))
    for what, call, limit, room in [
        ("a communicator of 2^20 + 1 ranks", lambda: connect(None, 0, ranks), RANKS, 128),
        ("17 connections for a link", lambda: connect(None, 0, alone, connections=17), "16", 0),
        (
            "a service of 2^20 + 1 nodes",
            lambda: muster.CoordinationService(node_count=2**20 + 1),
            RANKS,
            0,
        ),
        ("an address of 263 bytes", lambda: muster.CoordinationClient(long, 0), "262 bytes", 0),
        ("2^60 + 1 steps", lambda: muster.Replica(state, initial_step=2**60 + 1), r"2\^60", 0),
        ("an exact sum of 2^40 + 1 elements", lambda: muster.ExactSum(2**40 + 1, 1), str(2**40), 0),
        ("an exact sum beyond memory", lambda: muster.ExactSum(2**40, 1), "no memory", 0),
        ("an exact sum of 2^32 + 1 terms", lambda: muster.ExactSum(1, 2**32 + 1), str(2**32), 0),
    ]:
        with rig.refusing_here(f"Library: {what}", room * MIB + ROOM), raises(limit):
            call()


def test_a_term_of_an_exact_sum(rig):
    total, read = muster.ExactSum(2, max_terms=16), np.ones(2, np.float32)
    with rig.refusing_here("Library: a term of an exact sum at `limit()`"), raises("134217728"):
        total.add(np.array([1, 2**27], np.float32))
    total.read(read)
    assert not read.any()


def test_the_names_of_a_state(rig):
    state = {str(number).ljust(64 * KIB, "n"): np.zeros(1) for number in range(1024)}
    with rig.refusing_here("Library: a state with 64 MiB of names", 384 * MIB), raises("64 MiB"):
        list(muster.Replica(state).steps(1))


@pytest.mark.parametrize(
    ("what", "call", "size", "limit"),
    [
        ("an array of 2^40 elements", lambda comm, data: comm.send(data, 1), 2**40, r"2\^40 - 1"),
        ("`allgather_bytes` of 1 GiB + 1", muster.Communicator.allgather_bytes, GIB + 1, "1 GiB"),
    ],
    ids=["elements", "bytes"],
)
def test_a_collective(rig, world, what, call, size, limit):
    one, other = world(2)
    with rig.refusing_here(f"Library: {what}"), raises(limit):
        call(one, zeros(size))
    with raises(limit) as error:
        other.barrier()
    assert error.value.rank == 0


def test_strangers_at_a_listener(rig):
    listeners = [muster.Listener(), muster.Listener()]
    addresses = [listener.address for listener in listeners]
    host, port = addresses[0].split(":")

    def connect(rank):
        return muster.Communicator.connect(listeners[rank], rank, addresses, token="secret")

    def dial():
        return rig.stack.enter_context(socket.create_connection((host, port), TIMEOUT))

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(connect, 0)
        strangers = [dial() for _ in range(64 + 1)]
        with rig.refusing_here("Links: one more than 64 + 1 silent connections"):
            dial()
            assert strangers[0].recv(1) == b""
        with connect(1) as other, first.result() as one:
            pool.submit(one.barrier)
            other.barrier()
