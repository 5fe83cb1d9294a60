"""Checks and converts what callers pass."""

import datetime
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, overload

from muster._errors import InvalidArgumentError

Duration: TypeAlias = float | datetime.timedelta
Op: TypeAlias = Literal["sum", "average", "product"] | Literal["min", "max"]
Order: TypeAlias = Literal["fixed"] | Literal["fast"]
Algorithm: TypeAlias = (
    Literal["auto"]
    | Literal["direct", "star", "scatter", "ring", "log", "log-scatter", "tree", "per-host"]
    | Literal["halving"]
)
Transport: TypeAlias = Literal["auto"] | Literal["tcp"] | Literal["shm"]
Hosting: TypeAlias = Literal["auto"] | Literal["hosted"] | Literal["provided"]

# The numbers are those of muster.h, and tests/languages/test_bindings.py holds them equal.
OPS: Mapping[str, int] = {"sum": 0, "max": 1, "min": 2, "product": 3, "average": 4}
ORDERS: Mapping[str, int] = {"fixed": 0, "fast": 1}
ALGORITHMS: Mapping[str, int] = {
    "auto": 0,
    "direct": 1,
    "star": 2,
    "scatter": 3,
    "ring": 4,
    "log": 5,
    "log-scatter": 6,
    "tree": 7,
    "per-host": 8,
    "halving": 9,
}
TRANSPORTS: Mapping[str, int] = {"auto": 0, "tcp": 1, "shm": 2}
HOSTINGS: Mapping[str, int] = {"auto": 0, "hosted": 1, "provided": 2}


@overload
def seconds(name: str, duration: Duration) -> float: ...
@overload
def seconds(name: str, duration: Duration | None, *, optional: bool) -> float | None: ...
def seconds(name: str, duration: object, *, optional: bool = False) -> float | None:
    if duration is None and optional:
        return None
    if type(duration) is float:  # The test for any other number is slow.
        value = duration
    elif isinstance(duration, datetime.timedelta):
        value = duration.total_seconds()
    elif isinstance(duration, float | int | numbers.Real) and not isinstance(duration, bool):
        value = float(duration)
    else:
        raise TypeError(
            f"{name} is {duration!r}; give seconds, a timedelta, or math.inf for no limit"
        )
    if not value >= 0:
        raise InvalidArgumentError(f"{name} is {duration!r}; it must be zero or more")
    return value


def choice(name: str, value: str, choices: Mapping[str, int]) -> int:
    number = choices.get(value)
    if number is None and isinstance(value, str):
        number = choices.get(value.strip().lower())
    if number is None:
        raise InvalidArgumentError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}")
    return number


def flag(name: str, value: object) -> bool:
    """Not `bool(value)`, which would take "no" for True."""
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; give True or False")
    return bool(value)


def texts(name: str, values: Iterable[str]) -> list[str]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} is {values!r}; give a list of strings")
    return list(values)


def lengths(name: str, counts: Iterable[int] | None) -> list[int] | None:
    if counts is None:
        return None
    checked = [operator.index(count) for count in counts]
    for count in checked:
        if not 0 <= count < 2**63:
            raise InvalidArgumentError(f"{name} has {count}, which cannot be a length")
    return checked


def subset(name: str, ids: Iterable[int] | None) -> list[int]:
    """The native calls take an empty list to mean everyone."""
    if ids is None:
        return []
    if not (chosen := list(ids)):
        raise InvalidArgumentError(f"{name} is empty; leave it out to mean everyone")
    return chosen


def at_least(name: str, value: int, least: int) -> int:
    if operator.index(value) < least:
        raise InvalidArgumentError(f"{name} is {value}; it must be at least {least}")
    return int(value)
