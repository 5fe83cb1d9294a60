"""Gathers and scatters a list of tensors, each from where it lies. Only the root has the list."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from muster._collectives import Communicator
from muster._errors import InvalidArgumentError
from muster.torch._backend_queues import Call


def _check(parts: Sequence[Tensor], own: Tensor) -> None:
    kind = own.dtype, own.shape
    for each in parts:
        if (each.dtype, each.shape) != kind:
            raise InvalidArgumentError(
                f"the list has a tensor with {len(each)} elements of {each.dtype}, but this "
                f"rank's own has {len(own)} of {own.dtype}"
            )


def _agree(comm: Communicator, root: int) -> None:
    """Messages alone would leave ranks that differ in the call or its root waiting."""
    comm.broadcast(bytearray(1), root)


def _copy(source: Tensor, target: Tensor) -> None:
    with torch.inference_mode():  # In which any tensor may be written.
        target.copy_(source)


def gather_parts(own: Tensor, parts: Sequence[Tensor], root: int) -> Call:
    _check(parts, own)

    def call(comm: Communicator) -> None:
        _agree(comm, root)
        if comm.rank != root:
            return comm.send(own, root)
        _copy(own, parts[root])
        for rank, part in enumerate(parts):
            if rank != root:
                comm.receive(part, rank)
        return None

    return call


def scatter_parts(parts: Sequence[Tensor], own: Tensor, root: int) -> Call:
    _check(parts, own)

    def call(comm: Communicator) -> None:
        _agree(comm, root)
        if comm.rank != root:
            return comm.receive(own, root)
        for rank, part in enumerate(parts):
            if rank != root:
                comm.send(part, rank)
        return _copy(parts[root], own)

    return call
