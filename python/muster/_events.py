"""Passes log lines and failures from Muster's threads to Python's."""

import contextlib
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable

from muster._errors import MusterError
from muster._native import core

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)

logger = logging.getLogger("muster")

_callbacks: dict[int, Callable[[MusterError], object]] = {}
_callback_ids = itertools.count()
_started = threading.Lock()  # Taken for good by whoever starts the thread.
_delivering = threading.RLock()


def start() -> None:
    """Call before making an object that has threads."""
    if _started.acquire(blocking=False):
        # MUSTER_LOG asks for Muster's own output on stderr, in any language.
        core.capture_log(not os.environ.get("MUSTER_LOG", "").strip())
        threading.Thread(target=_run, name="muster-events", daemon=True).start()


def stop() -> None:
    """Delivers what is left, and leaves the thread no way to log while Python exits."""
    core.capture_log(False)
    deliver()
    _delivering.acquire(timeout=1)


def flush() -> None:
    """Writes out what the process holds, when it is about to die of a signal."""
    deliver()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def deliver() -> None:
    with _delivering:
        lines, failures = core.take_events()
        for level, line in lines:
            logger.log(_LEVELS[level], "%s", line)
        for callback_id, error in failures:
            if callback := _callbacks.pop(callback_id, None):
                threading.Thread(
                    target=callback, args=(error,), name="muster-failure", daemon=True
                ).start()


def add_callback(callback: Callable[[MusterError], object]) -> int:
    callback_id = next(_callback_ids)
    _callbacks[callback_id] = callback
    return callback_id


def remove_callback(callback_id: int) -> None:
    _callbacks.pop(callback_id, None)


def _run() -> None:
    while True:
        core.await_events()
        deliver()


def _reset_in_child() -> None:
    global _started, _delivering
    _started, _delivering = threading.Lock(), threading.RLock()
    _callbacks.clear()


os.register_at_fork(after_in_child=_reset_in_child)
