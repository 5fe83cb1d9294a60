"""Runs a process group's calls in order, and reports on each through a torch Work."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import queue
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from muster._collectives import Communicator
from muster._errors import MusterError

Call = Callable[[Communicator], object]


class Work(dist.Work):
    """One call. When it is complete its results are in place, on a device too."""

    def __init__(self, name: str, call: Call, results: list[torch.Tensor], timeout: float) -> None:
        super().__init__()
        self.name = name
        self.call: Call | None = call
        self.timeout = timeout
        self.source = -1
        self.state: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error. If `timeout` runs out it raises too, and the call goes on."""
        try:
            self.state.result(timeout.total_seconds() if timeout else None)
        except concurrent.futures.TimeoutError:
            raise dist.DistBackendError(
                f"{self.name} timed out: it goes on after {timeout}"
            ) from None
        return True

    def is_completed(self) -> bool:
        return self.state.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self.state.exception() if self.state.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # C++, such as DDP's reducer, would take what `set_exception` gives for a result. It sees
        # an error only if a callback raises it.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self.state.add_done_callback(lambda _: ended.set_result(None))
        return future


class CallQueue:
    """A communicator and the calls that wait for it. The first failure sticks. Thread-safe.

    `names` has the global rank of each of the communicator's. `connect` is called for the first
    call, with its timeout and an event that asks it to give up.
    """

    def __init__(
        self, names: Sequence[int], connect: Callable[[float, threading.Event], Communicator]
    ) -> None:
        self._names = names
        self._connect = connect
        self._communicator: Communicator | None = None
        self._failure: BaseException | None = None
        self._aborted = threading.Event()
        self._turn = threading.Lock()  # Held during a call.
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # For what follows.
        self._unfinished = 0
        self._thread: threading.Thread | None = None
        self._closed = False
        _queues.add(self)

    def submit(self, work: Work, blocking: bool) -> Work:
        """A `blocking` call is made on the caller's thread, if no other is before it."""
        with self._lock:
            if self._closed:
                raise dist.DistBackendError(f"{work.name}: the process group has been closed")
            self._unfinished += 1
            if here := blocking and self._unfinished == 1:
                self._turn.acquire()
            else:
                self._queue.put(work)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name="muster", daemon=True)
                    self._thread.start()
        if here:
            self._run(work)
        # A future's callback may wait for the call that it starts, as PowerSGD's does.
        while threading.current_thread() is self._thread and not work.state.done():
            self._run_next()
        return work

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        if (work := self._queue.get()) is not None:
            self._turn.acquire()
            self._run(work)
        return work is not None

    def _run(self, work: Work) -> None:
        try:
            self._make(work)
        except BaseException as error:
            self.abort(error)  # Or the peers would wait for a call that never comes.
            if not isinstance(error, Exception):
                raise
        finally:
            failure = self._failure if work.call else None
            work.call = None
            self._turn.release()
            with self._lock:
                self._unfinished -= 1
            if failure:
                work.state.set_exception(self.explain(work.name, failure))
            else:
                work.state.set_result(None)

    def _make(self, work: Work) -> None:
        if self._communicator is None and self._failure is None:
            self._communicator = self._connect(work.timeout, self._aborted)
        if self._failure is not None:
            raise dist.DistBackendError("an earlier call has failed")
        assert self._communicator is not None and work.call is not None
        if self._communicator.timeout != work.timeout:
            self._communicator.timeout = work.timeout
        work.call(self._communicator)
        work.call = None

    def explain(self, name: str, cause: BaseException) -> Exception:
        """The error for torch, in which ranks are global, and `rank` is the one at fault."""
        text, blamed = str(cause) or type(cause).__name__, None
        if isinstance(cause, MusterError):
            names = {str(position): str(rank) for position, rank in enumerate(self._names)}
            text = re.sub(r"(?<=\brank )\d+", lambda found: names.get(found[0], found[0]), text)
            blamed = None if cause.rank is None else self._names[cause.rank]
        because = "" if blamed is None else f" because of rank {blamed}"
        error = dist.DistBackendError(f"{name} failed{because}: {text}")
        error.rank = blamed
        error.__cause__ = None if isinstance(cause, MusterError) else cause
        return error

    def abort(self, cause: BaseException) -> None:
        """Fails the calls that are unfinished and all later ones, and so the peers' too."""
        with self._lock:
            self._failure = self._failure or cause
        self._aborted.set()
        if self._communicator is not None:
            with contextlib.suppress(MusterError):  # It is closed.
                self._communicator.abort(str(cause) or type(cause).__name__)

    def close(self, finish: bool) -> None:
        """Ends the thread and the links, after it has finished or else aborted the calls."""
        with self._lock:
            self._closed = True
            busy = self._unfinished > 0
            self._queue.put(None)
        if busy and not finish:
            self.abort(dist.DistBackendError("the process group was closed during the call"))
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        if self._communicator is not None:
            self._communicator.close()


_queues: weakref.WeakSet[CallQueue] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    for each in list(_queues):
        each.close(finish=False)
