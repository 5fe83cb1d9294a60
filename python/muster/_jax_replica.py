"""The step loop for pytrees."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from muster import _events, _replica
from muster._arguments import Op
from muster._collectives import ExactSum
from muster._errors import FailureError, InvalidArgumentError, OutOfRangeError
from muster._jax_trees import Flat, check_successor, named_leaves, pack, unpack

_Tree = TypeVar("_Tree")


def _widen(tree: Any) -> Any:
    """So that a sum of 16-bit floats is rounded once, and one of bools counts."""

    def widen(leaf: Any) -> Any:
        if not hasattr(leaf, "astype"):
            return float(leaf)
        return leaf if leaf.dtype.name in ("float32", "float64") else leaf.astype(np.float32)

    return jax.tree.map(widen, tree)


def _shapes(tree: object) -> object:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


class _StateHolder:
    """A replica's state, and the step whose update it still lacks."""

    def __init__(self, tree: object) -> None:
        self.keep(tree)

    def keep(self, tree: object) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree)
        self.due: int | None = None

    def tree(self) -> Any:
        """In new containers, so that a change to those before a commit cannot reach the state."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def check(self) -> None:
        if self.due is not None:
            raise FailureError(
                f"step {self.due} was committed, but nothing was assigned to replica.state"
            )

    def save(self) -> object:
        self.check()
        return pack(self.tree())

    def load(self, packed: Any) -> None:
        self.keep(unpack(packed, self.tree()))


class Step:
    """One attempt at one step. It also has every attribute of `muster.Step`, such as `share`.

    Its reductions return new trees, whose values mean nothing unless `commit` then returns True.
    """

    def __init__(self, holder: _StateHolder, step: _replica.Step) -> None:
        self._holder = holder
        self._step = step

    def __repr__(self) -> str:
        return repr(self._step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def allreduce(self, tree: _Tree, op: Op = "sum", *, quantized: bool = False) -> _Tree:
        """Returns the tree with each leaf reduced by `op` over the members.

        It makes one call for each type of leaf. `quantized` sends 8 bits for each element of the
        floats of up to 32 bits.
        """
        flat = Flat(tree, "the tree")
        self._reduce(flat, op, quantized)
        result: _Tree = flat.tree()
        return result

    def mean(self, tree: _Tree, weight: float, *, quantized: bool = False) -> _Tree:
        """Returns the mean of the members' trees, in which this one counts for `weight`.

        The values of a tree of weight zero play no part, even if they are NaN. If all weights are
        zero, so is the mean. `quantized` is as in `allreduce`.
        """
        if not 0 <= (weight := float(weight)) < math.inf:
            raise InvalidArgumentError(f"weight is {weight}; it must be finite, and not negative")
        flat = Flat(tree, "the tree", floating=True)
        weights = np.array([weight])
        self._step.allreduce(weights)
        total = float(weights[0])
        # After a failure the total may be anything.
        self._scale_and_sum(flat, weight / total if 0 < weight <= total else 0.0, quantized)
        result: _Tree = flat.tree()
        return result

    def mean_over(
        self, count: int, function: Callable[[int], _Tree], *, exact: bool = False
    ) -> _Tree:
        """Returns the mean of `function(index)` over `range(count)`. The members share the calls.

        A member whose share is empty calls `function(0)`, for the shapes alone. An `exact` mean has
        the same bits with any members; it is NaN throughout if `ExactSum` refuses a value.
        """
        if count < 1:
            raise InvalidArgumentError(f"count is {count}; a mean needs at least one term")
        share = self._step.share(count)
        first = function(share[0] if share else 0)
        named_leaves(first, "the function's result")
        shapes = _shapes(first)

        def later_terms() -> Iterator[_Tree]:
            for index in share[1:]:
                if self._step.failed:
                    return
                term = function(index)
                if _shapes(term) != shapes:
                    raise InvalidArgumentError(
                        f"the function's results for {share[0]} and {index} differ in structure "
                        "or shape"
                    )
                yield term

        if exact:
            flat = Flat(first, "the function's result", floating=True)
            self._exact_mean(flat, later_terms() if share else None, count)
        else:
            total = _widen(first)
            for term in later_terms():
                total = jax.tree.map(lambda left, right: left + right, total, _widen(term))
            flat = Flat(total, "the function's result", floating=True)
            self._scale_and_sum(flat, 1 / count if share else 0.0, quantized=False)
        result: _Tree = flat.tree(first)
        return result

    def commit(self) -> bool:
        """Returns whether the step committed. If so, assign the next state to `replica.state`."""
        named_leaves(self._holder.tree(), "the state")  # One that is gone must not be voted for.
        committed = self._step.commit()
        self._holder.due = self._step.number if committed else None
        return committed

    def _reduce(self, flat: Flat, op: Op, quantized: bool) -> None:
        for name, array in flat.arrays.items():
            lossy = quantized and name != "float64" and jnp.issubdtype(array.dtype, jnp.floating)
            self._step.allreduce(array, op, quantized=lossy)

    def _scale_and_sum(self, flat: Flat, factor: float, quantized: bool) -> None:
        for array in flat.arrays.values():
            if factor:
                array *= factor
            else:
                array.fill(0)
        self._reduce(flat, "sum", quantized)

    def _exact_mean(self, first: Flat, others: Iterator[object] | None, count: int) -> None:
        """Leaves the mean in `first`, which is itself a term unless `others` is None."""

        def values(flat: Flat) -> Any:
            return np.concatenate([np.empty(0), *flat.arrays.values()], dtype=np.float32)

        mean = values(first)
        total = ExactSum(mean.size + 1, max_terms=count)  # The last element counts refusals.
        try:
            if others is not None:
                total.add(mean)
                for term in others:
                    total.add(values(Flat(term, "the function's result", floating=True)))
        except OutOfRangeError as error:
            _events.logger.warning("the exact mean of step %d is NaN: %s", self.number, error)
            total.array[-1] = 1
        self._step.allreduce(total.array)
        total.read(mean)
        mean /= np.nan if total.array[-1] else count
        for array in first.arrays.values():
            array[:], mean = mean[: array.size], mean[array.size :]


class Replica(_replica.Replica):
    """A `muster.Replica` whose state is a pytree.

    The replica owns the state's JAX arrays, as if they had been donated to it. When it heals or
    resumes it deletes them, so a program that goes on with a stale state gets an error.

    Args:
        state: Any pytree of arrays, random keys and numbers.
        **options: The options of `muster.Replica`, apart from `buffers` and `in_place`.
    """

    def __init__(self, state: object, **options: Any) -> None:
        for name in ("buffers", "in_place"):
            if name in options:
                raise TypeError(f"JAX's arrays never change, so a muster.jax.Replica has no {name}")
        named_leaves(state, "the state")
        # The callbacks hold this and not the replica, which is thus freed when it is dropped.
        self._holder = _StateHolder(state)
        super().__init__((self._holder.save, self._holder.load), **options)

    @property
    def state(self) -> Any:
        """The latest state. Assign to it once after each `commit` that returned True."""
        return self._holder.tree()

    @state.setter
    def state(self, tree: object) -> None:
        if self._holder.due is None:
            raise FailureError(
                "the state may be assigned only once after each commit() that returned True"
            )
        check_successor(self._holder.tree(), tree)
        self._holder.keep(tree)

    def steps(self, total: int) -> _replica.Steps[tuple[Step, Any]]:  # type: ignore[override]
        """As `muster.Replica.steps`, but each attempt comes with the state that it starts from.

        After the loop, the job's final state is `state`.
        """
        return _replica.Steps(lambda: self._with_state(total))

    def _with_state(self, total: int) -> Iterator[tuple[Step, Any]]:
        with contextlib.closing(self._attempts(total)) as attempts:
            for step in attempts:
                yield Step(self._holder, step), self._holder.tree()
                self._holder.check()

    def leave(self) -> bool:
        """Does the same as `muster.Replica.leave`. Assign the last committed state first."""
        self._holder.check()
        return super().leave()
