"""Reduces pytrees over the members, in a flat host array for each type."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from muster._arguments import Op
from muster._errors import InvalidArgumentError, OutOfRangeError
from muster._exact import ScaledSum
from muster._jax_flat import Packing, Term, Workspace
from muster._jax_leaves import check_leaves, signature_of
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


def model_of(space: Workspace, tree: object) -> Model:
    """For a mean of such trees."""
    return _flatten(space, tree, _RESULT, for_mean=True)[0]


def is_alone(step: Step) -> bool:
    """Whether nobody needs a reduction's values, not even the check that the state changes."""
    if step.members > 1 or step._has_learners:
        return False
    return not step._handle("allreduce").watches_gradients()


def _reduce(step: Step, arrays: Mapping[str, Any], op: Op, quantized: bool) -> None:
    for name, array in arrays.items():
        step.allreduce(array, op, quantized=quantized and "float" in name and name != "float64")


def _clear(arrays: Mapping[str, Any]) -> None:
    for array in arrays.values():
        array.fill(0)


def _wait(term: Term) -> None:
    for leaves in term.groups:
        jax.block_until_ready(leaves)


def _finish_alone(
    step: Step, model: Model, terms: list[Term], count: int | None = None, op: Op = "sum"
) -> Any:
    packing = model.packing
    # For the errors of a wrong call.
    _reduce(step, {name: np.empty(0, jnp.dtype(name)) for name in packing.sizes}, op, False)
    leaves = packing.finish(terms, count)
    # A step that has not been computed must not commit: a signal could not save its state, and an
    # error would spoil it. The device is busy with the sum while the commit goes on.
    for term in terms:
        _wait(term)
    return jax.tree.unflatten(model.structure, leaves)


def allreduce(space: Workspace, step: Step, tree: object, op: Op, quantized: bool) -> Any:
    model, leaves = _flatten(space, tree, "the tree", for_mean=False)
    packing, terms = model.packing, [model.packing.term(leaves)]
    if op not in ("sum", "average") and packing.has_complex:
        raise InvalidArgumentError(f"op is {op!r}; complex numbers take 'sum' or 'average'")
    if is_alone(step) and quantized is False:
        return _finish_alone(step, model, terms, op=op)
    packing.write(terms, arrays := space.arrays(packing))
    _reduce(step, arrays, op, quantized)
    return jax.tree.unflatten(model.structure, space.read(packing, arrays, None))


def weighted_mean(
    space: Workspace, step: Step, tree: object, weight: float, quantized: bool
) -> Any:
    if not 0 <= weight < math.inf:
        raise InvalidArgumentError(f"weight is {weight}; it must be finite, and not negative")
    model, leaves = _flatten(space, tree, "the tree", for_mean=True)
    packing = model.packing
    if is_alone(step) and weight and quantized is False:
        return _finish_alone(step, model, [packing.term(leaves)])
    weights = np.array([weight])
    step.allreduce(weights)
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
    """The mean of `count` trees like `model`, of which each member adds some."""

    def __init__(self, space: Workspace, model: Model, count: int) -> None:
        self._space, self._model, self._packing = space, model, model.packing
        self._count = count
        self._added = 0
        self._total: Term | None = None  # Muster's own to overwrite, unlike the terms.
        self._terms: list[Term] = []
        # An accelerator has less memory to spare, and takes long to compile for each number.
        is_on_cpu = all(group.is_on_cpu for group in self._packing.groups)
        self._most_held = min(_TERMS_HELD, _BYTES_HELD // (self._packing.nbytes + 1)) * is_on_cpu

    def wait(self) -> None:
        for term in self._summands():
            _wait(term)

    def add(self, tree: object) -> None:
        leaves, structure = jax.tree.flatten(tree)
        fitting: list[Any] | None = leaves
        if signature_of(leaves) != self._packing.signature:
            check_leaves(leaves, structure, _RESULT)
            fitting = self._packing.conform(leaves)
        if fitting is None or structure != self._model.structure:
            raise InvalidArgumentError(
                "the function's results for two micro-batches differ in structure or shape"
            )
        self._added += 1
        self._add(self._packing.term(fitting))

    def result(self, step: Step) -> Any:
        terms, self._total, self._terms = self._summands(), None, []
        if terms and is_alone(step):
            return _finish_alone(step, self._model, terms, self._count)
        arrays = self._space.arrays(self._packing)
        if terms:
            # XLA flushes tiny sums to zero, and one member's bits must not depend on a learner.
            self._packing.write(terms, arrays, on_host=step.members > 1)
        else:
            _clear(arrays)
        del terms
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

    def __init__(self, space: Workspace, model: Model, count: int) -> None:
        super().__init__(space, model, count)
        self._slots = {
            name: [slot for slot in self._packing.slots if slot.array == name]
            for name in self._packing.sizes
        }
        self._sums = {
            name: ScaledSum(
                [slot.stop - slot.start for slot in slots],
                count * (1 if name == "float32" else _FLOAT32_PARTS),
            )
            for name, slots in self._slots.items()
        }

    def wait(self) -> None:
        self._take(keep=0)

    def result(self, step: Step) -> Any:
        self._take(keep=0)
        arrays = self._space.arrays(self._packing)
        for name, total in self._sums.items():
            step.allreduce(total.aligned(step))
            if step._call_failed:
                _clear(arrays)
                break
            total.read(arrays[name], self._count)
        return self._tree(arrays, None)

    def _add(self, term: Term) -> None:
        self._terms.append(term)
        # The device goes on with this micro-batch while the host adds the one before.
        self._take(keep=min(self._most_held, 1))

    def _take(self, keep: int) -> None:
        while len(self._terms) > keep:
            self._packing.write([self._terms.pop(0)], arrays := self._space.arrays(self._packing))
            for name, total in self._sums.items():
                for tensor, slot in enumerate(self._slots[name]):
                    for part in _float32_parts(arrays[name][slot.start : slot.stop]):
                        total.add(tensor, part)
