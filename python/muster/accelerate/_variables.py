"""The numbers that a script's own loop keeps in variables, such as its step or its best loss."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

_PLAIN = frozenset({type(None), bool, int, float, str, np.float32, np.float64, np.int64})
# Before that, a function's `f_locals` is a copy.
_WRITES_THROUGH = sys.version_info >= (3, 13)

Snapshot = dict[str, Any]


def _namespaces(frames: Sequence[FrameType]) -> Iterator[tuple[str, Any, FrameType | None]]:
    """Each with its name, and with its frame if it is a copy of that frame's variables."""
    yield "", frames[0].f_globals, None
    for frame in frames:
        if (values := frame.f_locals) is not frame.f_globals:
            yield f"{frame.f_code.co_name}.", values, None if _WRITES_THROUGH else frame
            if not _WRITES_THROUGH:
                values.clear()  # Or it would keep the last batch's tensors alive.


def read(frames: Sequence[FrameType]) -> Snapshot:
    found = {}
    for prefix, values, _ in _namespaces(frames):
        for name, value in values.items():
            if (kind := type(value)) in _PLAIN:
                found[prefix + name] = value
            elif kind is Tensor and not value.ndim and not value.requires_grad:
                found[prefix + name] = value.clone()
    return found


def changed(now: Snapshot, before: Snapshot) -> Snapshot:
    return {
        name: value
        for name, value in now.items()
        if type(value) is Tensor or name not in before or before[name] is not value
    }


def write(frames: Sequence[FrameType], snapshot: Mapping[str, Any]) -> None:
    for prefix, values, frame in _namespaces(frames):
        for key, value in snapshot.items():
            function, dot, name = key.rpartition(".")
            if function + dot == prefix:
                values[name] = value.clone() if type(value) is Tensor else value
        if frame is not None:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
