"""Does a hosted rank's work on a thread, which can stop at each collective call."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from muster.torch._world.channel import Supply
from muster.torch._world.states import HostedRank
from muster.torch._world.world import Collector, World


class _Cancelled(BaseException):
    pass


class StandIn:
    """Only one thread runs at a time: the worker's own waits in `advance`."""

    def __init__(
        self, world: World, view: HostedRank, work: Callable[[], object], device: torch.device
    ) -> None:
        self._world, self.view, self._device = world, view, device
        self.result: object = None
        self.ended = False
        self.calls = 0  # Those that have been answered.
        self.waiting: tuple[str, Supply] | None = None
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._shown: tuple[Collector | None, int] = world.answer_alone, view.rank
        self._own_turn, self._hosts_turn = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=[work], name="muster-rank", daemon=True).start()

    def _run(self, work: Callable[[], object]) -> None:
        try:
            self._own_turn.acquire()
            if self._device.type != "cpu":
                torch.accelerator.set_device_index(self._device.index or 0)
            # A device has one thread for backward passes, and the host's may be waiting on it.
            with torch.autograd.set_multithreading_enabled(False):
                self.result = work()
        except BaseException as error:
            self._error = error
        self.ended = True
        self._hosts_turn.release()

    def pause(self, label: str, supply: Supply) -> None:
        """On its own thread, until the call can be answered."""
        self.waiting = label, supply
        self._hosts_turn.release()
        self._own_turn.acquire()
        self.waiting = None
        if self._is_cancelled:
            raise _Cancelled

    def advance(self) -> None:
        """Until it ends, or makes a call that has no answer yet."""
        if self.ended:
            return
        world = self._world
        hosts = world.collector, world.shown
        self.view.enter()
        world.collector = self._shown[0]
        world.show(self._shown[1])
        try:
            self._own_turn.release()
            self._hosts_turn.acquire()
        finally:
            self._shown = world.collector, world.shown
            self.view.leave()
            world.collector = hosts[0]
            world.show(hosts[1])
        if self._error is not None and not self._is_cancelled:
            raise self._error

    def cancel(self) -> None:
        self._is_cancelled = True
        self.advance()
