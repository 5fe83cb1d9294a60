"""torch's reductions, in terms of Muster's collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from muster._arguments import Op
from muster._collectives import Communicator
from muster._errors import InvalidArgumentError
from muster.torch._backend_queues import Call
from muster.torch._backend_tensors import NUMBERS, Operands


class Builtin:
    """A reduction that the collectives have."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def allreduce(self, comm: Communicator, array: Tensor) -> None:
        comm.allreduce(array, self._op)

    def reduce(self, comm: Communicator, array: Tensor, root: int) -> None:
        comm.reduce(array, root, self._op)

    def reduce_scatter(self, comm: Communicator, whole: Tensor, own: Tensor) -> None:
        comm.reduce_scatter(whole, own, self._op)


class Bitwise:
    """Each rank combines all ranks' bytes of its own chunk."""

    def __init__(self, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._combine = combine

    def _own_chunk(self, comm: Communicator, array: Tensor) -> tuple[Tensor, list[int]]:
        chunks = [comm.chunk(len(array), rank) for rank in range(comm.world_size)]
        counts = [chunk.stop - chunk.start for chunk in chunks]
        count = counts[comm.rank]
        parts = array.new_empty(comm.world_size, count)
        comm.all_to_all(array, parts, counts, [count] * comm.world_size)
        if count == 0:
            return parts[0], counts
        return functools.reduce(self._combine, parts.view(torch.uint8)).view(array.dtype), counts

    def allreduce(self, comm: Communicator, array: Tensor) -> None:
        own, counts = self._own_chunk(comm, array)
        comm.allgather(own, array, counts)

    def reduce(self, comm: Communicator, array: Tensor, root: int) -> None:
        if not 0 <= root < comm.world_size:
            raise InvalidArgumentError(f"the root {root} is not a rank of the group")
        self.allreduce(comm, array if comm.rank == root else array.clone())

    def reduce_scatter(self, comm: Communicator, whole: Tensor, own: Tensor) -> None:
        with torch.inference_mode():  # In which any tensor may be written.
            own.copy_(self._own_chunk(comm, whole)[0])


Reduction = Builtin | Bitwise

_COMPLEX: dict[str, Reduction] = {"SUM": Builtin("sum"), "AVG": Builtin("average")}
_REAL = _COMPLEX | {"PRODUCT": Builtin("product"), "MIN": Builtin("min"), "MAX": Builtin("max")}
_INTEGER = _REAL | {
    "BAND": Bitwise(torch.bitwise_and),
    "BOR": Bitwise(torch.bitwise_or),
    "BXOR": Bitwise(torch.bitwise_xor),
}
_BOOL = {
    **dict.fromkeys(["SUM", "MAX", "BOR"], _REAL["MAX"]),
    **dict.fromkeys(["PRODUCT", "MIN", "BAND"], _REAL["MIN"]),
    "BXOR": _INTEGER["BXOR"],
}


_NAMES = {int(each): name for name, each in dist.ReduceOp.RedOpType.__members__.items()}


def _name(op: dist.ReduceOp) -> str:
    return str(_NAMES[int(getattr(op, "op", op))])  # Its `name` is a search through all of them.


def reduction(op: dist.ReduceOp, dtype: torch.dtype) -> Reduction:
    """What does `op` to the array that `Operands` makes of a tensor of this type."""
    if dtype in NUMBERS:
        known = _REAL if dtype.is_floating_point else _INTEGER
    elif dtype == torch.bool or dtype.is_complex:
        known = _COMPLEX if dtype.is_complex else _BOOL
    else:
        raise InvalidArgumentError(f"the muster backend cannot reduce {dtype}")
    if (name := _name(op)) not in known:
        raise InvalidArgumentError(
            f"the muster backend has no ReduceOp.{name} for {dtype}; use {', '.join(known)}"
        )
    return known[name]


def sum_sparse(tensor: Tensor, op: dist.ReduceOp) -> Call:
    """Every rank gets all ranks' entries, and adds them in the same order."""
    if _name(op) != "SUM":
        raise InvalidArgumentError(
            f"the muster backend has no ReduceOp.{_name(op)} for a sparse tensor; use SUM"
        )
    own = tensor.detach().coalesce().cpu()
    form = f"{own.dtype} of shape {list(own.shape)} with {own.sparse_dim()} sparse dimensions"

    def gather(comm: Communicator, rows: Tensor, counts: list[int]) -> Tensor:
        whole = rows.new_empty(sum(counts), *rows.shape[1:])
        operands, width = Operands(), rows.shape[1:].numel() * (1 + rows.is_complex())
        comm.allgather(
            operands.read(rows), operands.write(whole), [each * width for each in counts]
        )
        return whole

    def call(comm: Communicator) -> None:
        offers = [
            each.decode().split(" ", 1) for each in comm.allgather_bytes(f"{own._nnz()} {form}")
        ]
        for rank, (_, other) in enumerate(offers):
            if other != form:
                raise InvalidArgumentError(f"rank {rank} has {other}, but this one has {form}")
        counts = [int(count) for count, _ in offers]
        indices, values = (
            gather(comm, own.indices().t(), counts),
            gather(comm, own.values(), counts),
        )
        total = torch.sparse_coo_tensor(
            indices.t(), values, own.shape, device="cpu", check_invariants=True
        )
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.coalesce())

    return call
