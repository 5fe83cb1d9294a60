"""Puts a function around a method of one of a framework's objects."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the method first. It is outermost, whatever a subclass has overridden."""
    method = getattr(owner, name)
    if not (isinstance(method, functools.partial) and method.func == around):
        wrapper = functools.partial(around, method)
        vars(owner)[name] = functools.update_wrapper(wrapper, method, updated=())
