"""The job's store, as a `torch.distributed.Store`."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import quote, unquote

import torch.distributed as dist

from muster import _job
from muster._errors import DeadlineError, InvalidArgumentError
from muster._job import Job
from muster.torch._store_queue import Queue

# torch's C++ side does not keep the Python half of a store alive, so each stays as long as its job.
_in_use: list[Store] = []
# The value of a key that names a queue. `wait` and `check` then cost other keys no extra request.
_QUEUE = b"\0muster.torch.Store queue\0"


def current_job() -> Job | None:
    return _job._current if _job.is_initialized() else None


@functools.lru_cache(maxsize=256)
def _path(key: str) -> str:
    """One part of a path, even for a key that is empty or has slashes."""
    return "=" + quote(key, safe="")


def _bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _deadline(timeout: timedelta) -> float:
    return time.monotonic() + (timeout.total_seconds() or math.inf)


def _timeout_error(keys: Sequence[str], timeout: timedelta) -> Exception:
    text = f"wait timeout after {timeout.total_seconds():g}s, keys: {', '.join(keys)}"
    return dist.DistStoreError(text)


class Store(dist.Store):
    """A `torch.distributed.Store` whose keys are in a job's coordinator. It is thread-safe.

    Args:
        job: The job. The default is this process's, for which `muster.init()` is called if needed.
        directory: The prefix of the keys in the job's own store.
    """

    def __init__(self, job: Job | None = None, directory: str = "torch") -> None:
        super().__init__()
        self.job = job or current_job() or _job.init()
        self._parent, self._name = self.job.store.with_prefix(directory), "keys"
        self._keys = self._parent.with_prefix(self._name)
        _in_use[:] = [*(each for each in _in_use if not each.job.closed), self]

    def __repr__(self) -> str:
        return f"<muster.torch.Store of {self.job!r}>"

    def _await(self, keys: Sequence[str], timeout: timedelta) -> list[bytes]:
        try:
            return self._keys.get_many(map(_path, keys), timeout or math.inf) if keys else []
        except DeadlineError as error:
            missing = [key for key in keys if _path(key) not in self._keys] or list(keys)
            raise _timeout_error(missing, timeout) from error

    def set(self, key: str, value: bytes | str) -> None:
        self._keys.set(_path(key), value)

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        if len(keys) != len(values):
            raise InvalidArgumentError(f"there are {len(keys)} keys and {len(values)} values")
        if keys:
            self._keys.set_many(dict(zip(map(_path, keys), values, strict=True)))

    def get(self, key: str) -> bytes:
        try:
            return self._keys.get(_path(key), self.timeout or math.inf)
        except DeadlineError as error:
            raise _timeout_error([key], self.timeout) from error

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._await(keys, self.timeout)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        limit = self.timeout if timeout is None else timeout
        deadline = _deadline(limit)
        for key, value in zip(keys, self._await(keys, limit), strict=True):
            if value == _QUEUE and not self._queue(key).wait(deadline):
                raise _timeout_error([key], limit)

    def check(self, keys: Sequence[str]) -> bool:
        for key in keys:
            value = self._keys.try_get(_path(key))
            if value is None or (value == _QUEUE and not self.queue_len(key)):
                return False
        return True

    def add(self, key: str, value: int) -> int:
        return self._keys.add(_path(key), value)

    def compare_set(
        self, key: str, expected_value: bytes | str, desired_value: bytes | str
    ) -> bytes:
        """Does what torch's does. An empty `expected_value` also matches a missing key.

        If the key is missing and `expected_value` is not empty, it returns `expected_value`.
        """
        expected = _bytes(expected_value)
        _, value = self._keys.compare_and_set(_path(key), expected or None, desired_value)
        if value == expected == b"":
            _, value = self._keys.compare_and_set(_path(key), expected, desired_value)
        return expected if value is None else value

    def append(self, key: str, value: bytes | str) -> None:
        done, old = False, self._keys.try_get(_path(key))
        while not done:
            done, old = self._keys.compare_and_set(_path(key), old, (old or b"") + _bytes(value))

    def delete_key(self, key: str) -> bool:
        """Deletes a key. If ranks do so at once, more than one may be told that it was there."""
        if found := _path(key) in self._keys:
            self._keys.delete(_path(key))
        return found

    def list_keys(self) -> list[str]:
        return [unquote(path.rpartition("=")[2]) for path in self._parent.list(self._name)]

    def num_keys(self) -> int:
        return len(self._parent.list(self._name))

    def _queue(self, key: str) -> Queue:
        return Queue(self._parent.with_prefix(f"queues/{_path(key)}"))

    def queue_push(self, key: str, value: bytes | str) -> None:
        self._keys.set(_path(key), _QUEUE)
        self._queue(key).push(_bytes(value))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        value = self._queue(key).pop(_deadline(self.timeout) if block else 0)
        if value is not None:
            return value
        if block:
            raise _timeout_error([key], self.timeout)
        raise dist.QueueEmptyError(f"the queue {key} is empty")

    def queue_len(self, key: str) -> int:
        return len(self._queue(key))

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Store:
        return self

    # The names by which torch's C++ side looks these up.
    deleteKey = delete_key  # noqa: N815
    getNumKeys = num_keys  # noqa: N815
