"""A stand-in for CUDA and NCCL, on which PyPI's CUDA build of torch runs with no GPU.

Start a process, or a whole `muster run`, with the variables of `environment()`. Its program needs
no change. The library is the CMake target `gpu_stand_in`. Inside that process:

    import stand_in

    stand_in.delay(0.1, stream)           # What is queued there from now on runs so much later.
    with stand_in.held(stream): ...       # It runs only after the block.
    stand_in.set_latency(to_host=0.01)    # Each such copy, on any stream, starts so much later.
    stand_in.reset()
    ...
    counts = stand_in.counters()
    counts.host_waits, counts.peak_device_bytes, counts.copies_to_host

torch's allocators, streams, events, autograd threads and process groups are the real ones. Each
stream is a thread that runs its queue in order, and only events and waits order two streams. An
operator runs its CPU kernel there. As a shortcut it runs at once if its stream is idle and
operators have no latency, so delay a stream to show that a wait for it is missing.

Device memory is host memory, and all of it counts in the process's resident size. It starts as
NaN, and the host crashes if it reads a device's address. A graph can capture one stream.

NCCL's calls stay pending while a peer is absent, dead or frozen, and write NaN once aborted. Two
ranks may share a GPU only if their `NCCL_HOSTID` differs, and `NCCL_NET=none` makes connecting
fail. The stand-in shows nothing about speed, and runs no CUDA kernel, cuDNN or Triton.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stand_in._library import library

if TYPE_CHECKING:
    import torch

_HERE = Path(__file__).resolve().parent


def environment(gpus: int = 1, python_path: str | os.PathLike[str] | None = None) -> dict[str, str]:
    """The variables to add to a process's. `python_path` defaults to this one's PYTHONPATH."""
    build = Path(os.environ.get("BUILD_FOLDER", _HERE.parents[2] / "build"))
    if not (path := build.resolve() / "tests/gpu/libcuda.so.1").exists():
        raise FileNotFoundError(f"{path} is missing; build the target gpu_stand_in")
    folders = [python_path or os.environ.get("PYTHONPATH"), _HERE.parent, _HERE / "site"]
    return {
        "LD_PRELOAD": str(path),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "PYTHONPATH": os.pathsep.join(str(each) for each in folders if each),
        "OMP_NUM_THREADS": "1",
    }


def is_active() -> bool:
    """Whether this process runs on the stand-in."""
    return hasattr(ctypes.CDLL(None), "StandInRead")


@contextlib.contextmanager
def _handle(stream: torch.cuda.Stream | None) -> Iterator[int]:
    import torch

    stream = stream or torch.cuda.current_stream()
    with torch.cuda.device(stream.device):  # Every device's default stream has the same handle.
        yield stream.cuda_stream


def delay(seconds: float, stream: torch.cuda.Stream | None = None) -> None:
    """Queues a pause, by default on the current stream. `torch.cuda._sleep` does that too."""
    with _handle(stream) as handle:
        library().StandInDelay(handle, seconds)


@contextlib.contextmanager
def held(stream: torch.cuda.Stream | None = None) -> Iterator[None]:
    """Queues a pause that lasts until the block ends."""
    with _handle(stream) as handle:
        pause = library().StandInHold(handle)
    try:
        yield
    finally:
        library().StandInRelease(pause)


def set_latency(
    operators: float = 0, to_host: float = 0, to_device: float = 0, collectives: float = 0
) -> None:
    """The seconds for which a stream pauses before each such task that is queued from now on."""
    for kind, seconds in enumerate([operators, to_host, to_device, collectives]):
        library().StandInSetLatency(kind, seconds)


@dataclasses.dataclass(frozen=True)
class Copy:
    direction: str  # "to_host", "to_device", "between_devices" or "within_host".
    bytes: int
    pinned: bool
    stream: int  # As `torch.cuda.Stream.cuda_stream`, which is 0 for a default stream.


@dataclasses.dataclass(frozen=True)
class Counters:
    """What this process has done since `reset`.

    A host wait is a `synchronize`, a copy that blocks, or ten queries in a row of an event that
    is not ready. A thread's waits count as one if it has queued no work between them.

    Memory is what torch's allocators have taken from CUDA, on all devices. It includes their
    caches, which `torch.cuda.memory_allocated` leaves out.
    """

    copies: list[Copy]  # In the order in which they were queued.
    host_waits: int
    collectives: int
    communicators: int  # Those of NCCL that exist now.
    device_bytes: int
    peak_device_bytes: int
    pinned_bytes: int
    peak_pinned_bytes: int

    @property
    def copies_to_host(self) -> list[Copy]:
        return [each for each in self.copies if each.direction == "to_host"]

    @property
    def copies_to_device(self) -> list[Copy]:
        return [each for each in self.copies if each.direction == "to_device"]


def counters() -> Counters:
    numbers = (ctypes.c_int64 * 7)()
    rows = (ctypes.c_int64 * 4 * library().StandInRead(numbers, None, 0))()
    library().StandInRead(numbers, rows, len(rows))
    directions = "within_host", "to_device", "to_host", "between_devices"
    copies = [Copy(directions[kind], size, bool(pins), stream) for kind, size, pins, stream in rows]
    return Counters(copies, *numbers)


def reset() -> None:
    """Sets the counts to zero, and the peaks to the memory that is taken now."""
    library().StandInReset()
