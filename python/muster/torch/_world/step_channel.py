"""Exchanges during training, over the links of a replica's steps."""

from __future__ import annotations

import json
from collections.abc import Callable

from muster._errors import FailureError
from muster._replica import Replica
from muster._step import Step
from muster.torch._world.channel import Channel, Supply


class StepChannel(Channel):
    """A step is irreversible: after a failure, each worker goes on from where it is.

    An exchange may end on some workers and fail on others. The former pass its result on.
    """

    def __init__(
        self, replica: Replica, total: int, start: int, on_quorum: Callable[[Step], None]
    ) -> None:
        super().__init__(replica.rank, replica.world_size, list(range(replica.world_size)))
        self._handle, self._total, self._start = replica._handle, total, start
        self.on_quorum = [on_quorum]
        self.before_exchange: Callable[[], None] = lambda: None
        self.step = Step(replica, (0, 0, 0, 0, -1, False, False, False, False, False, False, False))
        self.starts: dict[int, int] = {}  # Which of its rank's processes each worker is.
        self.was_passed_on = False  # The last result is from a quorum that has ended.
        self._exchanges = 0  # In this step.
        self._last: list[bytes] = []

    def begin_step(self) -> bool:
        """Lets newcomers in. Returns False if the job has finished."""
        if not (attempt := self._handle.next(self._total)):
            return False
        self._handle.mark_irreversible()
        is_new = attempt[4] != self.step.quorum
        self.step._enter(attempt)
        self._exchanges, self._last = 0, []
        if is_new and not self._sync(keeps_claims=False):
            self._rejoin(keeps_claims=False)
        return True

    def commit(self, stop: bool = False) -> None:
        while True:
            if stop:
                self._handle.stop()
            if self._handle.commit():
                return
            self._next_attempt(keeps_claims=True)
            self.on_change()

    def exchange(self, label: str, supply: Supply, in_round: bool = False) -> list[bytes]:
        while (parts := self.attempt(label, supply)) is None:
            pass
        return parts

    def attempt(self, label: str, supply: Supply) -> list[bytes] | None:
        """None if the workers have changed, and the exchange must be made again."""
        self.before_exchange()
        ranks = [] if self._handle.call_failed() else [self.rank, *self.hosted]
        parts = [supply(rank) for rank in ranks]
        head = json.dumps([label, ranks, list(map(len, parts))]).encode()
        messages = self._handle.allgather_bytes(b"".join([head, b"\n", *parts]))
        self.was_passed_on = self._handle.call_failed()
        if not self.was_passed_on:
            self._exchanges += 1
            self._last = messages
            self.on_sync()
            return self._parts(label)
        before = self._exchanges
        self._rejoin(keeps_claims=True)
        if self._exchanges > before:
            self.on_sync()
        self.on_change()
        return self._parts(label) if self._exchanges > before else None

    def note_progress(self) -> None:
        self._handle.keep_alive(0.0)

    def _parts(self, label: str) -> list[bytes]:
        parts = [b""] * self.size
        for message in self._last:
            start = message.index(b"\n") + 1
            theirs, ranks, sizes = json.loads(message[:start].decode())
            if theirs != label:
                raise FailureError(
                    f"in step {self.step.number}, rank {self.rank} is at {label} and rank "
                    f"{ranks[0]} is at {theirs}; every rank must make the same collective calls"
                )
            for rank, size in zip(ranks, sizes, strict=True):
                parts[rank] = message[start : start + size]
                start += size
        return parts

    def _rejoin(self, keeps_claims: bool) -> None:
        self._handle.commit()  # It only ends the attempt, which has failed.
        self._next_attempt(keeps_claims)

    def _next_attempt(self, keeps_claims: bool) -> None:
        while True:
            attempt = self._handle.next(self._total)
            assert attempt is not None  # The job cannot finish in the middle of this step.
            self.step._enter(attempt)
            if self._sync(keeps_claims):
                return
            self._handle.commit()

    def _sync(self, keeps_claims: bool) -> bool:
        """The first thing in a quorum. Returns whether that still holds."""
        for call in self.on_quorum:
            call(self.step)
        own = [self.rank, self._start, self._exchanges, self.hosted if keeps_claims else []]
        workers = [json.loads(each) for each in self._handle.allgather_bytes(json.dumps(own))]
        if self._handle.call_failed():
            return False
        counts = [count for _, _, count, _ in workers]
        if min(counts) < (most := max(counts)):
            source = counts.index(most)
            last = self._last if source == self.step.member_index else []
            head = json.dumps(list(map(len, last))).encode()
            messages = self._handle.allgather_bytes(b"".join([head, b"\n", *last]))
            if self._handle.call_failed():
                return False
            head, _, rest = messages[source].partition(b"\n")
            self._exchanges, self._last = most, []
            for size in json.loads(head):
                self._last.append(rest[:size])
                rest = rest[size:]
        self.starts = {rank: start for rank, start, _, _ in workers}
        claims = {each: rank for rank, _, _, hosted in workers for each in hosted}
        self._assign(sorted(self.starts), claims)
        return True
