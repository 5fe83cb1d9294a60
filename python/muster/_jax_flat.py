"""A tree's leaves, end to end in one host array for each type. Its structure never travels."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from muster._errors import InvalidArgumentError
from muster._exact import ScaledSum
from muster._jax_groups import Group, Result, Slot, group_of
from muster._jax_leaves import (
    Signature,
    check_leaves,
    is_number,
    names_of,
    signature_of,
    to_device,
    type_of,
)
from muster._shared_array import shared_array

_PACKINGS_KEPT = 32


@functools.cache
def _summed_as(dtype: Any, for_mean: bool) -> Any:
    """The type in which such values are added, or None if they have no sum."""
    if dtype == jax.dtypes.float0:  # The gradient of an integer, which has no bytes.
        return dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        is_short = dtype.itemsize < (4 if for_mean else 2)
        return np.dtype(np.float32) if is_short else dtype
    if jnp.issubdtype(dtype, jnp.integer) and not for_mean:
        return dtype if dtype.kind in "iu" else np.dtype(np.int8)
    is_countable = jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_
    return np.dtype(np.float32) if is_countable and for_mean else None


def _elements_of(dtype: Any) -> tuple[str, int]:
    """The reductions' type for it, and how many of those one value has."""
    if dtype == jax.dtypes.float0:
        return "float32", 0
    return (np.finfo(dtype).dtype.name, 2) if dtype.kind == "c" else (dtype.name, 1)


def _shape_of(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


class Term(NamedTuple):
    """A tree's leaves as a `Packing` divides them, or the sum of several trees."""

    groups: list[list[Any]]
    host: list[Any]  # Copies, because the program may change its own.


class _HostLeaf(NamedTuple):
    row: int
    slot: Slot
    dtype: Any  # Of the result, or None for a Python number.
    sharding: Any  # Of the result, if that is an array of JAX.


class Packing:
    """All that follows from the types, shapes and devices of a tree's leaves, worked out once.

    A *row* is the position of a leaf. The slots follow the rows, whatever devices a member uses.
    """

    def __init__(self, leaves: Sequence[Any], structure: Any, what: str, for_mean: bool) -> None:
        check_leaves(leaves, structure, what)
        self.signature, self.for_mean = signature_of(leaves), for_mean
        self._shapes = list(map(_shape_of, leaves))
        self._types = list(map(type_of, leaves))
        self.slots: list[Slot] = []
        sizes: dict[str, int] = {}
        for row, (leaf, own) in enumerate(zip(leaves, self._types, strict=True)):
            dtype = np.dtype(float) if for_mean and is_number(leaf) else _summed_as(own, for_mean)
            if dtype is None:
                name = names_of(jax.tree.unflatten(structure, leaves))[row]
                raise InvalidArgumentError(f"{what} has {own} at {name!r}, which has no sum")
            array, width = _elements_of(dtype)
            start = sizes.get(array, 0)
            sizes[array] = start + width * math.prod(self._shapes[row])
            self.slots.append(Slot(array, start, sizes[array], dtype))
        self.sizes = dict(sorted(sizes.items()))
        self.nbytes = sum(size * jnp.dtype(name).itemsize for name, size in sizes.items())
        self.has_complex = any(slot.dtype.kind == "c" for slot in self.slots)
        self._divide(leaves)

    def _divide(self, leaves: Sequence[Any]) -> None:
        # A mean of integers is a fraction.
        results = [
            slot.dtype if self.for_mean and not jnp.issubdtype(own, jnp.inexact) else own
            for own, slot in zip(self._types, self.slots, strict=True)
        ]
        self._shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
        rows: dict[object, list[int]] = {}
        for row, leaf in enumerate(leaves):
            rows.setdefault(group_of(leaf), []).append(row)
        self._host = [
            _HostLeaf(
                row,
                self.slots[row],
                None if is_number(leaves[row]) else results[row],
                self._shardings[row],
            )
            for row in rows.pop(None, [])
        ]
        self._rows = list(rows.values())
        self.groups = [
            Group(*([each[row] for row in some] for each in (leaves, self.slots, results)))
            for some in self._rows
        ]
        order = [*(row for some in self._rows for row in some), *(each.row for each in self._host)]
        self._positions = np.argsort(order).tolist()

    def fits(self, leaves: Sequence[Any]) -> bool:
        """Whether `term` takes them as they are."""
        assert self.signature
        if jax.device_count() > 1:
            return signature_of(leaves) == self.signature
        return signature_of(leaves, placed=False) == self.signature.unplaced()

    def conform(self, leaves: list[Any]) -> list[Any] | None:
        """Leaves that do not fit, as `term` takes them. None if their shapes differ."""
        if list(map(_shape_of, leaves)) != self._shapes:
            return None
        leaves = list(leaves)
        for row in (row for some in self._rows for row in some):
            leaf, sharding = leaves[row], self._shardings[row]
            if type_of(leaf) != self._types[row]:
                leaf = np.asarray(leaf).astype(self.slots[row].dtype)
            is_placed = getattr(leaf, "sharding", None) == sharding
            leaves[row] = leaf if is_placed else jax.device_put(leaf, sharding)
        return leaves

    def term(self, leaves: Sequence[Any]) -> Term:
        groups = [list(map(leaves.__getitem__, some)) for some in self._rows]
        return Term(groups, [np.array(leaves[each.row], each.slot.dtype) for each in self._host])

    def write(self, terms: Sequence[Term], arrays: Mapping[str, Any], on_host: bool = True) -> None:
        """Puts the terms' sum into the arrays. The last term has the sum of the host's leaves."""
        for index, group in enumerate(self.groups):
            group.write([term.groups[index] for term in terms], arrays, on_host)
        for each, total in zip(self._host, terms[-1].host, strict=True):
            if total.itemsize:
                each.slot.view(arrays)[:] = total.reshape(-1)

    def readable(self, term: Term) -> list[Any] | None:
        """All its leaves, if the host can read them as they lie, in the types of their slots."""
        is_one_group = len(self.groups) == 1 and not self._host
        return term.groups[0] if is_one_group and self.groups[0].has_readable_terms else None

    def finish(self, terms: Sequence[Term], count: int | None) -> Result:
        """What `write` and `read` would give, with no way through the host."""
        found = [
            group.finish([term.groups[index] for term in terms], count)
            for index, group in enumerate(self.groups)
        ]
        return self._result(found, terms[-1].host, count)

    def read(self, arrays: Mapping[str, Any], count: int | None) -> Result:
        """New leaves with the arrays' values, over any `count`."""
        found = [group.read(arrays, count) for group in self.groups]
        host = [
            each.slot.view(arrays).reshape(self._shapes[each.row]).copy()
            if each.slot.dtype.itemsize
            else np.zeros(self._shapes[each.row], each.slot.dtype)
            for each in self._host
        ]
        return self._result(found, host, count)

    def _result(self, groups: list[Result], host: list[Any], count: int | None) -> Result:
        leaves, done = [], []
        for some in groups:
            leaves += some.leaves
            done += some.done
        for each, total in zip(self._host, host, strict=True):
            if count is not None and total.itemsize:
                for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
                    part /= count
            if each.dtype is None:
                leaves.append(total.item())
                continue
            total = total.astype(each.dtype, copy=False)
            leaves.append(total[()] if each.sharding is None else to_device(total, each))
        return Result(list(map(leaves.__getitem__, self._positions)), done)


class Workspace:
    """What a replica's reductions keep from step to step: the packings, and the flat arrays."""

    def __init__(self) -> None:
        self._packings: list[Packing] = []  # The latest first.
        self._arrays: dict[str, Any] = {}
        self.spare_sums: dict[tuple[Packing, int], dict[str, ScaledSum]] = {}
        self._readers: list[Any] = []  # Until they are ready, a device uses the arrays.
        self._sums: list[Any] = []  # Until they are ready, a device works on `finish`.

    @functools.cached_property
    def inner(self) -> "Workspace":
        """For a reduction that runs while another one has the arrays."""
        return Workspace()

    def packing(self, leaves: Sequence[Any], structure: Any, what: str, for_mean: bool) -> Packing:
        signature: Signature | None = signature_of(leaves)
        for index, packing in enumerate(self._packings):
            if packing.for_mean == for_mean and packing.signature == signature:
                packing.signature = signature  # Its objects are likelier to come again.
                del self._packings[index]
                break
        else:
            packing = Packing(leaves, structure, what, for_mean)
        self._packings = [packing, *self._packings[: _PACKINGS_KEPT - 1]]
        return packing

    def arrays(self, packing: Packing) -> dict[str, Any]:
        """Room for its leaves, with any contents. The next call gives the same memory."""
        readers, self._readers = self._readers, []
        for done in readers:
            done.block_until_ready()
        for name, size in packing.sizes.items():
            if name not in self._arrays or len(self._arrays[name]) < size:
                self._arrays[name] = shared_array(size, jnp.dtype(name))
        return {name: self._arrays[name][:size] for name, size in packing.sizes.items()}

    def read(self, packing: Packing, arrays: Mapping[str, Any], count: int | None) -> list[Any]:
        leaves, self._readers = packing.read(arrays, count)
        return leaves

    def finish(self, packing: Packing, terms: Sequence[Term], count: int | None) -> list[Any]:
        leaves, done = packing.finish(terms, count)
        self._sums += done
        return leaves

    def keep_sums(self, packing: Packing, count: int, sums: dict[str, ScaledSum]) -> None:
        """Of an exact mean. New ones would take longer to fault in than the terms take to add."""
        kept = {key: each for key, each in self.spare_sums.items() if key[0] is not packing}
        self.spare_sums = {key: each for key, each in kept.items() if key[0] in self._packings}
        self.spare_sums[packing, count] = sums

    def wait(self) -> None:
        """Returns once all that has been reduced has been computed."""
        sums, self._sums = self._sums, []
        for done in sums:
            done.block_until_ready()

    def forget(self) -> None:
        """For a new attempt."""
        self._sums = []
