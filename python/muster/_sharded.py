"""One rank's part of an array that the ranks of a replica share."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from muster._errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedArray:
    """Stands in a replica's state for an array that its ranks hold a part of each.

    A checkpoint then opens with any number of ranks. `muster.torch` does this for a `DTensor`.

    Args:
        local: This rank's part.
        shape: The whole array's shape.
        offset: The index of the part's first element in the whole array.
    """

    local: Any
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        if not hasattr(self.local, "shape"):
            raise TypeError(f"local is a {type(self.local).__name__}; give an array or a tensor")
        for name in ("shape", "offset"):
            value = getattr(self, name)
            numbers = tuple(map(operator.index, value if hasattr(value, "__iter__") else [value]))
            object.__setattr__(self, name, numbers)
        own = tuple(self.local.shape)
        if not len(own) == len(self.shape) == len(self.offset) or not all(
            0 <= start <= whole - size
            for size, start, whole in zip(own, self.offset, self.shape, strict=True)
        ):
            raise InvalidArgumentError(
                f"a part of shape {own} does not fit at {self.offset} in the shape {self.shape}"
            )


def local_of(leaf: Any) -> Any:
    return leaf.local if isinstance(leaf, ShardedArray) else leaf


def with_local(leaf: Any, local: Any) -> Any:
    """The reverse of `local_of`."""
    return dataclasses.replace(leaf, local=local) if isinstance(leaf, ShardedArray) else local
