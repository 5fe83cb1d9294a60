"""Gradients end to end, so that one reduction serves many parameters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from muster import _events
from muster._collectives import ExactSum
from muster._errors import InvalidArgumentError, OutOfRangeError
from muster.torch._shards import local, sharded_as

# So that the links have work early in the backward pass.
_FIRST_BUCKET_BYTES = 1 << 20
# Backward passes that one micro-batch may make in exact mode.
_EXACT_TERMS_PER_MICRO_BATCH = 8


def group(parameters: Sequence[nn.Parameter], limit: int) -> Iterator[list[nn.Parameter]]:
    """In reverse, which is roughly the order in which their gradients come."""
    unfilled: dict[object, tuple[list[nn.Parameter], int]] = {}
    room = min(limit, _FIRST_BUCKET_BYTES)
    for parameter in reversed(parameters):
        part = local(parameter)
        if not part.is_floating_point():
            raise InvalidArgumentError(f"a parameter is of {part.dtype}; Muster trains real floats")
        kind = part.dtype, part.device
        members, size = unfilled.pop(kind, ([], 0))
        members.append(parameter)
        size += part.numel() * part.element_size()
        if size < room:
            unfilled[kind] = members, size
        else:
            yield members
            room = limit
    for members, _ in unfilled.values():
        yield members


class Bucket:
    """The sum of some parameters' gradients, in the memory of their device."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        parts = [local(each) for each in parameters]
        self._sizes = [each.numel() for each in parts]
        self.flat = parts[0].new_empty(sum(self._sizes))
        pieces = zip(self.flat.split(self._sizes), parts, strict=True)
        self._views = [piece.view(part.shape) for piece, part in pieces]
        self._gradients = list(map(sharded_as, parameters, self._views))
        self._device = None if self.flat.is_cpu else self.flat.device
        self.clear()

    def clear(self) -> None:
        self._streams: set[torch.Stream] = set()  # Each hook runs on its forward pass's.
        self.used = [0] * len(self.parameters)  # How many gradients each has had.
        self.awaited = set(range(len(self.parameters)))  # In the last micro-batch.
        self.refused = False

    def add(self, slot: int, gradient: Tensor, count: int) -> None:
        """`count` is the number of micro-batches in the whole step."""
        if self.used[slot]:
            self._views[slot].add_(gradient, alpha=1 / count)
        else:
            torch.mul(gradient, 1 / count, out=self._views[slot])
        self.used[slot] += 1
        if self._device is not None:
            self._streams.add(torch.accelerator.current_stream(self._device))

    def seal(self, count: int) -> None:
        """After the last `add`. The current stream then sees all of them."""
        if self._streams:
            current = torch.accelerator.current_stream(self._device)
            for stream in self._streams - {current}:
                current.wait_stream(stream)
        for view, used in zip(self._views, self.used, strict=True):
            if not used:
                view.zero_()

    def on_host(self, wait: bool) -> object | None:
        """What Muster's links reduce in place, once it is ready."""
        return self.flat

    def to_device(self) -> None:
        """Once the links have reduced what `on_host` gave."""

    def open(self, count: int, weight: float) -> None:
        """After the reduction: makes the sum a mean."""
        if weight != count:
            self.flat.mul_(count / weight)

    def hand_out(self, used: Iterator[int]) -> None:
        """A parameter that no member used gets no gradient, so the optimizer passes it over."""
        for parameter, gradient, wanted in zip(self.parameters, self._gradients, used):  # noqa: B905
            if wanted and parameter.is_contiguous():
                parameter.grad = gradient
            elif wanted:  # Fused optimizers need the parameter's layout.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


@functools.cache
def _copy_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """To the host and back, so that neither waits for the other, nor for the backward pass."""
    return torch.Stream(device), torch.Stream(device)


class StagedBucket(Bucket):
    """A device's bucket, which goes through pinned host memory."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters)
        self._host = torch.empty_like(self.flat, device="cpu", pin_memory=True)
        self._out, self._back = _copy_streams(self.flat.device)
        self._copied: Any = None
        self.flat.record_stream(self._out)  # A step that fails may leave its copy behind.

    def seal(self, count: int) -> None:
        super().seal(count)
        self._out.wait_stream(torch.accelerator.current_stream(self._device))
        with self._out:
            self._host.copy_(self.flat, non_blocking=True)
        self._copied = self._out.record_event()

    def on_host(self, wait: bool) -> object | None:
        if wait:
            self._copied.synchronize()
        return self._host if self._copied.query() else None

    def to_device(self) -> None:
        with self._back:
            self.flat.copy_(self._host, non_blocking=True)
        torch.accelerator.current_stream(self._device).wait_stream(self._back)


class ExactBucket(Bucket):
    """Adds in fixed point on the host, so that the bits do not depend on who added what."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._sum: ExactSum | None = None
        self._count = 0
        super().__init__(parameters)
        self._offsets = [0, *itertools.accumulate(self._sizes)]

    def clear(self) -> None:
        super().clear()
        if self._sum is not None:
            self._sum.clear()

    def _sum_of(self, count: int) -> ExactSum:
        if self._sum is None or count != self._count:
            self._sum = ExactSum(len(self.flat), count * _EXACT_TERMS_PER_MICRO_BATCH)
            self._count = count
        return self._sum

    def add(self, slot: int, gradient: Tensor, count: int) -> None:
        self.used[slot] += 1
        values = gradient.to("cpu", torch.float32).contiguous()
        try:
            self._sum_of(count).add(values, self._offsets[slot])
        except OutOfRangeError as error:
            if not self.refused:
                _events.logger.warning("this step's exact gradients are NaN: %s", error)
            self.refused = True

    def seal(self, count: int) -> None:
        self._sum_of(count)

    def on_host(self, wait: bool) -> object | None:
        return self._sum_of(self._count).array

    def open(self, count: int, weight: float) -> None:
        direct = self.flat.is_cpu and self.flat.dtype == torch.float32
        mean = (
            self.flat if direct else torch.empty(len(self.flat), dtype=torch.float32, device="cpu")
        )
        self._sum_of(count).read(mean)
        self.flat.copy_(mean.div_(weight))
