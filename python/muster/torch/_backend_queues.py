"""Runs the calls on a communicator in order."""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch.distributed as dist

from muster._collectives import Communicator
from muster._errors import MusterError
from muster.torch._backend_work import Task, explain

Call = Callable[[Communicator], object]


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
        self._queue: queue.SimpleQueue[tuple[Task, Call] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # For what follows.
        self._unfinished = 0
        self._thread: threading.Thread | None = None
        self._closed = False
        close_at_exit(self)

    def submit(self, task: Task, call: Call, blocking: bool) -> None:
        """A `blocking` call is made on the caller's thread, if no other is before it."""
        with self._lock:
            if self._closed:
                raise dist.DistBackendError(f"{task.name}: the process group has been closed")
            self._unfinished += 1
            if here := blocking and self._unfinished == 1:
                self._turn.acquire()
            else:
                self._queue.put((task, call))
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name="muster", daemon=True)
                    self._thread.start()
        if here:
            self._run(task, call)
        # A future's callback may wait for the call that it starts, as PowerSGD's does.
        while threading.current_thread() is self._thread and not task.state.done():
            self._run_next()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        if (item := self._queue.get()) is not None:
            self._turn.acquire()
            self._run(*item)
        return item is not None

    def _run(self, task: Task, call: Call) -> None:
        failure = None
        try:
            call(self._prepare(task.timeout))
        except BaseException as error:
            self.abort(error)  # Or the peers would wait for a call that never comes.
            failure = explain(task.name, self._failure or error, self._names)
            if not isinstance(error, Exception):
                raise
        finally:
            self._turn.release()
            with self._lock:
                self._unfinished -= 1
            task.end(failure)

    def _prepare(self, timeout: float) -> Communicator:
        if self._communicator is None and self._failure is None:
            self._communicator = self._connect(timeout, self._aborted)
        if self._failure is not None:
            raise dist.DistBackendError("an earlier call has failed")
        assert self._communicator is not None
        if self._communicator.timeout != timeout:
            self._communicator.timeout = timeout
        return self._communicator

    def abort(self, cause: BaseException) -> None:
        """Fails the calls that are unfinished and all later ones, and so the peers' too."""
        with self._lock:
            self._failure = self._failure or cause
        self._aborted.set()
        if self._communicator is not None:
            with contextlib.suppress(MusterError):  # It is closed.
                self._communicator.abort(str(cause) or type(cause).__name__)

    def close(self, finish: bool = False) -> None:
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


class _Threaded(Protocol):
    def close(self) -> None: ...


_open: weakref.WeakSet[_Threaded] = weakref.WeakSet()
close_at_exit = _open.add


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    for each in list(_open):
        each.close()
