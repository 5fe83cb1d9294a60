"""How the ranks' messages travel, and which worker speaks for a rank that has none."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Mapping

# Gives a rank's part of an exchange. It may be asked for a rank more than once.
Supply = Callable[[int], bytes]


def assign_hosts(size: int, present: list[int], claims: Mapping[int, int]) -> dict[int, int]:
    """The worker of each rank. Those in `claims` have begun their work, and so keep it."""
    hosts = {0: present[0], **claims, **{rank: rank for rank in present}}
    loads = Counter(hosts.values())
    for rank in range(size):
        if rank not in hosts:
            hosts[rank] = min(reversed(present), key=loads.__getitem__)
            loads[hosts[rank]] += 1
    return hosts


class Channel(abc.ABC):
    """`on_sync` tells that every worker has got this far, and `on_change` of other workers."""

    def __init__(self, rank: int, size: int, present: list[int]) -> None:
        self.rank, self.size = rank, size
        self.on_sync: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self._assign(present, {})

    def _assign(self, present: list[int], claims: Mapping[int, int]) -> None:
        self.present = present
        self.hosts = assign_hosts(self.size, present, claims)
        self.hosted = [v for v in range(self.size) if self.hosts[v] == self.rank != v]

    @property
    def main(self) -> int:
        """The worker that logs and saves."""
        return self.present[0]

    @abc.abstractmethod
    def exchange(self, label: str, supply: Supply, in_round: bool = False) -> list[bytes]:
        """Every rank's part, whoever dies. All workers give the same `label`."""

    def note_progress(self) -> None:  # noqa: B027
        """In long work that makes no exchange."""


class Alone(Channel):
    """For a worker that does every rank's part by itself."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size, [rank])

    def exchange(self, label: str, supply: Supply, in_round: bool = False) -> list[bytes]:
        return [supply(rank) for rank in range(self.size)]
