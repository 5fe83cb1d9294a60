"""Replaces each of torch's CUDA kernels by one that queues the CPU's kernel on the stream."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import stand_in
from stand_in._library import Callback, library

aten = torch.ops.aten
_CPU = torch.device("cpu")
_DEVICE_BIT = 1 << 60  # As in memory.h.
_CYCLES_PER_SECOND = 2e9
# These launch no kernel. They only allocate, copy or change a tensor's shape.
_UNCHANGED = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"),
}
# On a GPU too, the host waits for these, as their results' shapes or values depend on the data.
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_queued: dict[int, tuple[Callable[[], object], bool]] = {}  # With whether a graph has it.
_numbers = itertools.count()
_libraries: list[torch.library.Library] = []


class _Place(NamedTuple):
    """Where a tensor lies. Like a kernel's argument, it does not keep the memory allocated."""

    address: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    is_conj: bool

    @staticmethod
    def of(tensor: Tensor) -> _Place:
        address = tensor.data_ptr() & ~_DEVICE_BIT
        return _Place(address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())

    def _span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))

    def on_host(self) -> Tensor:
        if 0 in self.shape:
            return self.zeros()
        size = self._span() * self.dtype.itemsize
        storage = torch._C._construct_storage_from_data_pointer(self.address, _CPU, size)
        tensor = torch.empty(0, dtype=self.dtype, device=_CPU)
        tensor.set_(storage, 0, self.shape, self.stride)
        return tensor.conj() if self.is_conj else tensor

    def zeros(self) -> Tensor:
        if 0 in self.shape:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=_CPU)
        flat = torch.zeros(self._span(), dtype=self.dtype, device=_CPU)
        return flat.as_strided(self.shape, self.stride)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)([_map(function, each) for each in tree])
    if type(tree) is dict:
        return {key: _map(function, each) for key, each in tree.items()}
    return function(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, tree)
    return found


@Callback
def _run_queued(number: int) -> None:
    run, is_captured = _queued[number]
    if not is_captured:
        del _queued[number]
    try:
        run()
    except BaseException:  # As after a device-side assertion, nothing can go on.
        traceback.print_exc()
        os.abort()


class _Call:
    """One call of an operator, with its tensors replaced by their places."""

    def __init__(self, operator: Any, kernel: Any, args: Any, kwargs: Any) -> None:
        self._operator, self._kernel = operator, kernel
        self._tensors: dict[int, Tensor] = {}  # By the `id` of their places, until the launch.
        self._devices: set[torch.device] = set()
        self._seed: int | None = None
        self._arguments = _map(self._describe, (args, kwargs))
        if len(self._devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operator} got "
                f"{sorted(map(str, self._devices))}"
            )
        (self.device,) = self._devices
        if torch.Tag.nondeterministic_seeded in operator.tags:
            generator = kwargs.get("generator") or torch.cuda.default_generators[self.device.index]
            self._seed = hash((generator.initial_seed(), offset := generator.get_offset()))
            generator.set_offset(offset + 4)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            index = torch.cuda.current_device() if value.index is None else value.index
            self._devices.add(torch.device("cuda", index))
            return _CPU
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda:
            self._devices.add(value.device)
            self._tensors[id(place := _Place.of(value))] = value
            return place
        if value.dim() and "index" not in self._operator.name():
            self._devices.add(_CPU)
        return value.detach().clone()  # A launch reads the host's scalars at once.

    def _compute(self, load: Callable[[_Place], Tensor]) -> tuple[Any, dict[int, _Place]]:
        """Returns the result, and the arguments' places by the `id` of what stood for them."""
        loaded = []

        def convert(value: Any) -> Any:
            if isinstance(value, _Place):
                loaded.append((tensor := load(value), value))
                return tensor
            return value

        args, kwargs = _map(convert, self._arguments)
        if self._seed is not None:
            kwargs["generator"] = torch.Generator().manual_seed(self._seed)
        with torch.no_grad(), torch._C._DisableAutocast():
            result = self._kernel(*args, **kwargs)
        return result, {id(tensor): place for tensor, place in loaded}

    def _allocate(self, result: Any, places: dict[int, _Place]) -> tuple[Any, list[_Place | None]]:
        """The device's tensors for the CPU's result, and where each leaf has yet to be copied."""
        targets: list[_Place | None] = []

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor):
                targets.append(None)
                return value
            if (place := places.get(id(value))) is None:
                own = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device=self.device
                )
            elif (own := self._tensors[id(place)]).shape == value.shape:
                targets.append(None)
                return own
            else:
                aten.resize_(own, value.shape)
            targets.append(_Place.of(own))
            return own

        return _map(convert, result), targets

    @staticmethod
    def _store(result: Any, targets: list[_Place | None]) -> None:
        for value, target in zip(_leaves(result), targets, strict=False):
            if target is not None:
                target.on_host().copy_(value)

    def run_now(self) -> Any:
        result, places = self._compute(_Place.on_host)
        outputs, targets = self._allocate(result, places)
        self._store(result, targets)
        return outputs

    def run_later(self, stream: int) -> Any:
        schema = self._operator._schema
        if schema.name.endswith("_") or not schema.returns:
            first = self._arguments[0][0] if schema.returns else None
            outputs, targets = self._tensors.get(id(first)), []
        else:  # A run on zeros gives the results' shapes.
            outputs, targets = self._allocate(*self._compute(_Place.zeros))
        self._tensors.clear()
        _queued[number := next(_numbers)] = (
            lambda: self._store(self._compute(_Place.on_host)[0], targets),
            torch.cuda.is_current_stream_capturing(),
        )
        library().StandInLaunch(stream, _run_queued, number)
        return outputs

    def waits(self) -> bool:
        if self._operator.name().startswith("aten::index."):  # Only a mask's result is unknown.
            masks = torch.bool, torch.uint8
            return any(getattr(each, "dtype", None) in masks for each in self._arguments[0][1])
        return not _WAITING_TAGS.isdisjoint(self._operator.tags)


def _launch(operator: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        call = _Call(operator, kernel, args, kwargs)
        with torch.cuda.device(call.device.index):
            stream = torch._C._cuda_getCurrentRawStream(call.device.index)
            is_idle = library().StandInClaimIdle(stream)
            if call.waits():
                torch.cuda.current_stream().synchronize()
            elif not is_idle:
                return call.run_later(stream)
            return call.run_now()


def _replacement(name: str, /, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    return _launch(operator, _CPU_KERNELS.get(name, operator), *args, **kwargs)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.device == source.device:
        return _launch(aten.copy_.default, aten.copy_.default, target, source)
    # One kernel serves every device. It calls cudaMemcpyAsync, and this function to convert.
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return aten.copy_.default.redispatch(keys, target, source, non_blocking)


def _foreach_copy(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    if len({each.device for each in (*targets, *sources)}) == 1:
        return _replacement("_foreach_copy_", targets, sources)
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)
    return None


def _dropout(x: Tensor, p: float, train: bool | None, generator: Any) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * mask * (1 / (1 - p) if p < 1 else 0.0), mask


def _widening(kernel: Any) -> Callable[[Tensor, int, bool], Tensor]:
    return lambda x, dim, to_float: kernel(x.float() if to_float else x, dim, False)


def _narrowing(kernel: Any) -> Callable[[Tensor, Tensor, int, torch.dtype], Tensor]:
    return lambda gradient, y, dim, dtype: kernel(gradient, y, dim, y.dtype).to(dtype)


# Where the CPU's kernel takes no generator, or fewer types.
_CPU_KERNELS = {
    "native_dropout": _dropout,
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
}


def install() -> None:
    if not stand_in.is_active():
        return
    kernels: dict[str, Callable[..., Any]] = {}
    for each in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = each.partition("::")
        if namespace == "aten" and name.partition(".")[0] not in _UNCHANGED:
            kernels[name] = functools.partial(_replacement, name)
    kernels |= {"copy_": _copy, "_foreach_copy_": _foreach_copy}
    _libraries.append(registry := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are overridden.
        for name, kernel in kernels.items():
            registry.impl(name, kernel, "CUDA", allow_override=True)
    atexit.register(library().StandInEndPython)

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: stand_in.delay(cycles / _CYCLES_PER_SECOND)
    # Counting without CUDA, as NVML does, leaves a process free to fork.
    torch.cuda._raw_device_count_nvml = lambda: 64
