"""What one DiLoCo member has and the others lack, such as its optimizer's moments.

Each rank keeps checkpoints of that in a folder of its own, inside the job's.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from muster import _events
from muster._errors import MusterError
from muster._native import core
from muster._state import Callbacks, load_checkpoint

_FORMAT = 1
# Writes that no checkpoint of the job's needs may take this share of the time.
_SPARE_TIME = 0.01


class LocalCheckpoints:
    def __init__(self, folder: str, rank: int, shards: int, save: Callable[[], object]) -> None:
        self._job, self._rank, self._shards = folder, rank, shards
        self._own = f"{folder}/local-{rank}"
        self._arrays = Callbacks(lambda: {"format": _FORMAT, "state": save()}, id).save
        self._written: int | None = None
        self._due = 0.0

    def write(self, rounds: int, only_if_cheap: bool = False) -> None:
        """As of so many rounds."""
        began = time.monotonic()
        if rounds == self._written or (only_if_cheap and began < self._due):
            return
        self._written = rounds
        try:
            before = core.find_checkpoints(self._own)
            core.write_checkpoint(self._own, rounds, self._arrays())
            # The job's checkpoint of the round before may not be complete yet.
            wanted = {step for step, _ in core.find_checkpoints(self._job)} | {rounds - 1}
            for step, path in before:
                if step >= rounds or step not in wanted:
                    core.remove_checkpoint(path)
        except MusterError as error:
            _events.logger.warning("rank %d could not save its optimizer: %s", self._rank, error)
        self._due = began + (time.monotonic() - began) / _SPARE_TIME

    def read(self, rounds: int) -> tuple[Any, bool] | None:
        """The nearest state, a peer's if this rank has none, and whether it is the very one."""
        peers = [
            f"{self._job}/{name}"
            for name in core.list_directories(self._job)
            if name.startswith("local-") and name[6:].isdecimal()
            if (int(name[6:]) - self._rank) % self._shards == 0
        ]
        for folder in [self._own, *peers]:
            found = sorted(core.find_checkpoints(folder))
            for step, path in sorted(found, key=lambda each: abs(each[0] - rounds)):
                try:
                    stored = load_checkpoint(path).state
                except MusterError as error:
                    _events.logger.warning("rank %d passes over %s", self._rank, error)
                    continue
                if stored["format"] == _FORMAT:
                    return stored["state"], folder == self._own and step == rounds
        return None
