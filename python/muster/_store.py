"""The key-value store."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from muster._arguments import Duration, seconds, texts

if TYPE_CHECKING:
    from muster import _core

Value: TypeAlias = bytes | bytearray | memoryview | str


class Store:
    """A view of the job's key-value store, from `Job.store` or `CoordinationClient.store`.

    Keys are paths: slashes at the ends and repeated ones do not count. Values are bytes, and a
    `str` is stored as UTF-8. Thread-safe.
    """

    def __init__(self, handle: _core.Store, prefix: str = "", owner: object = None) -> None:
        self._handle = handle
        self._owner = owner  # A client shuts down when nothing holds it.
        self._prefix = prefix

    def __repr__(self) -> str:
        return f"<muster.Store prefix={self._prefix!r}>"

    def __contains__(self, key: str) -> bool:
        return self.try_get(key) is not None

    def set(self, key: str, value: Value, *, overwrite: bool = True) -> None:
        """Sets the key. Without `overwrite`, a key that exists raises `AlreadyExistsError`."""
        self._handle.set_many({key: value}, bool(overwrite))

    def set_many(self, entries: Mapping[str, Value], *, overwrite: bool = True) -> None:
        """Sets all the entries at once, or none of them. `overwrite` is as in `set`."""
        self._handle.set_many(dict(entries), bool(overwrite))

    def get(self, key: str, timeout: Duration = 300.0) -> bytes:
        """Waits until the key exists, and returns its value. After `timeout` it raises."""
        return self._handle.get_many([key], seconds("timeout", timeout))[0]

    def get_many(self, keys: Iterable[str], timeout: Duration = 300.0) -> builtins.list[bytes]:
        """Waits up to `timeout` until all the keys exist, and returns their values in order."""
        return self._handle.get_many(texts("keys", keys), seconds("timeout", timeout))

    def try_get(self, key: str) -> bytes | None:
        """Returns the value without waiting, or None if the key does not exist."""
        return self._handle.try_get(key)

    def list(self, directory: str) -> dict[str, bytes]:
        """Returns a dict of every full key below `directory`, at any depth, in byte order."""
        return self._handle.list_directory(directory)

    def delete(self, key: str) -> None:
        """Removes the key and everything below it. It is no error if there is none."""
        self._handle.delete(key)

    def add(self, key: str, amount: int = 1) -> int:
        """Atomically adds `amount` to a 64-bit decimal integer, and returns the sum.

        A missing key counts as zero.
        """
        return self._handle.add(key, amount)

    def compare_and_set(
        self, key: str, expected: Value | None, desired: Value
    ) -> tuple[bool, bytes | None]:
        """Sets the key if its value is `expected`, where None means that it is missing.

        Returns whether it did, and the value that the key has now.
        """
        return self._handle.compare_and_set(key, expected, desired)

    def with_prefix(self, prefix: str) -> Store:
        """Returns a view in which "key" stands for this view's "prefix/key"."""
        path = f"{self._prefix}/{prefix}".strip("/")
        return Store(self._handle.with_prefix(prefix), path, self._owner)
