"""Notices a program that goes on from its first state, and not from the one that the loop yields.

That works until a worker heals or resumes, and then throws the training away. JAX cannot tell what
an array was computed from. But the first update then lies near the first state, and far from the
loaded one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from muster._errors import FailureError
from muster._events import logger
from muster._jax_leaves import first_values, is_key

_LEAVES, _VALUES = 32, 256  # How many are looked at.
_NEARER = 4
_ENOUGH = 4  # Fewer different values can come back to where they began by chance.


def _sample(leaf: Any) -> Any:
    return first_values(leaf, _VALUES).astype(complex)


class StaleStateGuard:
    def __init__(self, first: Mapping[str, Any]) -> None:
        names = [name for name, leaf in first.items() if not is_key(leaf)]
        names.sort(key=lambda name: np.size(first[name]))
        self._first = {name: _sample(first[name]) for name in names[:_LEAVES]}
        self._loaded = self._first

    def load(self, leaves: Mapping[str, Any]) -> None:
        self._loaded = {name: _sample(leaves[name]) for name in self._first}

    def check(self, updated: Mapping[str, Any]) -> None:
        suspects: dict[str, Any] = {}
        for name, first in self._first.items():
            loaded = self._loaded[name]
            if np.array_equal(first, loaded) or not np.isfinite([first, loaded]).all():
                continue
            new = _sample(updated[name])
            from_first, from_loaded = np.linalg.norm(new - first), np.linalg.norm(new - loaded)
            if from_loaded * _NEARER / 2 < from_first:
                return
            if from_first * _NEARER <= from_loaded:
                suspects[name] = loaded - first
        if not suspects:
            return
        message = (
            f"the new state's {next(iter(suspects))!r} seems to follow from the program's first "
            "state, and not from the job's; take the state from the loop, as in `for step, state "
            "in replica.steps(total)`"
        )
        if len(np.unique(np.concatenate(list(suspects.values())))) >= _ENOUGH:
            raise FailureError(message)
        logger.warning("%s", message)
