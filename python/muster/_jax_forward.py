"""What forward passes change in the variables of `flax.nnx`: statistics and random streams.

Each micro-batch starts from the same values and has keys of its own. Their changes are then merged,
so the result does not depend on which member ran which.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from muster import _jax_nnx
from muster._errors import FailureError
from muster._jax_flat import Workspace
from muster._jax_leaves import describe, is_key, is_number, names_of, on_devices, to_device
from muster._jax_merging import (
    Rule,
    check_agreed,
    declared_rule,
    extreme,
    is_integer,
    merged_here,
    rule_of,
)
from muster._jax_random import folded
from muster._jax_reductions import ExactMean, Mean
from muster._step import Step


def _compare(news: list[Any], olds: list[Any]) -> list[Any]:
    return [
        jnp.any(new != old) if is_key(new) else ~jnp.array_equal(new, old, equal_nan=True)
        for new, old in zip(news, olds, strict=True)
    ]


_unequal = jax.jit(_compare)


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


def _like(old: Any, value: Any) -> Any:
    """A merged value, in the type and on the devices of the leaf `old`."""
    dtype = np.asarray(old).dtype
    if is_integer(old) and not is_integer(value):
        value = np.rint(value)
    value = np.asarray(value > 0 if dtype.kind == "b" else value, dtype)
    return value.item() if is_number(old) else to_device(value, old)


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
                "members; call model.eval() first, and return any other values"
            )

    def check_no_metric_changed(self) -> None:
        """For a snapshot of variables that are not in the state."""
        if self._first_change(self._rows(self._nnx.metrics.MetricState)):
            raise FailureError(
                "work that the members share updated an nnx metric that is not in the state, so it "
                "would have only one member's part; give it too, as in Replica((model, optimizer, "
                "metrics)), and reset() it in place of making a new one"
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

    @functools.cached_property
    def _names(self) -> list[str]:
        return names_of(jax.tree.unflatten(self._structure, self._leaves))

    def _name(self, row: int) -> str:
        return self._names[row]

    def _rule(self, row: int) -> Rule:
        if isinstance(owner := self._owners[row], self._nnx.BatchStat | self._nnx.Param):
            leaf = self._leaves[row]
            if not (is_key(leaf) or is_integer(leaf) or declared_rule(owner)):
                return "mean"  # The usual case needs no names, which are slow to find.
        return rule_of(owner, self._leaves[row], self._name(row), self._names)

    def _track(self, rows: Iterable[int]) -> None:
        """Names the variables that `_current`, `_assign` and `reset` deal with."""
        # By id: each variable, its value, and its rows at all of its paths.
        self._variables: dict[int, tuple[Any, Any, list[int]]] = {}
        for row in sorted(rows):
            owner = self._owners[row]
            self._variables.setdefault(id(owner), (owner, owner.get_raw_value(), []))[2].append(row)

    def _current(self) -> list[Any]:
        leaves = list(self._leaves)
        for variable, _, rows in self._variables.values():
            for row, leaf in zip(rows, jax.tree.leaves(variable.get_raw_value()), strict=False):
                leaves[row] = leaf
        return leaves

    def _assign(self, merged: dict[int, Any]) -> None:
        leaves = list(self._leaves)
        for row, value in merged.items():
            leaves[row] = _like(leaves[row], value)
        for variable, value, own in self._variables.values():
            structure = jax.tree.structure(value)
            new = [leaves[row] for row in own[: structure.num_leaves]]
            variable.set_raw_value(jax.tree.unflatten(structure, new))

    def reset(self) -> None:
        for variable, value, _ in self._variables.values():
            variable.set_raw_value(value)

    def _first_change(self, rows: Sequence[int]) -> str | None:
        leaves = jax.tree.leaves(self._tree)
        if len(leaves) != len(self._leaves):
            before = self._names
            raise FailureError(
                f"the state's {min(set(before) ^ set(names_of(self._tree)))!r} came or went during "
                "a step; create all variables before the Replica, and nnx.pop() what is sown"
            )
        changes = _Changes(self._leaves, leaves, rows).found()
        return self._name(min(changes)) if changes else None


class Evaluation(Snapshot):
    """One `step.map`. What each item does to the metrics travels with its result."""

    def __init__(self, tree: object) -> None:
        super().__init__(tree)
        self._metrics = self._rows(self._nnx.metrics.MetricState)
        self._track(self._metrics)

    def take(self) -> list[tuple[int, Any]]:
        """Returns what an item has changed, and undoes that."""
        changes = _Changes(self._leaves, self._current(), self._metrics).found()
        self.reset()
        return [(row, np.asarray(value)) for row, value in changes.items()]

    def merge(self, items: Sequence[list[tuple[int, Any]]]) -> None:
        changes, merged = list(map(dict, items)), {}
        for row in sorted({row for each in changes for row in each}):
            start = np.asarray(self._leaves[row])
            values = [each.get(row, start) for each in changes]
            merged[row] = merged_here(self._rule(row), start, values)
            if merged[row] is None:
                check_agreed(self._owners[row], self._name(row), agreed=False)
        self._assign(merged)


class ForwardPasses(Snapshot):
    """One loop over micro-batches. Call `seed` before each, `collect` after it, then `merge`."""

    def __init__(self, tree: object, outsiders: Snapshot | None, space: Workspace) -> None:
        super().__init__(tree)
        nnx = self._nnx
        self._outsiders, self._space = outsiders, space
        streams = set(self._rows(nnx.RngState))
        fixed = set(self._rows(nnx.Param, nnx.optimizer.OptState)) - self._normalized
        fixed |= set(range(len(self._leaves))) - set(self._rows(nnx.Variable))
        self._fixed = sorted(fixed)
        self._free = sorted(set(range(len(self._leaves))) - fixed - streams)
        self._track({*self._free, *streams})
        self._changes: list[dict[int, Any]] = []
        self._pending: _Changes | None = None

    def collect(self) -> None:
        leaves = self._current()
        for row in self._free:
            old, new = self._leaves[row], leaves[row]
            is_other_type = getattr(old, "dtype", 0) is not getattr(new, "dtype", 1)
            if np.shape(old) != np.shape(new) or (
                is_other_type and is_integer(old) != is_integer(new)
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

    def merge(self, step: Step, count: int, exact: bool) -> None:
        """Gives every member the same values, each by its variable's rule."""
        self._settle()
        self._check()
        if not self._free:
            return
        changed = np.zeros(len(self._leaves), np.uint8)
        changed[[row for changes in self._changes for row in changes]] = 1
        step.allreduce(changed, "max")
        if step._call_failed or not (rows := np.flatnonzero(changed).tolist()):
            return
        rules = {row: self._rule(row) for row in rows}
        added: dict[int, Rule] = {
            row: rule for row, rule in rules.items() if rule in ("mean", "sum", "flag")
        }
        merged = self._added(step, added, count, exact) if added else {}
        merged |= {row: self._chosen(step, row, rules[row]) for row in rows if row not in added}
        if not step._call_failed:
            self._assign(merged)

    def _added(self, step: Step, rules: dict[int, Rule], count: int, exact: bool) -> dict[int, Any]:
        starts = {row: np.asarray(self._leaves[row]) for row in rules}

        def term(changes: dict[int, Any]) -> list[Any]:
            values = [np.asarray(changes.get(row, starts[row])) for row in rules]
            return [
                value if rule == "mean" else np.subtract(value, starts[row], dtype=float)
                for (row, rule), value in zip(rules.items(), values, strict=True)
            ]

        mean = (ExactMean if exact else Mean)(self._space, count)
        mean.begin(mean.model_of(term({})))
        for changes in self._changes:
            mean.add(term(changes))
        return {
            row: value if rule == "mean" else starts[row] + value * count
            for (row, rule), value in zip(rules.items(), mean.result(step), strict=True)
        }

    def _chosen(self, step: Step, row: int, rule: Rule) -> Any:
        start = np.asarray(self._leaves[row])
        values = [np.asarray(changes.get(row, start)) for changes in self._changes]
        found = extreme(step, "min" if rule == "min" else "max", start, values)
        if rule == "same":
            agreed = np.array_equal(found, extreme(step, "min", start, values))
            if not step._call_failed:
                check_agreed(self._owners[row], self._name(row), agreed)
        return found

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
        if self._outsiders and self._outsiders._first_change(range(len(self._outsiders._leaves))):
            raise FailureError(
                "a micro-batch used an nnx.Rngs or changed an nnx.BatchStat that is not in the "
                "state, so the members would have the same random numbers or different statistics; "
                "give the objects themselves, as in Replica((model, optimizer, rngs))"
            )
