"""Exchanges before and after training, through the coordinator's store."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping

from muster._errors import AlreadyExistsError, DeadlineError
from muster._job import Job
from muster.torch._world.channel import Channel, Supply

_POLL_SECONDS = 0.2
_LIVE_SECONDS = 0.02
# Before training, rank 0 may have work that all need, such as a download.
_REPLACEMENT_SECONDS = 600.0
_LONGEST_WAIT_SECONDS = 86400.0


def is_running(job: Job, rank: int, start: int | None) -> bool:
    """Whether the rank has a process, which is the one with that number if one is given."""
    if start is not None and job.store.try_get(f"world/starts/{rank}") != b"%d" % start:
        return False
    try:
        return rank in job.live_ranks(_LIVE_SECONDS, [job.rank, rank])
    except DeadlineError:  # It lives, and is not asking the same.
        return True


class StoreChannel(Channel):
    """The first value that is set for a rank counts, so workers need not agree on who is gone.

    The values stay, for a restarted worker to pass the same lines of its script. Those of rounds
    may be large and are deleted, so that worker does all of a round by itself.

    `phase` counts the trainings so far, and `starts` has the workers that take part in this one.
    """

    def __init__(
        self, job: Job, phase: int, start: int, starts: Mapping[int, int], main: int
    ) -> None:
        self._job, self._phase, self._starts, self._first_main = job, phase, starts, main
        self._store = job.store.with_prefix(f"world/{phase}")
        self._is_late = starts.get(job.rank) != start
        super().__init__(job.rank, job.world_size, [job.rank] if self._is_late else sorted(starts))
        self._counts: Counter[str] = Counter()

    @property
    def main(self) -> int:
        return self._first_main if self._is_late else self.present[0]

    def close(self) -> None:
        """As a training begins."""
        self._store.set("closed", "")

    def is_behind(self) -> bool:
        """Whether this worker only repeats what the job has done already."""
        return self._is_late and "closed" in self._store

    def exchange(self, label: str, supply: Supply, in_round: bool = False) -> list[bytes]:
        # By label, since a restarted script may leave out a call, as for a file that is there.
        name = "round" if in_round else label
        self._counts[name] += 1
        keys = [f"{name}/{self._counts[name]}/{rank}" for rank in range(self.size)]
        if self._is_late and (in_round or self._phase or self.is_behind()):
            stored = [None] if in_round else list(map(self._store.try_get, keys))
            return [
                supply(rank) if None in stored else stored[rank] or b"" for rank in range(self.size)
            ]
        parts = self._wait(label, keys, supply, in_round)
        self.on_sync()
        if in_round and self.rank == self.main:
            self._store.delete(f"round/{self._counts[name] - 1}")
        return parts

    def _wait(self, label: str, keys: list[str], supply: Supply, in_round: bool) -> list[bytes]:
        began = time.monotonic()
        is_replaced = os.environ.get("MUSTER_RESTARTS", "none") != "none"
        patience = _REPLACEMENT_SECONDS if is_replaced and not (in_round or self._phase) else 0.0
        supplied: set[int] = set()
        ranks = [self.rank] if self._is_late else [self.rank, *self.hosted]
        while True:
            for rank in [each for each in ranks if each not in supplied]:
                supplied.add(rank)
                with contextlib.suppress(AlreadyExistsError):
                    self._store.set(keys[rank], supply(rank), overwrite=False)
            with contextlib.suppress(DeadlineError):
                return self._store.get_many(keys, _POLL_SECONDS)
            if self.is_behind():
                return [supply(rank) for rank in range(self.size)]
            waited = time.monotonic() - began
            if waited > _LONGEST_WAIT_SECONDS:
                missing = [rank for rank, key in enumerate(keys) if key not in self._store]
                raise DeadlineError(f"ranks {missing} have not come to {label} within a day")
            if waited >= patience:
                ranks = self._take_over(keys, exact=not patience)

    def _take_over(self, keys: list[str], exact: bool) -> list[int]:
        """Looks into the first part that is missing. Returns the ranks to speak for."""
        missing = (rank for rank, key in enumerate(keys) if key not in self._store)
        if (rank := next(missing, None)) is None:
            return []
        worker = rank if self._is_late else self.hosts[rank]
        start = self._starts.get(worker) if exact and not self._is_late else None
        # A worker that has only come to the end of its script has set its key first.
        if worker != self.rank and (
            is_running(self._job, worker, start) or keys[rank] in self._store
        ):
            return []
        if self._is_late:
            return [rank]
        if worker != self.rank:
            self._assign([each for each in self.present if each != worker], {})
            self.on_change()
        return self.hosted
