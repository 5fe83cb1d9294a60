"""The state of a replica of pytrees: its leaves at the last commit, its seed and its positions."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from muster import _jax_layout, _jax_nnx
from muster._errors import FailureError, InvalidArgumentError
from muster._events import logger
from muster._jax_host import HostArrays
from muster._jax_leaves import (
    Signature,
    any_deleted,
    check_leaves,
    describe,
    flatten,
    is_number,
    leaves_as,
    names_of,
    partition,
    signature_of,
)
from muster._jax_random import own_seed
from muster._jax_settings import Settings
from muster._jax_stale import StaleStateGuard
from muster._sampling import Positions


class State:
    """A tree's *parts* are its objects of `flax.nnx`, which change in place, and its other leaves.

    The program gets the parts in new containers, so that a change to those cannot reach the state.
    """

    def __init__(self, tree: object, seed: int | None) -> None:
        self._adopt(tree)
        self._given_seed = None if seed is None else operator.index(seed)
        self.seed = own_seed(self._named()) if self._given_seed is None else self._given_seed
        self.positions = Positions()
        self._settings = Settings(self._named(), _jax_nnx.weights_of(tree))
        self.checkpoint: Callable[[], str | None] = lambda: None  # The one that `load` is given.
        self._committed: int | None = None  # The step whose update is under way.
        self._is_assigned = False
        self._has_trained = False
        self._guard: StaleStateGuard | None = None
        self._host_arrays = HostArrays()
        self._resumed_from: str | None = None

    def _adopt(self, tree: object) -> None:
        self.leaves, self._structure = flatten(tree, "the state")
        self._parts, self._outer_structure = jax.tree.flatten(tree, _jax_nnx.is_object)
        self.has_objects = any(map(_jax_nnx.is_object, self._parts))
        self._names, self._paths = names_of(tree), _jax_layout.paths_of(tree)
        self._first_structure = self._structure
        self._attributes: dict[str, Any] = {}
        self._replaced = [False] * len(self._parts)
        self._checked: Signature | None = None  # Of the last update's leaves.

    def tree(self) -> Any:
        return jax.tree.unflatten(self._outer_structure, self._parts)

    def begin(self) -> None:
        """Takes in what the program has done to its objects since it made the replica."""
        if self.has_objects and not (self._has_trained or self._guard):
            self._adopt(self.tree())

    def begin_attempt(self, step: int) -> None:
        self.positions.begin(step)
        if self._checked is None or self._checked.others:
            self._host_arrays.protect(partition(self.leaves)[1])

    def check_intact(self) -> None:
        if any_deleted(partition(self.leaves)[0]):
            check_leaves(self.leaves, self._structure, "the state")

    def commit(self, step: int) -> None:
        self._committed, self._is_assigned = step, False
        self._host_arrays.release()
        self.positions.apply(self.positions.changes())
        for note in self.positions.notes:
            logger.warning("%s", note)

    def assign(self, tree: object) -> None:
        if self._committed is None or self._is_assigned:
            raise FailureError(
                "the state may be assigned only once after each commit() that returned True"
            )
        self._advance(tree)
        self._is_assigned = True

    def settle(self) -> None:
        """Takes in a committed step's update. Modules that have it in place need no assignment."""
        if self._committed is None:
            return
        if not (self._is_assigned or (self._parts and all(map(_jax_nnx.is_module, self._parts)))):
            raise FailureError(
                f"step {self._committed} was committed, but nothing was assigned to replica.state"
            )
        if self.has_objects:
            self._advance(self.tree())

    def end_attempt(self) -> None:
        self.undo()
        self.settle()
        self._committed = None

    def undo(self) -> None:
        """Puts back what changes in place, unless the attempt has committed."""
        self._host_arrays.restore()
        if self._committed is None and self.has_objects:
            self._fill_parts()

    def save(self) -> object:
        self.settle()
        self.check_intact()
        leaves = {name: self._host_arrays.committed(leaf) for name, leaf in self._named().items()}
        return {
            **_jax_layout.pack(leaves),
            "paths": self._paths,
            "seed": self.seed,
            "positions": self.positions.state_dict(),
            "settings": self._settings.record,
            "attributes": self._attributes,
            "replaced": "".join("01"[each] for each in self._replaced),
        }

    def load(self, saved: dict[str, Any]) -> None:
        what, whose = "this replica's state", "the job's"
        _jax_layout.check_fit(self._named(), saved, what, whose)
        if odd := set(saved["leaves"]) - set(self._names):
            raise FailureError(f"{what} does not match {whose}: only {whose} has {min(odd)!r}")
        self.seed = saved["seed"]
        self.positions.load_state_dict(saved["positions"])
        if (checkpoint := self.checkpoint()) is None:
            self._settings.heal(saved["settings"])
        else:
            self._settings.resume(saved["leaves"], saved["settings"], checkpoint)
            self._take_given_seed(checkpoint)
        if not self._has_trained:
            self._guard = self._guard or StaleStateGuard(self._named())
            self._guard.load(saved["leaves"])
        self._load_leaves(saved)

    def _take_given_seed(self, checkpoint: str) -> None:
        # Replicas go back to a checkpoint if they differ, as they do if each has its own seed.
        is_retry, self._resumed_from = checkpoint == self._resumed_from, checkpoint
        if self._given_seed is None or self._given_seed == self.seed:
            return
        if is_retry:
            logger.warning(
                "the seed %d in %s stays; give all workers the same seed", self.seed, checkpoint
            )
            return
        logger.warning(
            "the seed is now %d, and was %d in %s", self._given_seed, self.seed, checkpoint
        )
        self.seed = self._given_seed

    def _load_leaves(self, saved: dict[str, Any]) -> None:
        # An object that the program replaces is one that it may keep as it is, as for a reference.
        replaced = saved["replaced"] or ""
        if len(replaced) == len(self._parts):
            self._replaced = [each == "1" for each in replaced]
        self._parts = [
            part if _jax_nnx.is_object(part) and not is_replaced else None
            for part, is_replaced in zip(self._parts, self._replaced, strict=True)
        ]
        # One at a time, so that a device frees each old array that the program does not hold.
        for index, name in enumerate(self._names):
            self.leaves[index] = _jax_layout.revive(saved, name, self.leaves[index])
        self._attributes, self._checked = saved["attributes"], None
        self._structure = self._structure_with(self._attributes)
        self._fill_parts()

    def _named(self) -> dict[str, Any]:
        return dict(zip(self._names, self.leaves, strict=True))

    def _fill_parts(self) -> None:
        news = jax.tree.leaves(jax.tree.unflatten(self._structure, self.leaves), _jax_nnx.is_object)
        self._parts = list(map(_jax_nnx.overwrite, self._parts, news))

    def _structure_with(self, attributes: dict[str, Any]) -> Any:
        tree = jax.tree.unflatten(self._first_structure, self.leaves)
        _jax_nnx.set_attributes(tree, attributes)
        return jax.tree.structure(tree)

    def _advance(self, tree: object) -> None:
        """A restarted process must be able to take any later state into its initial one."""
        structure, attributes, placed = self._structure, self._attributes, jax.process_count() > 1
        leaves = leaves_as(structure, tree) if self._checked else None
        if leaves is None or (signature := signature_of(leaves, placed)) != self._checked:
            leaves, structure = flatten(tree, "the new state")
            if structure != self._structure:
                attributes = self._changes_in(tree)
            self._check_fit(leaves)
            signature = signature_of(leaves, placed)
        if guard := self._guard:
            guard.check(dict(zip(self._names, leaves, strict=True)))
        self._guard, self._has_trained, self._checked = None, True, signature
        self.leaves, self._structure, self._attributes = leaves, structure, attributes
        if not self.has_objects:
            self._parts = list(leaves)
            return
        parts = jax.tree.leaves(tree, _jax_nnx.is_object)
        for index, (old, new) in enumerate(zip(self._parts, parts, strict=True)):
            self._replaced[index] |= old is not new and _jax_nnx.is_object(old)
        self._parts = parts

    def _check_fit(self, leaves: list[Any]) -> None:
        for name, before, after in zip(self._names, self.leaves, leaves, strict=True):
            if is_number(before) or is_number(after):  # jit makes an array of a Python number.
                fits = np.shape(before) == np.shape(after)
            else:
                fits = (before.shape, before.dtype) == (after.shape, after.dtype)
            if not fits:
                raise InvalidArgumentError(
                    f"the new state's {name!r} is {describe(after)}, and it was "
                    f"{describe(before)}; a leaf must keep the shape and type that it starts with"
                )

    def _changes_in(self, tree: object) -> dict[str, Any]:
        """The modules' plain values that are not the first ones. All else must be as it was."""
        if odd := set(names_of(tree)) ^ set(self._names):
            difference = (
                f"has {min(odd)!r}" if min(odd) not in self._names else f"lacks {min(odd)!r}"
            )
            raise InvalidArgumentError(
                f"the new state's structure {difference}; the state must start with all its leaves"
            )
        first = _jax_nnx.attributes_of(jax.tree.unflatten(self._first_structure, self.leaves))
        attributes = {
            name: value
            for name, value in _jax_nnx.attributes_of(tree).items()
            if first.get(name, value) != value
        }
        if jax.tree.structure(tree) != self._structure_with(attributes):
            raise InvalidArgumentError(
                f"the new state's structure is {jax.tree.structure(tree)}, and it was "
                f"{self._structure}"
            )
        return attributes
