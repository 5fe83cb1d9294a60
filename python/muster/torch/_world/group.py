"""The default process group of a framework that Muster runs, which outlives any worker."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from muster._arrays import describe, from_memory, to_bytes, type_of
from muster._errors import FailureError
from muster.torch._backend import PythonGroup
from muster.torch._backend_calls import Options, Tensors, _op, _root
from muster.torch._world.world import the_world

NAME = "muster_world"

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _like(tensor: Tensor, data: bytes, *rows: int) -> Tensor:
    values: Tensor = from_memory("torch", type_of(tensor), [*rows, *tensor.shape], bytearray(data))
    return values


def _all(call: str, tensor: Tensor) -> Tensor:
    """Every rank's tensor, stacked on the host."""
    parts = the_world().exchange(f"{call} of {describe(tensor)}", to_bytes(tensor))
    return _like(tensor, b"".join(parts), len(parts))


def _from_root(call: str, tensor: Tensor, root: int) -> Tensor:
    world = the_world()
    is_root = world.shown == root

    def supply(rank: int) -> bytes:
        return b"%d" % is_root + to_bytes(tensor) if rank == root else b""

    data = world.exchange(f"{call} of {describe(tensor)}", supply)[root]
    if data[:1] == b"0" and _is_for_objects():
        raise FailureError(f"rank {root} was lost before it had sent its objects to the others")
    return _like(tensor, data[1:])


def _is_for_objects() -> bool:
    """Only their sender has filled its tensors, so no other's can stand in for those."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_name.endswith("_object_list"):
        frame = frame.f_back
    return frame is not None


def _reduced(call: str, tensor: Tensor, opts: Options) -> Tensor:
    op = _op(opts)
    name = getattr(op, "op", op).name
    parts = _all(call, tensor)
    total = functools.reduce(_COMBINE[name], parts)
    return total / len(parts) if name == "AVG" else total


@torch.no_grad()
def _done(outputs: Tensors = (), values: Any = ()) -> Any:
    for output, value in zip(outputs, values, strict=True):
        output.copy_(value.view(output.shape))
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(list(outputs))
    return c10d._create_work_from_future(future)


class Group(PythonGroup):
    """It is for metrics and decisions: each worker gets every rank's whole tensor."""

    def __init__(self, store: dist.Store, timeout: timedelta) -> None:
        super().__init__(store, the_world().rank, the_world().size, timeout)

    def rank(self) -> int:
        return the_world().shown

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Any:
        return _done(tensors, [_reduced("all_reduce", each, opts) for each in tensors])

    def reduce(self, tensors: Tensors, opts: Options = None) -> Any:
        totals = [_reduced("reduce", each, opts) for each in tensors]
        return _done(tensors, totals) if self.rank() == _root(opts) else _done()

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Any:
        return _done(tensors, [_from_root("broadcast", each, _root(opts)) for each in tensors])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Any:
        return _done(outputs[0], _all("all_gather", inputs[0]))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Any:
        return _done([output], [_all("all_gather", input)])

    _allgather_base = all_gather_single

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Any:
        parts = _all("gather", inputs[0])
        return _done(outputs[0], parts) if outputs and outputs[0] else _done()

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Any:
        parts = list(inputs[0]) if inputs and inputs[0] else [outputs[0]] * self.size()
        rank = self.rank()
        return _done(outputs, [_from_root("scatter", torch.stack(parts), _root(opts))[rank]])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Any:
        rank = self.rank()
        return _done(outputs, _all("all_to_all", torch.stack(list(inputs)))[:, rank])

    def barrier(self, opts: Options = None) -> Any:
        the_world().exchange("a barrier", b"")
        return _done()


class _NoStore(dist.Store):
    """Another backend's group would wait here for a rank that has been restarted."""

    def set(self, key: str, value: bytes | str) -> None:
        pass

    def get(self, *_: object) -> NoReturn:
        raise FailureError(
            "under Muster, a framework's script cannot make a process group of another backend, "
            "which a restarted worker could never join; use the default group"
        )

    wait = add = get


_NO_STORE = _NoStore()  # torch does not keep it alive.


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Group:
    if size != the_world().size:
        raise FailureError("under Muster, a framework's process groups must have all the ranks")
    return Group(store, timeout)


def install() -> None:
    """Makes it the default group, so that the framework makes none."""
    if not dist.is_initialized():
        world = the_world()
        dist.init_process_group(NAME, store=_NO_STORE, rank=world.rank, world_size=world.size)
    elif not isinstance(dist.group.WORLD, Group):
        raise FailureError(
            "this script has made a torch.distributed process group, which a restarted worker "
            "could never join. Remove init_process_group(), and import Muster before you make "
            "TrainingArguments or a PartialState"
        )


dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
