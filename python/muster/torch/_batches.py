"""What is done with a sample or a batch of any form: tensors and plain values, in containers."""

import copy
import dataclasses
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from muster._arrays import library_of, to_bytes
from muster._seeds import mix

# An array with more elements than this is data, and not a position in it.
_LARGE_ARRAY = 1 << 16


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        children = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        children = list(value)
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, each.name) for each in dataclasses.fields(value)]
    else:
        yield value
        return
    for child in children:
        yield from _parts(child)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return set(map(type, value)) <= {int, float, bool}
    return isinstance(value, int | float | str | bytes)


def checksum(value: object, start: int = 0) -> int:
    """The same in every process. It passes over objects that it cannot look into."""
    for part in _parts(value):
        if isinstance(part, Tensor):
            dense = part.layout == torch.strided and not part.is_nested
            start = zlib.crc32(to_bytes(part) if dense else b"", start)
        elif hasattr(part, "tobytes") and not getattr(getattr(part, "dtype", 0), "hasobject", 0):
            start = zlib.crc32(part.tobytes(), start)  # NumPy's arrays, and images.
        elif _is_plain(part):
            start = zlib.crc32(ascii(part).encode(), start)
        elif isinstance(part, list | tuple):
            start = checksum(dict(enumerate(part)), start)
    return start


def copy_of(batch: Any, pin_memory: bool = False) -> Any:
    """For a program that may change it. A view is copied without the rest of its memory."""
    copies = {
        id(part): part.pin_memory() if pin_memory and part.is_cpu else part.clone()
        for part in _parts(batch)
        if isinstance(part, Tensor)
    }
    return copy.deepcopy(batch, copies)


def _vary(generator: object, epoch: int) -> None:
    """Gives it a seed for the epoch, which depends on the one that it has."""
    numpy: Any = sys.modules.get("numpy")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(mix(checksum(generator.get_state()), epoch))
    elif isinstance(generator, random.Random):
        generator.seed(mix(generator.getrandbits(62), epoch))
    elif numpy and isinstance(generator, numpy.random.RandomState):
        generator.seed(mix(int(generator.randint(2**31)), epoch) >> 31)
    elif numpy and isinstance(generator, numpy.random.Generator):
        seed = mix(int(generator.integers(2**62)), epoch)
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def for_epoch(source: Any, epoch: int) -> Any:
    """A copy of a data set or a loader, whose reading leaves the original at its start."""
    shared: dict[int, Any] = {}
    for key, value in getattr(source, "__dict__", {}).items():
        if isinstance(source, DataLoader):
            own = key in ("sampler", "batch_sampler", "generator")
            if not (own or isinstance(value, IterableDataset)):
                shared[id(value)] = None if key == "_iterator" else value
        elif library_of(value) and value.nbytes > _LARGE_ARRAY:
            shared[id(value)] = value
    fresh = source if isinstance(source, list | tuple | range) else copy.deepcopy(source, shared)
    holders = [fresh]
    if isinstance(fresh, DataLoader):
        samplers = [fresh.sampler, fresh.batch_sampler, getattr(fresh.batch_sampler, "sampler", 0)]
        holders += {id(each): each for each in samplers}.values()
    for holder in holders:
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
        elif epoch:
            for value in getattr(holder, "__dict__", {}).values():
                _vary(value, epoch)
    return fresh
