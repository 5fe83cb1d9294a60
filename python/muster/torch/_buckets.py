"""Gradients end to end, so that one reduction serves many parameters."""

from __future__ import annotations

import array
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from muster._errors import FailureError
from muster._exact import ScaledSum
from muster._native import core
from muster._shared_array import shared_array
from muster._step import Step
from muster.torch._shards import local, sharded_as

# So that the links have work early in the backward pass.
_FIRST_BUCKET_BYTES = 1 << 20
# Backward passes that one micro-batch may make in exact mode.
_EXACT_TERMS_PER_MICRO_BATCH = 8
# The bits of an exact sum depend on its room for terms, so this is the same for most steps.
_LEAST_EXACT_MICRO_BATCHES = 128
_ALIGNMENT = 512
# The most elements that Muster adds itself. It has one thread, and holds the interpreter lock.
_MOST_BESIDE_THREADS = 1 << 16
_MOST_ALONE = 1 << 22


def gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """A sum in 16 bits would stop growing, and sooner with fewer members to share it."""
    return (
        dtype
        if dtype.to_real().itemsize >= 4
        else torch.complex64
        if dtype.is_complex
        else torch.float32
    )


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def group(parameters: Sequence[nn.Parameter], limit: int) -> Iterator[list[nn.Parameter]]:
    """In reverse, which is roughly the order in which their gradients come."""
    unfilled: dict[object, tuple[list[nn.Parameter], int]] = {}
    room = min(limit, _FIRST_BUCKET_BYTES)
    for parameter in reversed(parameters):
        part = local(parameter)
        kind = gradient_type(parameter), part.device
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

    is_staged = lacks_host_memory = False

    def __init__(self, parameters: list[nn.Parameter], has_sum: bool = True) -> None:
        self.parameters = parameters
        parts = [local(each) for each in parameters]
        dtype = gradient_type(parameters[0])
        sizes = [each.numel() for each in parts]

        def split(flat: Tensor) -> list[Tensor]:
            return [a.view(b.shape) for a, b in zip(flat.split(sizes), parts, strict=True)]

        self._widens = has_sum and sum_type(dtype) != dtype
        is_shared = has_sum and parts[0].is_cpu
        allocate = shared_array if is_shared else parts[0].new_empty
        total = allocate(sum(sizes), dtype=sum_type(dtype) if self._widens else dtype)
        mean = torch.empty_like(total, dtype=dtype) if self._widens else total
        self.flat, self._mean = _real(total).view(-1), _real(mean).view(-1)
        self._views = split(total)
        self._gradients = list(map(sharded_as, parameters, split(mean)))
        self.used = array.array("q", [0] * len(sizes))  # How many gradients each has had.
        self.awaited = bytearray(len(sizes))  # In the last micro-batch.
        self.slots = core.Slots(sizes, self.used, self.awaited)
        if is_shared and not dtype.is_complex:
            most = _MOST_ALONE if torch.get_num_threads() == 1 else _MOST_BESIDE_THREADS
            self.slots.add_to_floats(self.flat, most)
        self.clear()

    def clear(self) -> None:
        self.used[:] = array.array("q", bytes(8 * len(self.used)))
        self.is_whole = True  # No result has been copied over it.
        self.await_all()

    def await_all(self) -> None:
        self.awaited[:] = b"\1" * len(self.awaited)
        self.slots.sealed = False

    @property
    def is_full(self) -> bool:
        return 1 not in self.awaited

    def add(self, slot: int, gradient: Tensor, count: int) -> None:
        """`count` is the number of micro-batches in the whole step."""
        if not self.slots.add(slot, gradient, count):
            self._add_by_torch(slot, gradient, count)
            self.used[slot] += 1

    def _add_by_torch(self, slot: int, gradient: Tensor, count: int) -> None:
        view = self._views[slot]
        if self._widens and not self.used[slot]:
            view.copy_(gradient)
        elif self._widens:  # torch promotes no float8.
            view.add_(gradient.to(view.dtype) if gradient.itemsize == 1 else gradient)
        elif self.used[slot]:
            view.add_(gradient, alpha=1 / count)
        else:
            torch.mul(gradient, 1 / count, out=view)

    def seal(self, count: int) -> None:
        """After the last `add`. The current stream then sees all of them."""
        self.slots.sealed = True
        if 0 in self.used:
            for view, used in zip(self._views, self.used, strict=True):
                if not used:
                    view.zero_()

    def to_host(self) -> None:
        """After `seal`, if Muster's links are to reduce it."""

    def on_host(self, step: Step, wait: bool) -> object | None:
        """What the links reduce in place, once it is ready."""
        return self.flat

    def keep(self, step: Step, host: object) -> None:
        """Before the reduction of what `on_host` gave, so that the sum outlives its failure."""
        step._handle("reduce").keep_input(host)

    def to_device(self) -> None:
        """Once the links have reduced what `on_host` gave."""

    def open(self, count: int, weight: float) -> None:
        """After the reduction: makes the sum a mean."""
        if self._widens:
            self._mean.copy_(self.flat.div_(weight))
        elif weight != count:
            self.flat.mul_(count / weight)

    def zero(self) -> None:
        self._mean.zero_()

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


class DeviceBucket(Bucket):
    """Several streams may write it, and the links reduce a copy in pinned host memory."""

    is_staged = lacks_host_memory = True

    def clear(self) -> None:
        super().clear()
        self._streams: set[torch.Stream] = set()  # Each hook runs on its forward pass's.

    def _current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.flat.device)

    def _add_by_torch(self, slot: int, gradient: Tensor, count: int) -> None:
        super()._add_by_torch(slot, gradient, count)
        self._streams.add(self._current_stream())

    def seal(self, count: int) -> None:
        current = self._current_stream()
        for stream in self._streams - {current}:
            current.wait_stream(stream)
        super().seal(count)

    def use_host_memory(self, pinned: Tensor) -> None:
        self._host, self.lacks_host_memory = pinned.view(self.flat.dtype), False
        self._out, self._back = _copy_streams(self.flat.device)

    def to_host(self) -> None:
        self._out.wait_stream(self._current_stream())
        with self._out:
            self._host.copy_(self.flat, non_blocking=True)
        self._copied = self._out.record_event()

    def on_host(self, step: Step, wait: bool) -> object | None:
        if wait:
            self._copied.synchronize()
        return self._host if wait or self._copied.query() else None

    def keep(self, step: Step, host: object) -> None:
        """The device still has it."""

    def to_device(self) -> None:
        self.is_whole = False
        with self._back:
            self.flat.copy_(self._host, non_blocking=True)
        self._current_stream().wait_stream(self._back)


def make_bucket(parameters: list[nn.Parameter]) -> Bucket:
    return (Bucket if local(parameters[0]).is_cpu else DeviceBucket)(parameters)


def pin_host_memory(buckets: Sequence[Bucket]) -> None:
    """torch rounds each pinned allocation up to a power of two, so the buckets share a few."""
    sizes = {
        each: -(-each.flat.nbytes // _ALIGNMENT) * _ALIGNMENT
        for each in buckets
        if isinstance(each, DeviceBucket)
    }
    wanted = sum(sizes.values())
    spaces: list[Tensor] = []  # What is left of each allocation.
    for bucket in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size = sizes[bucket]
        if (at := next((i for i, each in enumerate(spaces) if len(each) >= size), -1)) < 0:
            bits = max(wanted.bit_length() - 1, (size - 1).bit_length())
            spaces.append(torch.empty(1 << bits, dtype=torch.uint8, device="cpu", pin_memory=True))
        bucket.use_host_memory(spaces[at][: bucket.flat.nbytes])
        spaces[at], wanted = spaces[at][size:], wanted - size


class ExactBucket(Bucket):
    """Adds in fixed point on the host, so that the bits do not depend on who added what."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._sum: ScaledSum | None = None
        super().__init__(parameters, has_sum=False)
        self._is_wide = self._mean.dtype == torch.float64  # Each term is then two floats.

    def clear(self) -> None:
        super().clear()
        self.slots.add_to_exact(None)  # Until the step's number of micro-batches is known.
        if self._sum is not None:
            self._sum.clear()

    @staticmethod
    def _most_passes(count: int) -> int:
        return max(count, _LEAST_EXACT_MICRO_BATCHES) * _EXACT_TERMS_PER_MICRO_BATCH

    def _sum_of(self, count: int) -> ScaledSum:
        max_terms = self._most_passes(count) * (1 + self._is_wide)
        if self._sum is None or self._sum.max_terms != max_terms:
            self._sum = ScaledSum([_real(each).numel() for each in self._views], max_terms)
        self._count = count
        self.slots.add_to_exact(self._sum.native)
        return self._sum

    def _add_by_torch(self, slot: int, gradient: Tensor, count: int) -> None:
        values = _real(gradient)
        high = values.to("cpu", torch.float32).resolve_neg().contiguous()
        self._sum_of(count).add(slot, high)
        if self._is_wide:
            low = (values.cpu() - high).nan_to_num_(0, 0, 0)
            self._sum_of(count).add(slot, low.float().contiguous())

    def seal(self, count: int) -> None:
        self.slots.sealed = True
        self._sum_of(count)

    def on_host(self, step: Step, wait: bool) -> object | None:
        return self._sum_of(self._count).aligned(step)

    def open(self, count: int, weight: float) -> None:
        direct = self._mean.is_cpu and self._mean.itemsize >= 4
        dtype = sum_type(self._mean.dtype)
        mean = self._mean if direct else torch.empty_like(self._mean, dtype=dtype, device="cpu")
        self._sum_of(count).read(mean, weight)
        if not direct:
            self._mean.copy_(mean)

    def hand_out(self, used: Iterator[int]) -> None:
        passes = [next(used) for _ in self.parameters]
        if max(passes) > (most := self._most_passes(self._count)):
            raise FailureError(
                f"a parameter got {max(passes)} gradients in one step, and exact mode has room for "
                f"{most}; make more micro-batches, each with fewer backward passes"
            )
        super().hand_out(iter(passes))
