"""Leaves that lie on the same devices, which one computation adds, packs or unpacks."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from muster._jax_leaves import devices_of
from muster._native import core


class Slot(NamedTuple):
    """Where a leaf lies in the flat host arrays."""

    array: str  # Named after the type of its elements.
    start: int
    stop: int
    dtype: Any  # In which the leaf is added.

    def view(self, arrays: Mapping[str, Any]) -> Any:
        return arrays[self.array][self.start : self.stop].view(self.dtype)


class Result(NamedTuple):
    leaves: list[Any]
    done: list[Any]  # Arrays that are ready when the leaves are, which the program may donate.


class _Run(NamedTuple):
    """Leaves that lie end to end, and move between host and devices as one array."""

    slot: Slot
    columns: list[int]  # Their positions in the group.


def _is_whole(leaf: Any) -> bool:
    """Whether each device has all of it. To pack any other leaf would gather it."""
    sharding = leaf.sharding
    if isinstance(sharding, NamedSharding):
        return bool(sharding.is_fully_replicated)
    return len(sharding.device_set) == 1


def group_of(leaf: Any) -> object:
    """Equal for the leaves of one group. None for one that the host has to deal with."""
    if not isinstance(leaf, jax.Array) or leaf.dtype == jax.dtypes.float0:
        return None
    if leaf.sharding.memory_kind != next(iter(leaf.devices())).default_memory().kind:
        return None
    return devices_of(leaf), leaf.committed, _is_whole(leaf)


def _is_readable(leaf: Any) -> bool:
    try:
        return memoryview(leaf).c_contiguous
    except BufferError:
        return False


def _divided(total: Any, count: Any) -> Any:
    if jnp.iscomplexobj(total):
        return jax.lax.complex(_divided(total.real, count), _divided(total.imag, count))
    # Given one divisor for all elements, XLA may multiply by its reciprocal, and so round twice.
    return total / jnp.where(jnp.isnan(total), 1, count.astype(total.dtype))


class Group:
    """A *term* is a list of the group's leaves. Terms are always added in their order.

    It holds no array of the program's.
    """

    def __init__(self, leaves: Sequence[Any], slots: Sequence[Slot], types: Sequence[Any]) -> None:
        """`types` are those of the results."""
        first = leaves[0]
        self._is_whole = _is_whole(first)
        self._runs = self._runs_of(slots)
        self._device = None if first.committed else next(iter(first.devices()))
        self._count: tuple[int, Any] | None = None
        self.is_on_cpu = all(device.platform == "cpu" for device in first.devices())
        # Then the host reads a sum where it lies, and perhaps the terms too.
        self._has_readable_sums = (
            self.is_on_cpu
            and len(first.devices()) == 1
            and all(slot.dtype.kind in "fiu" for slot in slots)
        )
        self.has_readable_terms = self._has_readable_sums and all(
            leaf.dtype == slot.dtype and _is_readable(leaf)
            for leaf, slot in zip(leaves, slots, strict=True)
        )

        shardings = [leaf.sharding for leaf in leaves]
        replicated = first.sharding
        if isinstance(replicated, NamedSharding):
            replicated = NamedSharding(replicated.mesh, PartitionSpec())
        self._shardings = [replicated] * len(self._runs) if self._is_whole else shardings
        self._shapes = [leaf.shape for leaf in leaves]
        placed = {"out_shardings": (shardings, None)} if first.committed else {}
        self._compile(slots, types, placed)

    def _runs_of(self, slots: Sequence[Slot]) -> list[_Run]:
        runs: list[_Run] = []
        latest: dict[object, int] = {}  # By type.
        for column, slot in enumerate(slots):
            at = latest.get(slot.dtype)
            if self._is_whole and at is not None and runs[at].slot.stop == slot.start:
                runs[at].columns.append(column)
                runs[at] = runs[at]._replace(slot=runs[at].slot._replace(stop=slot.stop))
            else:
                latest[slot.dtype] = len(runs)
                runs.append(_Run(slot, [column]))
        return runs

    def _compile(self, slots: Sequence[Slot], types: Sequence[Any], placed: dict[str, Any]) -> None:
        runs, shapes, is_whole = self._runs, self._shapes, self._is_whole

        def add(total: list[Any], terms: list[list[Any]]) -> list[Any]:
            columns = zip(*filter(None, [total, *terms]), strict=True)
            return [
                functools.reduce(jax.lax.add, [leaf.astype(slot.dtype) for leaf in column])
                for column, slot in zip(columns, slots, strict=True)
            ]

        def pack(term: list[Any]) -> list[Any]:
            sums = add(term, [])
            if not is_whole:
                return sums
            return [jnp.concatenate([sums[each].ravel() for each in run.columns]) for run in runs]

        def finish(terms: list[list[Any]], count: Any) -> tuple[list[Any], Any]:
            # Without the copy, a result could be an argument itself.
            leaves = [
                (jnp.copy(total) if count is None else _divided(total, count)).astype(dtype)
                for total, dtype in zip(add([], terms), types, strict=True)
            ]
            return leaves, jnp.zeros(())

        def unpack(parts: list[Any], count: Any) -> tuple[list[Any], Any]:
            sums = list(parts)
            if is_whole:
                sums = [None] * len(shapes)
                for run, part in zip(runs, parts, strict=True):
                    stop = 0
                    for column in run.columns:
                        start, stop = stop, stop + math.prod(shapes[column])
                        sums[column] = jax.lax.slice(part, [start], [stop]).reshape(shapes[column])
            return finish([sums], count)

        self._add, self._pack = jax.jit(add, donate_argnums=0), jax.jit(pack)
        self._finish, self._unpack = jax.jit(finish, **placed), jax.jit(unpack, **placed)

    def add(self, total: list[Any], terms: list[list[Any]]) -> list[Any]:
        """`total` is empty, or an earlier result, which this overwrites."""
        sums: list[Any] = self._run(self._add, total, terms)
        return sums

    def finish(self, terms: list[list[Any]], count: int | None) -> Result:
        """New leaves with the terms' sum, over any `count`."""
        leaves, done = self._run(self._finish, terms, self._divisor(count))
        return Result(leaves, [done])

    def write(self, terms: list[list[Any]], arrays: Mapping[str, Any], on_host: bool) -> None:
        """Puts the terms' sum into the flat arrays. With `on_host`, the host may do the adding."""
        is_readable = self.has_readable_terms and (on_host or len(terms) == 1)
        if not is_readable and (self._has_readable_sums or len(terms) > 1):
            terms = [self.add([], terms)]
        if is_readable or (self._has_readable_sums and all(map(_is_readable, terms[0]))):
            jax.block_until_ready(terms)  # So that a device's error shows as itself.
            for slot, columns in self._runs:
                leaves = [list(map(term.__getitem__, columns)) for term in terms]
                core.sum_into(slot.view(arrays), leaves)
            return
        parts = jax.device_get(self._run(self._pack, terms[0]))
        for run, part in zip(self._runs, parts, strict=True):
            run.slot.view(arrays)[:] = part.reshape(-1)

    def read(self, arrays: Mapping[str, Any], count: int | None) -> Result:
        """As `finish`, from the flat arrays, which are in use until it is done."""
        parts = [run.slot.view(arrays) for run in self._runs]
        if not self._is_whole:
            parts = list(map(np.reshape, parts, self._shapes))
        if self._device is None:
            parts = self._run(jax.device_put, parts, self._shardings)
        with jax.transfer_guard_host_to_device("allow"):  # jit is much quicker than device_put.
            leaves, done = self._run(self._unpack, parts, self._divisor(count))
        return Result(leaves, [done])

    def _divisor(self, count: int | None) -> Any:
        """An argument, so that another count needs no compilation."""
        if count is None:
            return None
        if self._count is None or self._count[0] != count:
            self._count = count, self._run(jax.device_put, np.int32(count))
        return self._count[1]

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Results lie where the leaves do, whatever mesh or default device the program has set."""
        with jax.default_device(self._device):
            if jax.sharding.get_abstract_mesh().empty:
                return function(*arguments)
            with jax.set_mesh(None):
                return function(*arguments)
