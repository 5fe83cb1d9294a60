"""This process's place in the world, and which rank the framework is shown."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from muster import _job
from muster._detection import detect
from muster._native import core
from muster.torch._store import current_job
from muster.torch._world.channel import Alone, Channel, Supply
from muster.torch._world.store_channel import StoreChannel, is_running

if TYPE_CHECKING:
    from muster.torch._world.rounds import Round

# Answers a collective call, from its label and the caller's part.
Collector = Callable[[str, Supply], list[bytes]]

_CONNECT_SECONDS = 1800.0  # As long as DDP waits.


class World:
    """A worker is shown its own rank. While rank 0 is gone, the first worker is shown as rank 0.

    Inside a round's segments, the rank that is shown is always the one whose work is being done.
    """

    def __init__(self) -> None:
        placement = detect()
        self.rank, self.size = placement.rank, placement.world_size
        self.local_rank = int(os.environ.get("LOCAL_RANK") or placement.local_rank)
        self.is_launched = placement.coordinator is not None
        self.main = 0
        self.shown = self.rank
        self.current = self.rank  # Whose data is read.
        self.start = 1  # Which of its rank's processes this is.
        self.round: Round | None = None  # The innermost that is open.
        self.collector: Collector | None = None  # None for a call that all workers make alike.
        # By framework. They are told of each rank that is shown, and of becoming the main worker.
        self.on_show: dict[str, Callable[[], None]] = {}
        self.on_role: dict[str, Callable[[bool], None]] = {}
        self._duties: list[Callable[[int], object]] = []  # Since all workers were last in step.
        self._hosted: list[int] = []
        self.phase = 0  # How many trainings have ended.
        self._channel: Channel | None = None

    @functools.cached_property
    def job(self) -> _job.Job:
        """Not at import, since a loader's worker process may import the script too."""
        job = current_job() or _job.init(recoverable=True, timeout=_CONNECT_SECONDS)
        self.start = job.store.add(f"world/starts/{self.rank}")
        return job

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            self._between_trainings(dict.fromkeys(range(self.size), 1), 0)
        assert self._channel is not None
        return self._channel

    def _between_trainings(self, starts: dict[int, int], main: int) -> None:
        if self.size == 1:
            self.use(Alone(self.rank, 1))
        else:
            job = self.job
            self.use(StoreChannel(job, self.phase, self.start, starts, main))
        self.update_main()

    def use(self, channel: Channel) -> None:
        self._channel = channel
        channel.on_sync, channel.on_change = self._duties.clear, self.update_main

    def before_training(self) -> None:
        if isinstance(channel := self.channel, StoreChannel):
            channel.close()

    def note_training(self) -> None:
        """This worker has the job's state."""
        if self.size > 1:
            self.job.store.set(f"world/trains/{self.rank}", f"{self.phase} {self.start}")

    def after_training(self, starts: dict[int, int], main: int) -> None:
        """`starts` has the workers that have finished it together, and `main` was their first."""
        if self.size > 1:
            self.job.store.set(f"world/{self.phase}/ended", "")
        self.phase += 1
        self._between_trainings(starts, main)

    def drop_out(self) -> None:
        """The script's cleanup may make collective calls, which no other worker is at."""
        self.round = self.collector = None
        self.use(Alone(self.rank, self.size))

    def job_has_state(self) -> bool:
        """Whether the training that this worker is about to begin is under way, or has ended."""
        if not self.is_behind():
            return False
        store = self.job.store
        for key, value in store.list("world/trains").items():
            rank, (phase, start) = int(key.rpartition("/")[2]), map(int, value.split())
            if rank != self.rank and phase == self.phase and is_running(self.job, rank, start):
                return True
        return f"world/{self.phase}/ended" in store

    def is_behind(self) -> bool:
        """Whether this worker is on its way through lines that the job has passed."""
        return isinstance(channel := self.channel, StoreChannel) and channel.is_behind()

    def exchange(self, label: str, part: bytes | Supply) -> list[bytes]:
        """Outside a round's segments, a host gives its own part for the ranks that it hosts."""
        supply = part if callable(part) else lambda _: part
        return (self.collector or self.channel.exchange)(label, supply)

    @property
    def role(self) -> int:
        """A rank 0 that is back only after the end changes places with the worker that saves."""
        return {self.main: 0, 0: self.main}.get(self.rank, self.rank)

    @property
    def shown_local_rank(self) -> int:
        return self.local_rank if self.shown == self.rank else self.shown

    def show(self, rank: int) -> None:
        if rank != self.shown:
            self.shown = rank
            for update in self.on_show.values():
                update()

    def segment(self) -> contextlib.AbstractContextManager[None]:
        """Of the innermost round, if one is open and this is not inside another segment."""
        is_free = self.collector is None or self.collector == self.answer_alone
        return self.round.segment() if self.round and is_free else contextlib.nullcontext()

    def answer_alone(self, label: str, supply: Supply) -> list[bytes]:
        return [supply(rank) for rank in range(self.size)]

    @contextlib.contextmanager
    def answered_by(self, collector: Collector | None, shown: int | None) -> Iterator[None]:
        """Shows the worker's role if `shown` is None."""
        outer = self.collector, self.shown
        self.collector = collector
        self.show(self.role if shown is None else shown)
        try:
            yield
        finally:
            self.collector = outer[0]
            self.show(self.role if self.collector is None else outer[1])

    def as_current_rank(self) -> contextlib.AbstractContextManager[None]:
        """For making a loader, which must have the rank's data whatever the worker's role."""
        return self.answered_by(self.collector, self.current)

    def if_lost(self, repeat: Callable[[int], object]) -> None:
        """For a file that each rank writes now. The host of one that may not live to finish it
        calls `repeat` with that rank."""
        if self.current == self.rank and self.size > 1:
            self._duties.append(repeat)

    def if_main_is_lost(self, repeat: Callable[[], object]) -> None:
        """The same, for what the main worker alone writes now, such as a line of a log."""
        if self.rank != self.main:
            self.if_lost(lambda rank: rank == 0 and repeat())

    def update_main(self, again: bool = False) -> None:
        """After the workers have changed. `again` is for one that has just got the job's state."""
        was_main, self.main = self.rank == self.main, self.channel.main
        if self.collector is None:
            self.show(self.role)
        is_main = self.rank == self.main
        if is_main and self.rank and isinstance(self.channel, StoreChannel):
            core.note_main()
        before, self._hosted = self._hosted, self.channel.hosted
        if is_main == was_main and not again and before == self._hosted:
            return
        with self.answered_by(self.answer_alone, None):
            for update in self.on_role.values() if is_main != was_main or again else ():
                update(is_main)
            duties = self._duties[:]
            for rank in self._hosted:
                for repeat in duties if rank not in before else ():
                    repeat(rank)
            self._duties[:] = duties


@functools.cache
def the_world() -> World:
    return World()
