"""Follows the plain attributes of a framework's objects, such as counters and running sums."""

from __future__ import annotations

import base64
import contextlib
import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from muster._arrays import library_of, to_bytes
from muster._outline import decode, encode, leaves

_SCALARS = frozenset({type(None), bool, int, float, str})
_DICTS = frozenset({dict, defaultdict, OrderedDict, Counter})
_SHORT = 64  # A longer list is taken to change only at its end.
_LARGEST_DICT = 4096
_SMALL_ARRAY = 1 << 16
_LARGEST_ATTRIBUTE = 16 << 20
_UNKNOWN = object()

Key = tuple[str, str]  # An object's name, and the attribute's.
Marks = dict[Key, object]
# An attribute as it is sent and kept: a scalar, or [how, is on the device, bytes, pieces...].
Entry = Any
Entries = dict[str, dict[str, Entry]]
_WHOLE, _APPENDED, _TOO_LARGE = "whole", "appended", "too large"


@dataclasses.dataclass
class Part:
    """An object, and which of its attributes are followed: `names`, or else all but `skipped`."""

    owner: object
    names: Iterable[str] | None = None
    skipped: Container[str] = ()
    blank: Callable[[], None] | None = None  # Gives it the values of a rank that has done nothing.

    def items(self) -> Iterable[tuple[str, Any]]:
        values = vars(self.owner)
        if self.names is not None:
            return [(name, values[name]) for name in self.names if name in values]
        return [item for item in values.items() if item[0] not in self.skipped]


def _element_mark(value: Any) -> object:
    return (id(value), len(value), value) if type(value) is dict else mark(value)


def mark(value: Any) -> object:
    """Is unequal to an earlier one once the value has changed. TypeError: it is not plain."""
    kind = type(value)
    if kind in _SCALARS or kind is bytes:
        return value
    # These hold the value, so that no other can come to have its id.
    if kind is Tensor and not value.is_inference():
        return id(value), value._version, value
    if kind is Tensor or kind is np.ndarray:
        return id(value), to_bytes(value) if value.nbytes <= _SMALL_ARRAY else None, value
    if kind is list or kind is tuple:
        return len(value), tuple(map(_element_mark, value if len(value) <= _SHORT else value[-1:]))
    if kind in _DICTS and len(value) <= _LARGEST_DICT and _SCALARS.issuperset(map(type, value)):
        return [(key, mark(each)) for key, each in value.items()]
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError


def is_plain(value: object) -> bool:
    """An attribute may begin as None, and come to hold an optimizer or a file."""
    with contextlib.suppress(TypeError, RecursionError):
        mark(value)
        return True
    return False


def scan(parts: Mapping[str, Part], marks: Marks) -> Iterator[tuple[Key, Any, object]]:
    """Yields each attribute that differs from its mark, with its value and its new mark."""
    for name, part in parts.items():
        for attribute, value in part.items():
            old = marks.get(key := (name, attribute), _UNKNOWN)
            if old is value:
                continue
            try:
                new = mark(value)
            except (TypeError, RecursionError):
                continue
            if old != new:
                yield key, value, new


def clone(value: Any) -> Any:
    """Changing it leaves the original alone. The elements of long lists are shared."""
    if type(value) is Tensor:
        return value.detach().clone() if value.nbytes <= _LARGEST_ATTRIBUTE else value
    if type(value) is list:
        return list(map(clone, value)) if len(value) <= _SHORT else value.copy()
    if type(value) in _DICTS:
        twin = copy.copy(value)
        dict.update(twin, {key: clone(each) for key, each in value.items()})
        return twin
    return value.copy() if type(value) is np.ndarray else value


def is_small(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _SHORT
    return not library_of(value) or value.nbytes <= _SMALL_ARRAY


def _appended(value: Any, old: Any) -> list[Any] | None:
    if type(value) is not list or type(old) is not tuple or len(old) != 2 or not old[0]:
        return None
    count, tail = old
    is_kept = tuple(map(_element_mark, value[count - len(tail) : count])) == tail
    return value[count:] if is_kept else None


def entry_for(value: Any, old_mark: object = None, known: Entry = None) -> Entry:
    """`known` is what the others have of the value with `old_mark`. TypeError: it is not plain."""
    if type(value) in _SCALARS:
        return value
    tail = _appended(value, old_mark) if isinstance(known, list) else None
    if tail is not None and known[0] == _TOO_LARGE:
        return known
    sent = value if tail is None else tail
    arrays = [leaf for _, leaf in leaves(sent) if library_of(leaf)]
    if sum(each.nbytes for each in arrays) + (known[2] if tail else 0) > _LARGEST_ATTRIBUTE:
        return [_TOO_LARGE]
    data = encode(sent)
    on_device = any(isinstance(each, Tensor) and not each.is_cpu for each in arrays)
    how = _WHOLE if tail is None else _APPENDED
    return [how, on_device, len(data), base64.b64encode(data).decode()]


def merge(entries: Entries, changes: Entries) -> None:
    for name, changed in changes.items():
        known = entries.setdefault(name, {})
        for attribute, entry in changed.items():
            before = known.get(attribute)
            if type(entry) is list and entry[0] == _APPENDED and type(before) is list:
                before[1] |= entry[1]
                before[2] += entry[2]
                before.append(entry[3])
            else:
                known[attribute] = entry


def is_usable(entry: Entry) -> bool:
    return type(entry) is not list or entry[0] != _TOO_LARGE


def _like(own: Any, theirs: Any, device: torch.device | None) -> Any:
    """In the containers that the script has chosen, such as a `defaultdict`."""
    if isinstance(theirs, Tensor):
        return theirs if device is None else theirs.to(device)
    if type(theirs) in (list, tuple):
        return type(theirs)(_like(None, each, device) for each in theirs)
    if not isinstance(theirs, dict):
        return theirs
    known = own if type(own) in _DICTS else {}
    twin = copy.copy(known)
    twin.clear()
    for key, each in theirs.items():
        twin[key] = _like(known.get(key), each, device)
    return twin


def value_of(entry: Entry, own: Any, device: torch.device) -> Any:
    if type(entry) is not list:
        return entry
    value, *rest = (decode(base64.b64decode(piece)) for piece in entry[3:])
    for tail in rest:
        value += tail
    return _like(own, value, device if entry[1] else None)
