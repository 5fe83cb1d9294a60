"""What forward passes change in the variables of `flax.nnx`: statistics and random streams.

Each micro-batch starts from the same values and has keys of its own. Their changes are then merged,
so the result does not depend on which member ran which.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from muster import _jax_nnx
from muster._errors import FailureError
from muster._events import logger
from muster._jax_leaves import describe, is_key, is_number, names_of, on_devices, to_device
from muster._jax_random import folded
from muster._jax_reductions import ExactMean, Mean
from muster._replica import Step


def _compare(news: list[Any], olds: list[Any]) -> list[Any]:
    return [
        jnp.any(new != old) if is_key(new) else ~jnp.array_equal(new, old, equal_nan=True)
        for new, old in zip(news, olds, strict=True)
    ]


_unequal = jax.jit(_compare)


@functools.cache
def _warn_once_of_mean(kind: str) -> None:
    logger.warning(
        "the micro-batches change floats in a variable of type %s, which gets the mean of their "
        "values; make it an nnx.BatchStat if that is right, or a MetricState for their sum",
        kind,
    )


class _Changes:
    """Compares values, because `nnx.jit` gives new arrays to all variables. It does not block."""

    def __init__(self, olds: Sequence[Any], news: Sequence[Any], rows: Sequence[int]) -> None:
        self._news = {row: news[row] for row in rows if news[row] is not olds[row]}
        self._flags = on_devices(
            _unequal, list(self._news.values()), [olds[row] for row in self._news]
        )

    def found(self) -> dict[int, Any]:
        flags = zip(self._news.items(), self._flags, strict=True)
        return {row: value for (row, value), differs in flags if np.asarray(differs)}


def _is_integer(leaf: Any) -> bool:
    return not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


class Snapshot:
    """The leaves that a tree with objects has now, or had. A *row* is the position of a leaf."""

    def __init__(self, tree: object, earlier: list[Any] | None = None) -> None:
        self._nnx = _jax_nnx.library()
        self._tree = tree
        self._leaves, self._structure = jax.tree.flatten(tree)
        self._leaves = earlier or self._leaves
        self._owners: list[Any] = []
        self._normalized: set[int] = set()  # Weights that their layer rewrites in each pass.
        wrappers = self._nnx.SpectralNorm, self._nnx.WeightNorm
        stops = self._nnx.Variable, *wrappers
        for node in jax.tree.leaves(tree, lambda node: isinstance(node, stops)):
            if isinstance(node, wrappers):
                start = len(self._owners)
                self._add_owners(*jax.tree.leaves(node, _jax_nnx.is_variable))
                rows = range(start, len(self._owners))
                self._normalized |= {
                    r for r in rows if isinstance(self._owners[r], self._nnx.Param)
                }
            else:
                self._add_owners(node)
        self._rows_by_type: dict[type, list[int]] = {}
        for row, owner in enumerate(self._owners):
            self._rows_by_type.setdefault(type(owner), []).append(row)

    def check_unused(self) -> None:
        """Raises if a forward pass has run."""
        if name := self._first_change(self._rows(self._nnx.BatchStat, self._nnx.RngCount)):
            raise FailureError(
                f"the state's {name!r} changed outside a micro-batch, so the members would have "
                "different statistics or the same random numbers; run the forward passes in "
                "step.mean_over(), or in a loop over step.micro_batches()"
            )

    def undo_shared_work(self, call: str) -> None:
        """Only some members have done it, so it may leave no trace."""
        leaves, structure = jax.tree.flatten(self._tree)
        if structure == self._structure and list(map(id, leaves)) == list(map(id, self._leaves)):
            return
        allowed = self._normalized.union(self._rows(self._nnx.RngState))
        name = self._first_change([row for row in range(len(self._leaves)) if row not in allowed])
        _jax_nnx.overwrite(self._tree, jax.tree.unflatten(self._structure, self._leaves))
        if name:
            raise FailureError(
                f"the function of step.{call}() changed the state's {name!r}, on only some "
                "members; call model.eval() first, and return the values that a metric needs"
            )

    def seed(self, seed: int) -> None:
        """Has the random streams start afresh, with keys that depend on `seed`."""
        rows = self._rows(self._nnx.RngKey)
        for row, key in zip(rows, folded([self._leaves[row] for row in rows], seed), strict=True):
            self._owners[row].set_raw_value(key)
        for row in self._rows(self._nnx.RngCount):
            self._owners[row].set_raw_value(self._leaves[row])

    def _add_owners(self, *nodes: Any) -> None:
        for node in nodes:
            is_single = not _jax_nnx.is_variable(node) or isinstance(
                node.get_raw_value(), jax.Array
            )
            self._owners += [node] * (1 if is_single else len(jax.tree.leaves(node)))

    def _rows(self, *kinds: type) -> list[int]:
        found = (rows for kind, rows in self._rows_by_type.items() if issubclass(kind, kinds))
        return sorted(itertools.chain(*found))

    def _name(self, row: int) -> str:
        return names_of(jax.tree.unflatten(self._structure, self._leaves))[row]

    def _first_change(self, rows: Sequence[int]) -> str | None:
        leaves = jax.tree.leaves(self._tree)
        if len(leaves) != len(self._leaves):
            before = names_of(jax.tree.unflatten(self._structure, self._leaves))
            raise FailureError(
                f"the state's {min(set(before) ^ set(names_of(self._tree)))!r} came or went during "
                "a step; create all variables before the Replica, and nnx.pop() what is sown"
            )
        changes = _Changes(self._leaves, leaves, rows).found()
        return self._name(min(changes)) if changes else None


class ForwardPasses(Snapshot):
    """One loop over micro-batches. Call `seed` before each, `collect` after it, then `merge`."""

    def __init__(self, tree: object, outsiders: Sequence[Any]) -> None:
        super().__init__(tree)
        nnx = self._nnx
        self._outsiders = Snapshot(outsiders)
        streams = set(self._rows(nnx.RngState))
        fixed = set(self._rows(nnx.Param, nnx.optimizer.OptState)) - self._normalized
        fixed |= set(range(len(self._leaves))) - set(self._rows(nnx.Variable))
        self._fixed = sorted(fixed)
        self._free = sorted(set(range(len(self._leaves))) - fixed - streams)
        # By id: each variable that may change, its value, and its rows at all of its paths.
        self._variables: dict[int, tuple[Any, Any, list[int]]] = {}
        for row in sorted({*self._free, *streams}):
            owner = self._owners[row]
            self._variables.setdefault(id(owner), (owner, owner.get_raw_value(), []))[2].append(row)
        self._changes: list[dict[int, Any]] = []
        self._pending: _Changes | None = None

    def collect(self) -> None:
        leaves = list(self._leaves)
        for variable, _, rows in self._variables.values():
            for row, leaf in zip(rows, jax.tree.leaves(variable.get_raw_value()), strict=False):
                leaves[row] = leaf
        for row in self._free:
            old, new = self._leaves[row], leaves[row]
            is_other_type = getattr(old, "dtype", 0) is not getattr(new, "dtype", 1)
            if np.shape(old) != np.shape(new) or (
                is_other_type and _is_integer(old) != _is_integer(new)
            ):
                raise FailureError(
                    f"a micro-batch made the state's {self._name(row)!r} {describe(new)}, and it "
                    f"was {describe(old)}; a leaf must keep the shape and type that it starts with"
                )
        # The device goes on with this micro-batch while the one before is looked at.
        latest = _Changes(self._leaves, leaves, self._free)
        self._settle()
        self._pending = latest
        self.reset()

    def reset(self) -> None:
        for variable, value, _ in self._variables.values():
            variable.set_raw_value(value)

    def merge(self, step: Step, count: int, exact: bool) -> None:
        """Gives every member the mean of the statistics, and the sum of the counts."""
        self._settle()
        self._check()
        if not self._free:
            return
        changed = np.zeros(len(self._leaves), np.uint8)
        changed[[row for changes in self._changes for row in changes]] = 1
        step.allreduce(changed, "max")
        if step.failed or not (rows := np.flatnonzero(changed).tolist()):
            return
        sums = {row for row in rows if self._is_summed(row)}
        starts = {row: np.asarray(self._leaves[row]) for row in rows}

        def term(changes: dict[int, Any]) -> list[Any]:
            values = [np.asarray(changes.get(row, starts[row])) for row in rows]
            return [
                np.subtract(value, starts[row], dtype=float) if row in sums else value
                for row, value in zip(rows, values, strict=True)
            ]

        mean = (ExactMean if exact else Mean)(term({}), count)
        for changes in self._changes:
            mean.add(term(changes))
        values = mean.result(step)
        if step.failed:
            return
        leaves = list(self._leaves)
        for row, value in zip(rows, values, strict=True):
            old = self._leaves[row]
            if row in sums:
                value = starts[row] + value * count
                value = np.rint(value) if _is_integer(old) else value
            value = np.asarray(value > 0 if starts[row].dtype == bool else value, starts[row].dtype)
            leaves[row] = value.item() if is_number(old) else to_device(value, old)
        for variable, value, own in self._variables.values():
            structure = jax.tree.structure(value)
            new = [leaves[row] for row in own[: structure.num_leaves]]
            variable.set_raw_value(jax.tree.unflatten(structure, new))

    def _settle(self) -> None:
        if self._pending:
            self._changes.append(self._pending.found())
        self._pending = None

    def _check(self) -> None:
        if name := self._first_change(self._fixed):
            raise FailureError(
                f"a micro-batch changed the state's {name!r}; have it return the gradients, and "
                "update with their mean after step.commit(). What a forward pass changes must be "
                "in an nnx.Variable that is no nnx.Param, such as an nnx.BatchStat"
            )
        if self._outsiders._first_change(range(len(self._outsiders._leaves))):
            raise FailureError(
                "a micro-batch used an nnx.Rngs or changed an nnx.BatchStat that is not in the "
                "state, so the members would have the same random numbers or different statistics; "
                "give the objects themselves, as in Replica((model, optimizer, rngs))"
            )

    def _is_summed(self, row: int) -> bool:
        if is_key(self._leaves[row]):
            raise FailureError(
                f"a micro-batch changed the key {self._name(row)!r}, and keys have no mean; draw "
                "from an nnx.Rngs, or from step.key()"
            )
        if not isinstance(owner := self._owners[row], self._nnx.metrics.MetricState):
            is_count = _is_integer(self._leaves[row])
            if not (is_count or isinstance(owner, self._nnx.BatchStat | self._nnx.Param)):
                _warn_once_of_mean(type(owner).__name__)
            return is_count
        if (name := self._name(row)).split("/")[-2:] == ["m2", "value"]:
            raise FailureError(
                f"a micro-batch changed {name!r}, and a Welford metric has no sum; update it after "
                "step.commit()"
            )
        return True
