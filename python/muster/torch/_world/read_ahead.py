"""Has a newcomer read a stream up to the job's place before anyone waits for it."""

from __future__ import annotations

import contextlib
import time

from muster._errors import MusterError
from muster.torch._world.data import RankData
from muster.torch._world.states import States

_POST_SECONDS = 2.0
_CLOSE_SECONDS = 0.5
_MOST_TRIES = 20  # It may read no faster than the job trains.


class ReadAhead:
    """The main worker posts the ranks' states in the store now and then."""

    def __init__(self, states: States) -> None:
        self._states, self._world = states, states.world
        self._key = f"world/{self._world.phase}/states"
        self._posted = time.monotonic()

    def post(self, data: RankData) -> None:
        """Just after the states have been published."""
        world = self._world
        is_due = time.monotonic() - self._posted > _POST_SECONDS
        if is_due and world.rank == world.main and world.size > 1:
            if data.must_read_through:
                with contextlib.suppress(MusterError):  # Training needs no coordinator.
                    world.job.store.set(self._key, self._states.state_dict())
            self._posted = time.monotonic()

    def catch_up(self) -> None:
        states = self._states
        if not self._world.is_behind():
            return
        own = dict(vars(states.record))
        for _ in range(_MOST_TRIES):
            if (posted := self._world.job.store.try_get(self._key)) is None:
                break
            began = time.monotonic()
            states.load_state_dict(posted.decode())
            states.take_places()
            name, index = states.record.reading
            if name in states.data:
                states.data[name].resume()
                states.data[name].move_to(index)
            if time.monotonic() - began < _CLOSE_SECONDS:
                break
        vars(states.record).update(own)
