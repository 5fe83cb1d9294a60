"""Closes what a program leaves open when it exits."""

import atexit
import importlib
import itertools
import os
import sys
import weakref
from types import TracebackType
from typing import ClassVar, Generic, NoReturn, Protocol, TypeVar

from muster import _events
from muster._errors import MusterError
from muster._native import core


class Handle(Protocol):
    @property
    def open(self) -> bool: ...
    def close(self) -> None: ...
    def leak(self) -> None: ...


_Handle = TypeVar("_Handle", bound=Handle, covariant=True)
_Self = TypeVar("_Self", bound="Resource[Handle]")

_resources: "weakref.WeakValueDictionary[int, Resource[Handle]]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_hooked_in = 0  # A process id.
_exit_at_once = os._exit


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


class Resource(Generic[_Handle]):
    """The base of the classes that hold sockets or threads."""

    # At exit, those that peers may be waiting on go before those that wait for peers.
    _exit_order: ClassVar[int] = 0

    def __init__(self, handle: _Handle) -> None:
        self._handle = handle
        _resources[next(_numbers)] = self
        _close_before_a_worker_exits()
        _events.deliver()

    @property
    def closed(self) -> bool:
        """True once the object has been closed, and in a forked child."""
        return not self._handle.open

    def close(self) -> None:
        """Frees the object's sockets and threads. It is safe to call again."""
        self._handle.close()

    def _close_after_error(self) -> None:
        self.close()

    def _before_exit(self, crashed: bool) -> None:
        """For what must be done even if the process is ending in an exception."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if _is_failure(error):
            self._close_after_error()
        else:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a muster.{type(self).__name__} cannot be copied or sent to a process")


def _close_before_a_worker_exits() -> None:
    """A process of `multiprocessing` may skip `atexit`, and catches its own exceptions."""
    global _hooked_in
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        importlib.import_module("multiprocessing.util").Finalize(None, _close_all, exitpriority=0)


def _exit_and_tell(status: int) -> NoReturn:
    core.note_exit(status)
    _exit_at_once(status)


def report_exit_status() -> None:
    """Behind a wrapper, `muster run` could not tell an `os._exit(0)` from a kill."""
    if "MUSTER_SUPERVISOR" in os.environ and os._exit is _exit_at_once:
        os._exit = _exit_and_tell


@atexit.register
def _close_all() -> None:
    newest_first = list(_resources.values())[::-1]
    resources = sorted(newest_first, key=lambda each: each._exit_order)
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    crashed = uncaught or _is_failure(sys.exc_info()[1])
    try:
        for resource in resources:
            resource._before_exit(crashed)
        # After an exception nothing waits: the end of the process tells the peers.
        for resource in [] if crashed else resources:
            try:
                resource.close()
            except MusterError as error:
                _events.logger.warning("while exiting: %s", error)
    finally:
        for resource in resources:
            resource._handle.leak()
        _events.stop()
