"""Watches that a program's containers still hold the arrays that its replica uses."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from muster._arrays import address_of, library_of
from muster._errors import FailureError
from muster._native import core
from muster._outline import leaves
from muster._sharded import local_of

_DATA_PTR = operator.methodcaller("data_ptr")


class InPlace:
    """Each step checks twice, so the arrays are named only once a container has changed."""

    def __init__(self, *trees: Mapping[str, object]) -> None:
        self._trees = trees
        self._arrays = self._list()  # Held, so that no other object can come to have their ids.
        self._addresses = {(path, address_of(array)) for path, array in self._arrays}
        self._remember(self._arrays)

    def check(self) -> None:
        is_same = core.hold_same(self._containers, self._contents)
        if is_same and list(map(_DATA_PTR, self._tensors)) == self._pointers:
            return
        arrays = self._list()
        if changed := {(path, address_of(array)) for path, array in arrays} ^ self._addresses:
            raise FailureError(
                f"the state's {min(changed)[0]!r} was replaced, added or removed; change arrays "
                "in place, or give the state as callbacks"
            )
        self._remember(arrays)  # The same arrays, in another order or in new containers.

    def _list(self) -> list[tuple[str, object]]:
        return [(path, local_of(leaf)) for tree in self._trees for path, leaf in leaves(tree)]

    def _remember(self, arrays: list[tuple[str, object]]) -> None:
        self._tensors = [array for _, array in arrays if library_of(array) == "torch"]
        self._pointers = list(map(_DATA_PTR, self._tensors))
        self._containers: list[Any] = list(self._trees)
        self._contents: list[tuple[object, ...]] = []
        for container in self._containers:  # Which grows.
            is_sequence = isinstance(container, list | tuple)
            items = tuple(container if is_sequence else itertools.chain(*container.items()))
            self._contents.append(items)
            children = items if is_sequence else items[1::2]
            self._containers += [c for c in children if isinstance(c, Mapping | list | tuple)]
