"""The state's NumPy arrays, which unlike JAX's can be changed in place before a commit."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_LARGEST_COPY = 2**16  # Bytes. To copy more would slow each step.


def _is_small(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.nbytes <= _LARGEST_COPY


def _can_unlock(array: Any) -> bool:
    """Not if its memory belongs to another library."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True


class HostArrays:
    """During an attempt it has copies of the small arrays, and the large ones are read-only."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._locked: list[Any] = []

    def protect(self, leaves: Iterable[Any]) -> None:
        self.release()
        arrays = [each for each in leaves if isinstance(each, np.ndarray) and each.flags.writeable]
        for array in arrays:
            if _is_small(array) or not _can_unlock(array):
                self._copies[id(array)] = array, array.copy()
            else:
                self._locked.append(array)
        for array in self._locked:
            array.flags.writeable = False

    def committed(self, leaf: Any) -> Any:
        """For a save, which may run on another thread while an attempt begins."""
        now = leaf.copy() if _is_small(leaf) else leaf
        return self._copies.get(id(leaf), (leaf, now))[1]

    def restore(self) -> None:
        for array, copy in self._copies.values():
            array[...] = copy
        self.release()

    def release(self) -> None:
        # A view can be written only if its base can.
        for array in sorted(self._locked, key=lambda each: isinstance(each.base, np.ndarray)):
            array.flags.writeable = True
        self._copies, self._locked = {}, []
