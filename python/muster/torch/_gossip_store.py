"""The store through which a quorum's process group connects."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from muster._step import Step
from muster.torch._data_plane import GroupError


class GossipStore(dist.Store):
    """Its keys spread over Muster's links, so that no member has to serve it."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self.open()

    def open(self) -> None:
        """For a new quorum, with no keys."""
        self._values: dict[str, bytes] = {}
        self._unsent: dict[str, str] = {}
        self._closed = False

    def set(self, key: str, value: bytes | str) -> None:
        with self._changed:
            self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
            self._unsent[key] = self._values[key].hex()

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        """Only a group's rank 0 calls it, to claim a key that no other sets."""
        if key not in self._values:
            self.set(key, desired)
        return self._values[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
        if not self.check(keys):
            raise GroupError("the quorum ended while its process group was connecting")

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def spread(self, step: Step) -> None:
        with self._changed:
            unsent, self._unsent = self._unsent, {}
        parts = step._use("spread").allgather_bytes(json.dumps(unsent))
        with self._changed:
            for part in parts:
                self._values |= {key: bytes.fromhex(text) for key, text in json.loads(part).items()}
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
