"""What the peers take for the work of replica_worker.py: hash|heal|files ARRAYS COUNT FOLDER.

It prints the seconds by feature and peer. `hash` and `heal` run on two ranks, as replicas would.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from timing import Call, emit

part, folder = sys.argv[1], Path(sys.argv[4])
right = np.resize(np.arange(1, 252, dtype=np.float32), int(sys.argv[3]))
arrays = [right.copy() for _ in range(int(sys.argv[2]))]

Figures = Iterator[tuple[str, str, float]]


def seconds_for(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def spoil() -> None:
    for each in arrays:
        each *= -1


def seconds_to_restore(call: Call) -> float:
    seconds = seconds_for(call)
    if not all(np.array_equal(each, right) for each in arrays):
        sys.exit("the state is wrong")
    return seconds


def hashing() -> Figures:
    import xxhash

    times = [seconds_for(lambda: [xxhash.xxh3_64_digest(x) for x in arrays]) for _ in range(15)]
    yield "hashing", "xxhash", statistics.median(times)


def healing() -> Figures:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")

    def connect_and_broadcast() -> None:
        group = dist.new_group()
        for work in [dist.broadcast(torch.from_numpy(x), 0, group, True) for x in arrays]:
            work.wait()

    if dist.get_rank() == 1:
        spoil()
    dist.barrier()
    yield "healing", "Gloo's broadcast", seconds_to_restore(connect_and_broadcast)
    dist.destroy_process_group()


def files() -> Figures:
    """Each write is flushed to the disk, as Muster's is. Each read is from the page cache."""
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    state = {str(number): torch.from_numpy(each) for number, each in enumerate(arrays)}

    def flushed(write: Callable[[Path], object]) -> Callable[[Path], None]:
        def write_and_flush(path: Path) -> None:
            write(path)
            for each in (path, folder):
                os.fsync(descriptor := os.open(each, os.O_RDONLY))
                os.close(descriptor)

        return write_and_flush

    def write_plainly(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(each.data for each in arrays)

    def read_plainly(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            for each in arrays:
                file.readinto(each.data)

    def take(loaded: dict[str, torch.Tensor]) -> None:
        for name, each in loaded.items():
            state[name].copy_(each)

    ways: dict[str, tuple[Callable[[Path], object], Callable[[Path], object]]] = {
        "bare loop": (flushed(write_plainly), read_plainly),
        "safetensors": (
            flushed(lambda path: safetensors.torch.save_file(state, path)),
            lambda path: take(safetensors.torch.load_file(path)),
        ),
        "DCP": (
            lambda path: dcp.save(state, checkpoint_id=path, no_dist=True),
            lambda path: dcp.load(state, checkpoint_id=path, no_dist=True),
        ),
    }
    for name, (write, read) in ways.items():
        yield "checkpoint write", name, seconds_for(partial(write, folder / name))
        spoil()
        yield "checkpoint load", name, seconds_to_restore(partial(read, folder / name))


for feature, peer, seconds in {"hash": hashing, "heal": healing, "files": files}[part]():
    emit(feature=feature, peer=peer, seconds=seconds)
