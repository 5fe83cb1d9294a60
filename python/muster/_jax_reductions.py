"""Reduces pytrees over the members, by way of host memory. A tree's structure never travels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from muster._arguments import Op
from muster._errors import InvalidArgumentError, OutOfRangeError
from muster._exact import ScaledSum
from muster._jax_leaves import (
    devices_of,
    flatten,
    is_number,
    names_of,
    on_devices,
    start_copies,
    to_device,
)
from muster._step import Step

_RESULT = "the function's result"
_FLOAT32_PARTS = 3  # So many hold the bits of a float64.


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


@functools.cache
def _elements_of(dtype: Any) -> tuple[str, int]:
    """The reductions' type for it, and how many of those one value has."""
    if dtype == jax.dtypes.float0:
        return "float32", 0
    return (np.finfo(dtype).dtype.name, 2) if dtype.kind == "c" else (dtype.name, 1)


def _type_of(leaf: Any) -> Any:
    return np.asarray(leaf).dtype if is_number(leaf) else leaf.dtype


def _shape_of(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


class _Flat:
    """Room for a tree's leaves, end to end in one host array for each type."""

    def __init__(self, tree: object, what: str, for_mean: bool) -> None:
        self.leaves, self.structure = flatten(tree, what)
        self._for_mean = for_mean
        self.types = [
            np.dtype(float)
            if for_mean and is_number(leaf)
            else _summed_as(_type_of(leaf), for_mean)
            for leaf in self.leaves
        ]
        self.spans: list[tuple[str, slice]] = []
        sizes: dict[str, int] = {}
        for index, (leaf, dtype) in enumerate(zip(self.leaves, self.types, strict=True)):
            if dtype is None:
                raise InvalidArgumentError(
                    f"{what} has {_type_of(leaf)} at {names_of(tree)[index]!r}, which has no sum"
                )
            group, width = _elements_of(dtype)
            start = sizes.get(group, 0)
            sizes[group] = start + width * math.prod(_shape_of(leaf))
            self.spans.append((group, slice(start, sizes[group])))
        self.arrays = {group: np.empty(sizes[group], jnp.dtype(group)) for group in sorted(sizes)}
        self._parts = [
            self.arrays[group][span].view(dtype).reshape(_shape_of(leaf))
            if dtype.itemsize
            else None
            for leaf, dtype, (group, span) in zip(self.leaves, self.types, self.spans, strict=True)
        ]

    def fill(self, leaves: Sequence[Any]) -> None:
        start_copies(leaves)
        for leaf, part in zip(leaves, self._parts, strict=True):
            if part is not None:
                part[...] = np.asarray(leaf)

    def clear(self) -> None:
        for array in self.arrays.values():
            array.fill(0)

    def reduce(self, step: Step, op: Op, quantized: bool) -> None:
        for name, array in self.arrays.items():
            step.allreduce(array, op, quantized=quantized and "float" in name and name != "float64")

    def tree(self) -> Any:
        """The arrays' contents, in leaves like the tree's. They may share the arrays' memory."""
        leaves = []
        for model, part in zip(self.leaves, self._parts, strict=True):
            if part is None or is_number(model):
                leaves.append(model if part is None else part.item())
                continue
            is_fraction = self._for_mean and part.dtype != model.dtype
            if not is_fraction or jnp.issubdtype(model.dtype, jnp.inexact):
                part = part.astype(model.dtype, copy=False)
            leaves.append(to_device(part, model) if isinstance(model, jax.Array) else part[()])
        return jax.tree.unflatten(self.structure, leaves)


def allreduce(step: Step, tree: object, op: Op, quantized: bool) -> Any:
    flat = _Flat(tree, "the tree", for_mean=False)
    if op not in ("sum", "average") and any(dtype.kind == "c" for dtype in flat.types):
        raise InvalidArgumentError(f"op is {op!r}; complex numbers take 'sum' or 'average'")
    flat.fill(flat.leaves)
    flat.reduce(step, op, quantized)
    return flat.tree()


def weighted_mean(step: Step, tree: object, weight: float, quantized: bool) -> Any:
    if not 0 <= weight < math.inf:
        raise InvalidArgumentError(f"weight is {weight}; it must be finite, and not negative")
    flat = _Flat(tree, "the tree", for_mean=True)
    weights = np.array([weight])
    step.allreduce(weights)
    # After a failure the total may be anything.
    if 0 < weight <= (total := float(weights[0])):
        flat.fill(flat.leaves)
        for array in flat.arrays.values():
            array *= weight / total
    else:
        flat.clear()
    flat.reduce(step, "sum", quantized)
    return flat.tree()


def _sums(lefts: list[Any], rights: list[Any]) -> list[Any]:
    wide = [left.astype(_summed_as(left.dtype, True)) for left in lefts]
    return [left + right.astype(left.dtype) for left, right in zip(wide, rights, strict=True)]


# The first term is the program's, and only a sum is Muster's to overwrite.
_first_sums, _later_sums = jax.jit(_sums), jax.jit(_sums, donate_argnums=0)


class Mean:
    """The mean of `count` trees like `model`, of which each member adds some."""

    def __init__(self, model: object, count: int) -> None:
        self._flat = _Flat(model, _RESULT, for_mean=True)
        self._shapes = list(map(_shape_of, self._flat.leaves))
        self._count = count
        self._terms = 0
        self._totals: list[Any] = []

    def model(self) -> Any:
        """A tree to make a like mean from."""
        return jax.tree.unflatten(self._flat.structure, self._flat.leaves)

    def wait(self) -> None:
        jax.block_until_ready(self._totals)

    def add(self, tree: object) -> None:
        leaves, structure = flatten(tree, _RESULT)
        if structure != self._flat.structure or list(map(_shape_of, leaves)) != self._shapes:
            raise InvalidArgumentError(
                "the function's results for two micro-batches differ in structure or shape"
            )
        self._add(leaves)
        self._terms += 1

    def result(self, step: Step) -> Any:
        if self._terms:
            self._flat.fill(self._totals)
        else:
            self._flat.clear()
        self._totals = []
        self._flat.reduce(step, "sum", quantized=False)
        # Last, because a sum of 16-bit floats is mostly exact, whoever has added which.
        for array in self._flat.arrays.values():
            array /= self._count
        return self._flat.tree()

    def _add(self, leaves: list[Any]) -> None:
        totals, types = self._totals, self._flat.types
        if not self._terms:
            for leaf, dtype in zip(leaves, types, strict=True):
                totals.append(leaf if isinstance(leaf, jax.Array) else np.array(leaf, dtype))
            return
        rows = []
        for row, (total, leaf) in enumerate(zip(totals, leaves, strict=True)):
            if isinstance(total, jax.Array):
                rows.append(row)
                if devices_of(leaf) != devices_of(total):
                    leaves[row] = jax.device_put(leaf, total.sharding)
            elif total.dtype.itemsize:
                total += np.asarray(leaf, total.dtype)
        add = _first_sums if self._terms == 1 else _later_sums
        sums = on_devices(add, [totals[row] for row in rows], [leaves[row] for row in rows])
        for row, total in zip(rows, sums, strict=True):
            totals[row] = total


def _float32_parts(values: NDArray[Any]) -> list[NDArray[np.float32]]:
    if values.dtype == np.float32:
        return [values]
    finite = np.isfinite(values)
    if (largest := np.abs(values[finite]).max(initial=0)) > np.finfo(np.float32).max:
        raise OutOfRangeError(
            f"{_RESULT} has a value of {largest:g}, and an exact mean has the range of float32; "
            "scale it down, or leave out exact"
        )
    parts = [values.astype(np.float32)]
    rest = np.subtract(values, parts[0], where=finite, out=np.zeros_like(values))
    while len(parts) < _FLOAT32_PARTS:
        parts.append(rest.astype(np.float32))
        rest -= parts[-1]
    return parts


class ExactMean(Mean):
    """Its bits do not depend on who has added which."""

    def __init__(self, model: object, count: int) -> None:
        super().__init__(model, count)
        self._spans = {
            name: [span for group, span in self._flat.spans if group == name]
            for name in self._flat.arrays
        }
        self._sums = {
            name: ScaledSum(
                [span.stop - span.start for span in spans],
                count * (1 if name == "float32" else _FLOAT32_PARTS),
            )
            for name, spans in self._spans.items()
        }

    def result(self, step: Step) -> Any:
        for name, total in self._sums.items():
            step.allreduce(total.aligned(step))
            if step._call_failed:
                self._flat.clear()
                break
            total.read(self._flat.arrays[name], self._count)
        return self._flat.tree()

    def _add(self, leaves: list[Any]) -> None:
        self._flat.fill(leaves)
        for name, total in self._sums.items():
            for tensor, span in enumerate(self._spans[name]):
                for part in _float32_parts(self._flat.arrays[name][span]):
                    total.add(tensor, part)
