"""One call of a process group, and the torch Work that reports on it."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import re
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from muster._errors import DeadlineError, MusterError


def explain(name: str, cause: BaseException, names: Sequence[int]) -> Exception:
    """The error for torch, in which ranks are global, and `rank` is the one at fault.

    `names` has the global rank of each that a Muster error may name.
    """
    text, blamed = str(cause) or type(cause).__name__, None
    if isinstance(cause, MusterError):
        known = {str(position): str(rank) for position, rank in enumerate(names)}
        text = re.sub(r"(?<=\brank )\d+", lambda found: known.get(found[0], found[0]), text)
        blamed = None if cause.rank is None else names[cause.rank]
    timed_out = isinstance(cause, DeadlineError)
    because = "" if blamed is None else f" because of rank {blamed}"
    error = dist.DistBackendError(f"{name} failed{' with a timeout' * timed_out}{because}: {text}")
    error.rank, error.timed_out = blamed, timed_out
    error.__cause__ = None if isinstance(cause, MusterError) else cause
    return error


class Task:
    """A call that has been started. When it has ended its results are in place, on a device too.

    It is apart from `Work`, whose attributes belong to torch.
    """

    def __init__(
        self, name: str, inputs: Sequence[torch.Tensor], results: list[torch.Tensor], timeout: float
    ) -> None:
        self.name, self.results, self.timeout = name, results, timeout
        self.source = -1
        self.succeeded = False  # As `state` would say, but with no lock.
        # A task that has no timeout of its own is ended by this, when a wait reaches `timeout`.
        self.expire: Callable[[Task], None] | None = None
        self.state: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._profiled = (
            _start_profiling(name, inputs) if torch.autograd._profiler_enabled() else None
        )

    def end(self, error: Exception | None = None) -> None:
        if self._profiled is not None:
            # The profiler takes an event for asynchronous only if another thread ends it.
            thread = threading.Thread(target=self._profiled.set_result, args=[None])
            thread.start()
            thread.join()
        if error is None:
            self.state.set_result(None)
            self.succeeded = True
        else:
            self.state.set_exception(error)

    def await_end(self) -> None:
        if self.expire and not self.ends_within(self.timeout):
            self.expire(self)
        self.state.exception()

    def ends_within(self, seconds: float) -> bool:
        try:
            self.state.exception(seconds if seconds < threading.TIMEOUT_MAX else None)
        except concurrent.futures.TimeoutError:
            return False
        return True


def _start_profiling(name: str, inputs: Sequence[torch.Tensor]) -> torch.futures.Future[None]:
    """Opens an event that lasts until the future is set."""
    record = torch._C._autograd._record_function_with_args_enter(f"muster:{name}", *inputs)
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)
    return ended


def joined(name: str, tasks: Sequence[Task]) -> Task:
    """A task that ends after all of `tasks`, with their results or the first one's error."""
    results = [tensor for task in tasks for tensor in task.results]
    whole = Task(name, [], results, max((task.timeout for task in tasks), default=math.inf))
    left, lock = set(tasks), threading.Lock()

    def note(task: Task | None) -> None:
        with lock:
            left.discard(task)
            if left:
                return
        errors = (each.state.exception() for each in tasks)
        whole.end(next((each for each in errors if isinstance(each, Exception)), None))

    def expire(_: Task) -> None:
        for task in tasks:
            if task.expire:
                task.expire(task)

    whole.expire = expire
    for task in tasks:
        task.state.add_done_callback(lambda _, task=task: note(task))  # type: ignore[misc]
    if not tasks:
        note(None)
    return whole


def _outcome(state: concurrent.futures.Future[None]) -> int:
    if (error := state.exception()) is None:
        return int(WorkResult.SUCCESS)
    timed_out = getattr(error, "timed_out", False)
    return int(WorkResult.TIMEOUT if timed_out else WorkResult.COMM_ERROR)


@functools.cache
def _succeeded() -> torch.futures.Future[int]:
    future = torch.futures.Future()
    future.set_result(int(WorkResult.SUCCESS))
    return future


class Work(dist.Work):
    """torch's view of a task."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error. If `timeout` runs out it raises too, and the call goes on."""
        task = self._task
        if task.succeeded:
            return True
        if timeout:
            if not task.ends_within(timeout.total_seconds()):
                raise dist.DistBackendError(f"{task.name} timed out: it goes on after {timeout}")
        else:
            task.await_end()
        task.state.result()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._task.state.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._task.state.exception() if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._task.results

    def source_rank(self) -> int:
        return self._task.source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # C++, such as DDP's reducer, would take what `set_exception` gives for a result. It sees
        # an error only if a callback raises it.
        task, ended = self._task, torch.futures.Future()
        future = ended.then(lambda _: self.result())

        def watch() -> None:
            task.await_end()
            ended.set_result(None)

        if task.expire and not task.state.done():
            # It expires only in a wait, and a callback must not hold up the thread that receives.
            threading.Thread(target=watch, name="muster", daemon=True).start()
        else:
            task.state.add_done_callback(lambda _: ended.set_result(None))
        return future

    def get_future_result(self) -> torch.futures.Future[int]:
        """It starts no timeout, because torch's flight recorder asks for that of every call."""
        if self._task.succeeded:
            return _succeeded()
        future = torch.futures.Future()
        self._task.state.add_done_callback(lambda state: future.set_result(_outcome(state)))
        return future
