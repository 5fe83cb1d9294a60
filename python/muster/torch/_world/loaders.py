"""Copies of a rank's `DataLoader`: for another rank, and from the middle of an epoch."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Sampler

from muster.torch._stream import _stages
from muster.torch._world import generators

# What samplers and data sets call their rank, and the number of ranks.
_RANKS = ("rank", "process_index", "global_rank")
_SIZES = ("num_replicas", "num_processes", "world_size", "dp_size")


def _is_part(name: str, value: object) -> bool:
    """Whether it decides which samples come, and is not the samples themselves."""
    return (
        isinstance(value, Sampler | IterableDataset)
        or (name in ("sampler", "batch_sampler", "_sampler", "_distributed"))
        or (name == "dataset" and hasattr(value, "_sampler"))
    ) and hasattr(value, "__dict__")


def parts_of(loader: Any) -> list[Any]:
    """The loader, its samplers, and its data set if that is a stream."""
    found = {id(loader): loader}
    for name, value in getattr(loader, "__dict__", {}).items():
        if _is_part(name, value):
            found |= {id(each): each for each in parts_of(value)}
    return list(found.values())


def generators_of(loader: Any) -> dict[str, Any]:
    """By names that are the same in every process. A sampler may make one only as it is read."""
    return {
        f"{type(part).__name__}.{name}": value
        for part in parts_of(loader)
        for name, value in getattr(part, "__dict__", {}).items()
        if generators.state_of(value) is not None
    }


def epoch_holders(loader: Any) -> dict[str, Any]:
    """Those of its parts that a script or a framework tells the epoch."""
    parts = (each for each in parts_of(loader) if hasattr(each, "set_epoch"))
    return {f"{type(p).__name__}.epoch": p for p in parts if type(getattr(p, "epoch", 0.0)) is int}


def copy_of(loader: Any, copies: dict[int, Any] | None = None) -> Any:
    """Reading it leaves the original alone."""
    copies = {} if copies is None else copies
    if id(loader) in copies or not hasattr(loader, "__dict__"):
        return copies.get(id(loader), loader)
    twin = copies[id(loader)] = object.__new__(type(loader))
    for name, value in vars(loader).items():
        if _is_part(name, value):
            value = copy_of(value, copies)
        elif generators.state_of(value) is not None:
            value = copies.setdefault(id(value), copy.deepcopy(value))
        elif name == "_ex_iterable":  # Hugging Face's pipeline keeps its position in itself.
            value = copy.deepcopy(value)
        elif isinstance(value, list | np.ndarray) and name not in ("dataset", "data_source"):
            value = copy.copy(value)
        vars(twin)[name] = None if name == "_iterator" else value
    return twin


def set_rank(loader: Any, rank: int, size: int) -> bool:
    """Returns whether any of its parts has a rank."""
    is_found = False
    for values in (getattr(part, "__dict__", {}) for part in parts_of(loader)):
        if any(type(values.get(name)) is int and values[name] == size for name in _SIZES):
            names = [name for name in _RANKS if type(values.get(name)) is int]
            values.update(dict.fromkeys(names, rank))
            is_found |= bool(names)
    start = getattr(loader, "worker_init_fn", None)
    if isinstance(start, functools.partial) and "rank" in start.keywords:
        loader.worker_init_fn = functools.partial(start, rank=rank)
    return is_found


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def position_holder(loader: Any) -> Any:
    """What has a `state_dict` that leads back to the same samples, or None."""
    dataset = getattr(loader, "dataset", None)
    # A shuffle buffer's samples are not in its state.
    if any(type(each).__name__.startswith("BufferShuffled") for each in _stages(dataset)):
        return None
    if hasattr(loader, "load_state_dict"):
        return loader
    is_own = isinstance(dataset, IterableDataset) and not getattr(loader, "num_workers", 0)
    return dataset if is_own and hasattr(dataset, "load_state_dict") else None


class _LaterIndices:
    def __init__(self, sampler: Any, skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped
        self._rest: Iterator[Any] | None = None

    def draw(self) -> Iterator[Any]:
        """Has the sampler shuffle now."""
        if self._rest is None:
            rest = itertools.islice(iter(self._sampler), self._skipped, None)
            self._rest = itertools.chain(list(itertools.islice(rest, 1)), rest)
        return self._rest

    def __iter__(self) -> Iterator[Any]:
        yield from self.draw()


def from_batch(loader: DataLoader[Any], index: int) -> Iterator[Any]:
    """Of a loader with indices. It loads none of the samples that it skips."""
    kind = "sampler" if loader.batch_sampler is None else "batch_sampler"
    later = _LaterIndices(getattr(loader, kind), index)
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), persistent_workers=False, _iterator=None)
    vars(twin)[kind] = later
    iterator = iter(twin)
    later.draw()
    return iterator
