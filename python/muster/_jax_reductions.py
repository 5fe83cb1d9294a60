"""Reduces pytrees over the members, in a flat host array for each type."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from muster._allocator import keep_freed_memory
from muster._arguments import Op, Order
from muster._errors import InvalidArgumentError, OutOfRangeError
from muster._exact import ScaledSum
from muster._jax_flat import Packing, Term, Workspace
from muster._jax_leaves import flatten, leaves_as
from muster._step import Step

_RESULT = "the function's result"
_FLOAT32_PARTS = 3  # So many hold the bits of a float64.
# A CPU adds several terms in one pass, which saves memory traffic and dispatches.
_TERMS_HELD = 4
_BYTES_HELD = 256 << 20


class Model(NamedTuple):
    """A tree without its values."""

    packing: Packing
    structure: Any


def _flatten(space: Workspace, tree: object, what: str, for_mean: bool) -> tuple[Model, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return Model(space.packing(leaves, structure, what, for_mean), structure), leaves


def is_alone(step: Step) -> bool:
    """Whether nobody needs a reduction's values, not even the check that the state changes."""
    if step.members > 1 or step._has_learners:
        return False
    return not step._handle("allreduce").watches_gradients()


def _reduce(
    step: Step, arrays: Mapping[str, Any], op: Op, quantized: bool, order: Order = "fast"
) -> None:
    for name, array in arrays.items():
        is_lossy = quantized and "float" in name and name != "float64"
        step.allreduce(array, op, order=order, quantized=is_lossy)


def _clear(arrays: Mapping[str, Any]) -> None:
    for array in arrays.values():
        array.fill(0)


def _finish_alone(space: Workspace, model: Model, terms: list[Term], count: int | None) -> Any:
    return jax.tree.unflatten(model.structure, space.finish(model.packing, terms, count))


def allreduce(space: Workspace, step: Step, tree: object, op: Op, quantized: bool) -> Any:
    model, leaves = _flatten(space, tree, "the tree", for_mean=False)
    packing, terms = model.packing, [model.packing.term(leaves)]
    if op not in ("sum", "average") and packing.has_complex:
        raise InvalidArgumentError(f"op is {op!r}; complex numbers take 'sum' or 'average'")
    if is_alone(step) and quantized is False:
        empty = {name: np.empty(0, jnp.dtype(name)) for name in packing.sizes}
        _reduce(step, empty, op, quantized)  # For the errors of a wrong call.
        return _finish_alone(space, model, terms, None)
    packing.write(terms, arrays := space.arrays(packing))
    _reduce(step, arrays, op, quantized, "fixed")
    return jax.tree.unflatten(model.structure, space.read(packing, arrays, None))


def weighted_mean(
    space: Workspace, step: Step, tree: object, weight: float, quantized: bool
) -> Any:
    if not 0 <= weight < math.inf:
        raise InvalidArgumentError(f"weight is {weight}; it must be finite, and not negative")
    model, leaves = _flatten(space, tree, "the tree", for_mean=True)
    packing = model.packing
    weights = np.array([weight])
    step.allreduce(weights)
    if is_alone(step) and weight and quantized is False:
        return _finish_alone(space, model, [packing.term(leaves)], None)
    arrays = space.arrays(packing)
    # After a failure the total may be anything.
    if 0 < weight <= (total := float(weights[0])):
        packing.write([packing.term(leaves)], arrays)
        for array in arrays.values():
            array *= weight / total
    else:
        _clear(arrays)
    _reduce(step, arrays, "sum", quantized)
    return jax.tree.unflatten(model.structure, space.read(packing, arrays, None))


class Mean:
    """The mean of `count` like trees, of which each member adds some.

    A member that adds none must `begin` with a model, for the shapes of the result.
    """

    def __init__(self, space: Workspace, count: int) -> None:
        self._space, self._count = space, count
        self.has_begun = False
        self._added = 0
        self._total: Term | None = None  # Muster's own to overwrite, unlike the terms.
        self._terms: list[Term] = []
        self._arrays: dict[str, Any] | None = None  # Once they have the sum.

    def model_of(self, tree: object) -> Model:
        return _flatten(self._space, tree, _RESULT, for_mean=True)[0]

    def begin(self, model: Model) -> None:
        self._model, self._packing, self.has_begun = model, model.packing, True
        # An accelerator has less memory to spare, and takes long to compile for each number.
        is_on_cpu = all(group.is_on_cpu for group in self._packing.groups)
        self._most_held = min(_TERMS_HELD, _BYTES_HELD // (self._packing.nbytes + 1)) * is_on_cpu
        if self._most_held:
            keep_freed_memory()

    def prepare(self, step: Step) -> None:
        """Does all of `result` that needs no other member. More terms may still be added."""
        if self._arrays is not None or not self.has_begun or (self._added and is_alone(step)):
            return
        self._arrays = self._space.arrays(self._packing)
        if terms := self._summands():
            # XLA flushes tiny sums to zero, and one member's bits must not depend on a learner.
            self._packing.write(terms, self._arrays, on_host=step.members > 1)
        else:
            _clear(self._arrays)

    def add(self, tree: object) -> None:
        if self.has_begun:
            leaves = self._leaves_of(tree)
        else:
            model, leaves = _flatten(self._space, tree, _RESULT, for_mean=True)
            self.begin(model)
        self._added, self._arrays = self._added + 1, None
        self._add(self._packing.term(leaves))

    def _leaves_of(self, tree: object) -> list[Any]:
        leaves = leaves_as(self._model.structure, tree)
        if leaves is not None and self._packing.fits(leaves):
            return leaves
        leaves, structure = flatten(tree, _RESULT)
        fitting = self._packing.conform(leaves) if structure == self._model.structure else None
        if fitting is None:
            raise InvalidArgumentError(
                "the function's results for two micro-batches differ in structure or shape"
            )
        return fitting

    def result(self, step: Step) -> Any:
        self.prepare(step)
        if (arrays := self._arrays) is None:
            return _finish_alone(self._space, self._model, self._summands(), self._count)
        self._total, self._terms = None, []
        _reduce(step, arrays, "sum", quantized=False)
        # Divides last, because a sum of 16-bit floats is mostly exact, whoever has added which.
        return self._tree(arrays, self._count)

    def _tree(self, arrays: Mapping[str, Any], count: int | None) -> Any:
        leaves = self._space.read(self._packing, arrays, count)
        return jax.tree.unflatten(self._model.structure, leaves)

    def _summands(self) -> list[Term]:
        return [self._total, *self._terms] if self._total else self._terms

    def _add(self, term: Term) -> None:
        if earlier := self._summands():
            for own, total in zip(term.host, earlier[-1].host, strict=True):
                if own.itemsize:
                    own += total
            earlier[-1].host.clear()
        self._terms.append(term)
        # The last of all terms is added when the sum is divided.
        if len(self._terms) > self._most_held and 1 < self._added < self._count:
            totals = self._total.groups if self._total else [[] for _ in term.groups]
            sums = [
                group.add(totals[index], [each.groups[index] for each in self._terms])
                for index, group in enumerate(self._packing.groups)
            ]
            self._total, self._terms = Term(sums, term.host), []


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

    def begin(self, model: Model) -> None:
        super().begin(model)
        self._slots = {
            name: [slot for slot in self._packing.slots if slot.array == name]
            for name in self._packing.sizes
        }
        spare = self._space.spare_sums.pop((self._packing, self._count), {})
        for total in spare.values():
            total.clear()
        self._sums = spare or {
            name: ScaledSum(
                [slot.stop - slot.start for slot in slots],
                self._count * (1 if name == "float32" else _FLOAT32_PARTS),
            )
            for name, slots in self._slots.items()
        }

    def prepare(self, step: Step) -> None:
        """`add` has done it all."""

    def result(self, step: Step) -> Any:
        arrays = self._space.arrays(self._packing)
        for name, total in self._sums.items():
            step.allreduce(total.aligned(step))
            if step._call_failed:
                _clear(arrays)
                break
            total.read(arrays[name], self._count)
        self._space.keep_sums(self._packing, self._count, self._sums)
        return self._tree(arrays, None)

    def _add(self, term: Term) -> None:
        if list(self._sums) == ["float32"] and (leaves := self._packing.readable(term)):
            for tensor, leaf in enumerate(jax.block_until_ready(leaves)):
                self._sums["float32"].add(tensor, leaf)
            return
        self._packing.write([term], arrays := self._space.arrays(self._packing))
        for name, total in self._sums.items():
            for tensor, slot in enumerate(self._slots[name]):
                for part in _float32_parts(arrays[name][slot.start : slot.stop]):
                    total.add(tensor, part)
