"""Arrays that the ranks of one host reduce with no copy."""

from __future__ import annotations

import importlib
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any

from muster._arrays import from_memory
from muster._errors import InvalidArgumentError
from muster._native import core


def shared_array(shape: int | Iterable[int], dtype: Any = "float32") -> Any:
    """Returns zeros in memory that the other ranks of this host can reach.

    An `allreduce` adds such arrays up where they lie, which is much faster. For every other
    purpose it is an ordinary array.

    Args:
        shape: A length, or one for each dimension.
        dtype: One of torch's types gives a tensor, and any other an array of NumPy's.
    """
    lengths = shape if isinstance(shape, Iterable) else [shape]
    sizes = [operator.index(each) for each in lengths]
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"shape is {shape!r}; no length may be negative")
    if type(dtype) is getattr(sys.modules.get("torch"), "dtype", None):
        memory = _allocate(sizes, dtype.itemsize)
        return from_memory("torch", str(dtype).removeprefix("torch."), sizes, memory)
    numpy = importlib.import_module("numpy")
    if (kind := numpy.dtype(dtype)).hasobject:
        raise InvalidArgumentError("a shared array cannot hold Python objects")
    return numpy.ndarray(sizes, kind, _allocate(sizes, kind.itemsize))


def _allocate(sizes: list[int], itemsize: int) -> Any:
    return core.allocate_shared(min(math.prod(sizes) * itemsize, sys.maxsize))
