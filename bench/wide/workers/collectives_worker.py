"""Times the collectives from Python: [FLAG]... LIBRARY[,LIBRARY]... CASE...

A library is `muster` or `mpi4py`, on NumPy's arrays; or a backend of torch's, which is `gloo`,
`muster/shm` or `muster/tcp`. Several take turns on each case.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from timing import Call, bind_to_processor, emit, median_seconds, resident_bytes

Floats = NDArray[np.float32]

parser = argparse.ArgumentParser()
parser.add_argument("--quantized", action="store_true")
parser.add_argument("--shared", action="store_true")
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("libraries")
parser.add_argument("cases", nargs="*")
args = parser.parse_args()


class Library(Protocol):
    rank: int
    ranks: int

    def slowest(self, seconds: float) -> float: ...

    def calls(self, input: Floats, output: Floats, root: int) -> dict[str, Call]:
        """Each operation. Only the one that the arrays were made for may be called."""


def send_or_receive(library: Library, root: int, send: Call, receive: Call) -> Call:
    """From the root to the next rank."""
    roles = {root: send, (root + 1) % library.ranks: receive}
    return roles.get(library.rank, lambda: None)


class Muster:
    def __init__(self) -> None:
        import muster

        job = muster.init()
        self.rank, self.ranks = job.rank, job.world_size
        bind_to_processor(self.rank, self.ranks)
        self._comm = job.communicator()

    def slowest(self, seconds: float) -> float:
        self._comm.allreduce(box := np.array([seconds]), "max")
        return float(box[0])

    def calls(self, input: Floats, output: Floats, root: int) -> dict[str, Call]:
        comm, start = self._comm, self._comm.start.allreduce
        send = partial(comm.send, input, (root + 1) % self.ranks)
        quantized = partial(comm.allreduce, input, "average", quantized=True)
        return {
            "allreduce": quantized if args.quantized else partial(comm.allreduce, input),
            "async-allreduce": lambda: start(input).wait(),
            "reduce": partial(comm.reduce, input, root),
            "broadcast": partial(comm.broadcast, input, root),
            "send": send_or_receive(self, root, send, partial(comm.receive, input, root)),
            "allgather": partial(comm.allgather, input, output),
            "gather": partial(comm.gather, input, output, root),
            "reduce-scatter": partial(comm.reduce_scatter, input, output),
            "scatter": partial(comm.scatter, input, output, root),
            "all-to-all": partial(comm.all_to_all, input, output),
            "barrier": comm.barrier,
        }


class Mpi:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
        self.ranks = int(os.environ.get("PMI_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
        bind_to_processor(self.rank, self.ranks)
        import mpi4py

        mpi4py.rc.threads = False  # Which spares MPI its locks.
        from mpi4py import MPI

        self._mpi = MPI

    def slowest(self, seconds: float) -> float:
        self._mpi.COMM_WORLD.Allreduce(
            self._mpi.IN_PLACE, box := np.array([seconds]), self._mpi.MAX
        )
        return float(box[0])

    def calls(self, input: Floats, output: Floats, root: int) -> dict[str, Call]:
        comm, in_place = self._mpi.COMM_WORLD, self._mpi.IN_PLACE
        reduced = (in_place, input) if self.rank == root else (input, None)
        send = partial(comm.Send, input, (root + 1) % self.ranks)
        return {
            "allreduce": partial(comm.Allreduce, in_place, input),
            "async-allreduce": lambda: comm.Iallreduce(in_place, input).Wait(),
            "reduce": partial(comm.Reduce, *reduced, self._mpi.SUM, root),
            "broadcast": partial(comm.Bcast, input, root),
            "send": send_or_receive(self, root, send, partial(comm.Recv, input, root)),
            "allgather": partial(comm.Allgather, input, output),
            "gather": partial(comm.Gather, input, output, root),
            "reduce-scatter": partial(comm.Reduce_scatter_block, input, output),
            "scatter": partial(comm.Scatter, input, output, root),
            "all-to-all": partial(comm.Alltoall, input, output),
            "barrier": comm.Barrier,
        }


class Torch:
    """Its ranks are not bound to processors, as the backends have threads of their own."""

    def __init__(self, name: str) -> None:
        import torch
        import torch.distributed as dist

        backend, _, transport = name.partition("/")
        if backend == "muster":
            import muster.torch  # noqa: F401

            os.environ["MUSTER_TRANSPORT"] = transport
        self._torch, self._dist, self._group = torch, dist, None
        if dist.is_initialized():
            self._group = dist.new_group(backend=backend)
        else:
            dist.init_process_group(backend)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        if "send" in (case.partition(":")[0] for case in args.cases):
            # The links for messages are made at their first use, and take the transport then.
            array = np.zeros(self.ranks, np.float32)
            for root in range(self.ranks):
                self.calls(array, array, root)["send"]()

    def slowest(self, seconds: float) -> float:
        box = self._torch.tensor([seconds], dtype=self._torch.float64)
        self._dist.all_reduce(box, self._dist.ReduceOp.MAX, self._group)
        return float(box)

    def calls(self, input: Floats, output: Floats, root: int) -> dict[str, Call]:
        dist, group, is_root = self._dist, self._group, self.rank == root
        given, result = self._torch.from_numpy(input), self._torch.from_numpy(output)
        # Each with a storage of its own, as a program's tensors are.
        inputs, outputs = (
            list(map(self._torch.from_numpy, np.array_split(each, self.ranks))) if is_root else None
            for each in (input, output)
        )

        def bound(function: Callable[..., Any], *arguments: object) -> Call:
            return partial(function, *arguments, group=group)

        send = bound(dist.send, given, (root + 1) % self.ranks)
        return {
            "allreduce": bound(dist.all_reduce, given),
            "async-allreduce": lambda: dist.all_reduce(given, group=group, async_op=True).wait(),
            "reduce": bound(dist.reduce, given, root),
            "broadcast": bound(dist.broadcast, given, root),
            "send": send_or_receive(self, root, send, bound(dist.recv, given, root)),
            "allgather": bound(dist.all_gather_single, result, given),
            "gather": bound(dist.gather, given, outputs, root),
            "reduce-scatter": bound(dist.reduce_scatter_single, result, given),
            "scatter": bound(dist.scatter, result, inputs, root),
            "all-to-all": bound(dist.all_to_all_single, result, given),
            "barrier": bound(dist.barrier),
        }


def pattern(scale: float, count: int, first: int = 0) -> Floats:
    """As `Pattern` in workload.h."""
    period = np.roll(np.arange(1, 252, dtype=np.float32), -first) * np.float32(scale)
    return np.resize(period, count)


def expected(operation: str, rank: int, ranks: int, part: int) -> Floats | None:
    """What a first call from the root 0 leaves in the array that it writes."""
    total = ranks * (ranks + 1) / 2 / (ranks if args.quantized else 1)
    match operation:
        case "reduce" | "gather" if rank != 0:
            return None
        case "allreduce" | "async-allreduce" | "reduce":
            return pattern(total, part * ranks)
        case "broadcast" | "send":
            return pattern(1, part * ranks) if operation != "send" or rank == 1 else None
        case "allgather" | "gather" | "all-to-all":
            first = rank * part if operation == "all-to-all" else 0
            return np.concatenate([pattern(each + 1, part, first) for each in range(ranks)])
        case "reduce-scatter" | "scatter":
            return pattern(1 if operation == "scatter" else total, part, rank * part)
    return None


def measure(library: Library, operation: str, size: int) -> float:
    rank, ranks = library.rank, library.ranks
    part = -(-size // 4 // ranks)
    input = pattern(rank + 1, part if operation in ("allgather", "gather") else part * ranks)
    if args.shared:
        shared = sys.modules["muster"].shared_array(len(input))
        shared[:], input = input, shared
    output = input
    if operation not in ("allreduce", "async-allreduce", "reduce", "broadcast", "send"):
        output = np.zeros(part if operation.endswith("scatter") else part * ranks, np.float32)
    calls = [library.calls(input, output, root)[operation] for root in range(ranks)]
    calls[0]()
    if (right := expected(operation, rank, ranks, part)) is not None:
        right -= output
        if not max(right.max(), -right.min()) <= (6 * ranks if args.quantized else 0):
            sys.exit(f"{operation} of {size} bytes is wrong on rank {rank}")
    del right
    return median_seconds(calls, library.slowest)


def main() -> None:
    plain: dict[str, Callable[[], Library]] = {"muster": Muster, "mpi4py": Mpi}
    libraries = {
        name: plain[name]() if name in plain else Torch(name) for name in args.libraries.split(",")
    }
    names = list(libraries)
    for _ in range(args.rounds):
        names = names[1:] + names[:1]
        for case in args.cases:
            operation, size = case.split(":")
            for name in names:
                microseconds = 1e6 * measure(libraries[name], operation, int(size))
                if libraries[name].rank == 0:
                    peak = resident_bytes("VmHWM")
                    emit(library=name, case=case, median_us=microseconds, peak_bytes=peak)
    if distributed := sys.modules.get("torch.distributed"):
        distributed.destroy_process_group()


main()
