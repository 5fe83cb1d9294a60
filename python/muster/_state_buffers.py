"""A state's arrays on their way to the extension module, and back."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from muster._arrays import TYPES, exported, library_of, on_host, type_of
from muster._sharded import ShardedArray, local_of, with_local

_TYPE_NAMES = {theirs: ours for ours, theirs in TYPES.items()}


class Lent(NamedTuple):
    """The fields of a `muster::StateBuffer`."""

    array: Any
    type: str | None = None  # Muster's name for it, unless the array tells that.
    device: int | None = None
    global_shape: Sequence[int] = ()
    offset: Sequence[int] = ()
    changes_in_step: bool = False

    def as_replicated(self) -> "Lent":
        """Says that any rank's copy will do."""
        shape = getattr(self.array, "shape", None)
        shape = [len(self.array)] if shape is None else list(shape) or [1]
        return self._replace(global_shape=shape, offset=[0] * len(shape))


class Received(NamedTuple):
    memory: Any  # None if it is on a device, or has none yet.
    type: str
    shape: list[int]
    global_shape: list[int]
    offset: list[int]


def received_from(buffers: Mapping[str, tuple[Any, ...]]) -> dict[str, Received]:
    return {name: Received(*fields) for name, fields in buffers.items()}


def device_of(array: Any) -> int | None:
    """The CUDA device on which Muster can read and write the array where it lies."""
    if library_of(array) != "torch" or not array.is_cuda:
        return None
    torch = sys.modules["torch"]
    # A subclass may have no memory of its own, and AMD's devices have another driver.
    is_plain = type(array.detach()) is torch.Tensor and torch.version.hip is None
    is_dense = array.layout == torch.strided and array.numel() > 0 and array.is_contiguous()
    is_as_it_lies = not (array.is_conj() or array.is_neg())
    return int(array.device.index) if is_plain and is_dense and is_as_it_lies else None


def within_reach(leaf: Any) -> Any:
    """In its own memory if Muster can use that, and else a copy on the host."""
    array = local_of(leaf)
    return with_local(leaf, on_host(array) if device_of(array) is None else array.detach())


def lend(leaf: Any) -> Lent:
    array = local_of(leaf)
    view, name = exported(array)
    if (device := device_of(array)) is not None:
        name = name or _TYPE_NAMES[type_of(view)]
    lent = Lent(view, name, device)
    if not isinstance(leaf, ShardedArray):
        return lent
    if not leaf.shape:
        return lent.as_replicated()
    pair = list(view.shape[len(leaf.shape) :])  # Of a complex number.
    return lent._replace(global_shape=[*leaf.shape, *pair], offset=[*leaf.offset, *[0] * len(pair)])


def wait_for_devices(lent: Iterable[Lent]) -> None:
    """Muster copies on a stream of its own."""
    for device in {each.device for each in lent} - {None}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()
