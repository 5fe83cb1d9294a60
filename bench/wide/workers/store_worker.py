"""A rank of store.py's in Python: `KIND HOST:PORT RANK RANKS`. Rank -1 is a peer's service.

For each line `get|set-get|barrier SIZE CALLS`, it prints the mean time of so many calls.
"""

import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from timing import emit

KEY = "key"
TIMEOUT_MS = 120_000


class Calls(NamedTuple):
    set: Callable[[str, bytes], object]
    get: Callable[[str], bytes]
    barrier: Callable[[str], object]


def of_muster(address: str, rank: int, _ranks: int) -> Calls:
    client = importlib.import_module("muster").CoordinationClient(address, rank)
    client.connect()
    return Calls(client.store.set, client.store.get, client.barrier)


def of_torch_store(store: Any, ranks: int) -> Calls:
    def barrier(name: str) -> None:
        """As torch's own."""
        if store.add(f"arrived/{name}", 1) == ranks:
            store.set(f"open/{name}", "1")
        store.wait([f"open/{name}"])

    return Calls(store.set, store.get, barrier)


def of_muster_torch(address: str, rank: int, ranks: int) -> Calls:
    muster = importlib.import_module("muster")
    job = muster.init(address, rank=rank, world_size=ranks, hosting="provided")
    return of_torch_store(importlib.import_module("muster.torch").Store(job), ranks)


def of_tcp_store(address: str, rank: int, ranks: int) -> Calls:
    host, port = address.split(":")
    distributed = importlib.import_module("torch.distributed")
    store = distributed.TCPStore(host, int(port), is_master=rank < 0, wait_for_workers=False)
    return of_torch_store(store, ranks)


def of_jaxlib(address: str, rank: int, ranks: int) -> Calls:
    jaxlib = importlib.import_module("jaxlib._jax")
    if rank < 0:
        _service = jaxlib.get_distributed_runtime_service(address, ranks)
        sys.stdin.read()
    client = jaxlib.get_distributed_runtime_client(address, rank, use_compression=False)
    client.connect()
    return Calls(
        lambda key, value: client.key_value_set_bytes(key, value, allow_overwrite=True),
        lambda key: client.blocking_key_value_get_bytes(key, TIMEOUT_MS),
        lambda name: client.wait_at_barrier(name, TIMEOUT_MS),
    )


def mean_seconds(call: Callable[[], object], count: int) -> float:
    for _ in range(count // 10 + 1):
        call()
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def serve(calls: Calls) -> None:
    names = map(str, itertools.count())
    put, get, barrier = calls
    value = b""

    def put_and_get() -> None:
        put(KEY, value)
        get(KEY)

    for operation, size, count in map(str.split, sys.stdin):
        if operation == "barrier":
            emit(seconds=mean_seconds(lambda: barrier(next(names)), int(count)))
            continue
        put(KEY, value := os.urandom(int(size)))
        seconds = mean_seconds(
            (lambda: get(KEY)) if operation == "get" else put_and_get, int(count)
        )
        if get(KEY) != value:
            sys.exit("the store gave back another value")
        emit(seconds=seconds)


if __name__ == "__main__":
    kinds = {
        "Python": of_muster,
        "torch": of_muster_torch,
        "TCPStore": of_tcp_store,
        "jaxlib": of_jaxlib,
    }
    serve(kinds[sys.argv[1]](sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
