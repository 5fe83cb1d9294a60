"""Matches the messages that reach a rank with its receives, by source and tag."""

from __future__ import annotations

import array
import contextlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from muster._collectives import Communicator
from muster._errors import DeadlineError, FailureError, InvalidArgumentError, MusterError
from muster.torch._backend_links import RECEIVER, SENDER, Links
from muster.torch._backend_queues import close_at_exit
from muster.torch._backend_tensors import NUMBERS, Operands
from muster.torch._backend_work import Task, explain

_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def send(link: Communicator, elements: Tensor, tag: int) -> None:
    link.send(array.array("q", [tag, NUMBERS.index(elements.dtype), len(elements)]), RECEIVER)
    link.send(elements, RECEIVER)


def _read_header(link: Communicator) -> tuple[int, torch.dtype, int]:
    link.receive(header := array.array("q", [0, 0, 0]), SENDER)
    tag, kind, count = header
    if not (0 <= kind < len(NUMBERS) and 0 <= count * NUMBERS[kind].itemsize <= _MEMORY):
        raise FailureError(f"a message has the type {kind} and the length {count}")
    return tag, NUMBERS[kind], count


class _Receive(NamedTuple):
    source: int | None  # None for any.
    tag: int
    elements: Tensor
    operands: Operands
    task: Task

    def takes(self, source: int, tag: int) -> bool:
        return self.source in (None, source) and self.tag == tag

    def check(self, dtype: torch.dtype, count: int) -> None:
        if (dtype, count) != (self.elements.dtype, len(self.elements)):
            raise InvalidArgumentError(
                f"the message with tag {self.tag} has {count} elements of {dtype}, but the tensor "
                f"has {len(self.elements)} of {self.elements.dtype}"
            )


class _Message(NamedTuple):
    source: int
    tag: int
    elements: Tensor


class Inbox:
    """A rank's receives. Thread-safe.

    A thread for each source reads its link while a receive could match one of its messages. A
    message goes straight into its tensor, unless it is in the way of a later one: then it is kept.
    """

    def __init__(self, links: Links, names: Sequence[int], rank: int) -> None:
        self._links, self._names, self._rank = links, names, rank
        self._others = [each for each in range(len(names)) if each != rank]
        self._changed = threading.Condition()  # For what follows.
        self._waiting: list[_Receive] = []
        self._kept: list[_Message] = []
        self._readers: dict[int, threading.Thread] = {}
        self._connected: dict[int, Communicator] = {}
        self._failures: dict[int, BaseException] = {}
        close_at_exit(self)

    def receive(
        self, source: int | None, tag: int, elements: Tensor, operands: Operands, task: Task
    ) -> None:
        receive = _Receive(source, tag, elements, operands, task)
        task.source, task.expire = -1 if source is None else source, self._expire
        with self._changed:
            found = (at for at, each in enumerate(self._kept) if receive.takes(*each[:2]))
            if (at := next(found, None)) is not None:
                message = self._kept.pop(at)
            else:
                message = None
                if sources := self._live_sources(receive):
                    self._waiting.append(receive)
                    self._start_readers(sources)
                    self._changed.notify_all()
                    return
        if message is None:
            self._refuse(receive)
        else:
            self._deliver_kept(receive, message)

    def _live_sources(self, receive: _Receive) -> list[int]:
        sources = self._others if receive.source is None else [receive.source]
        return [each for each in sources if each not in self._failures]

    def _start_readers(self, sources: Sequence[int]) -> None:
        for source in sources:
            if source not in self._readers:
                reader = threading.Thread(
                    target=self._read, args=[source], name="muster", daemon=True
                )
                self._readers[source] = reader
                reader.start()

    def _is_wanted(self, source: int) -> bool:
        with self._changed:
            return any(each.source in (None, source) for each in self._waiting)

    def _await_demand(self, source: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: source in self._failures or self._is_wanted(source))
            if source in self._failures:
                raise FailureError("the link has been closed")

    def _read(self, source: int) -> None:
        link = None
        try:
            while link is None:
                self._await_demand(source)
                link = self._links.accept(source, lambda: self._is_wanted(source))
            link.timeout = math.inf  # A source may be silent for long. The receives expire.
            with self._changed:
                self._connected[source] = link
            while True:
                self._await_demand(source)
                self._read_message(source, link)
        except Exception as error:
            self._fail(source, error)
        finally:
            if link is not None:
                link.close()

    def _read_message(self, source: int, link: Communicator) -> None:
        tag, dtype, count = _read_header(link)
        with self._changed:
            self._await_demand(source)  # Another source may have satisfied the receive meanwhile.
            receive = self._claim(source, tag)
        if receive is not None:
            self._deliver(receive, source, dtype, count, lambda into: link.receive(into, SENDER))
            return
        message = _Message(source, tag, torch.empty(count, dtype=dtype, device="cpu"))
        link.receive(message.elements, SENDER)
        with self._changed:
            if (receive := self._claim(source, tag)) is None:
                self._kept.append(message)
                return
        self._deliver_kept(receive, message)

    def _deliver_kept(self, receive: _Receive, message: _Message) -> None:
        source, _, kept = message
        fill = torch.inference_mode()(lambda into: into.copy_(kept))  # It may write any tensor.
        self._deliver(receive, source, kept.dtype, len(kept), fill)

    def _deliver(
        self,
        receive: _Receive,
        source: int,
        dtype: torch.dtype,
        count: int,
        fill: Callable[[Tensor], object],
    ) -> None:
        task = receive.task
        task.source = source
        try:
            receive.check(dtype, count)
            fill(receive.elements)
            receive.operands.finish()
        except Exception as error:
            self._fail(source, error)
            task.end(self._explain(task, source))
        else:
            task.end()

    def _claim(self, source: int, tag: int) -> _Receive | None:
        for at, receive in enumerate(self._waiting):
            if receive.takes(source, tag):
                receive.task.source = source
                return self._waiting.pop(at)
        return None

    def _expire(self, task: Task) -> None:
        with self._changed:
            at = next((at for at, each in enumerate(self._waiting) if each.task is task), None)
            # A receive from any source has one as soon as its message begins to arrive.
            source = task.source
            receive = self._waiting.pop(at) if at is not None and source < 0 else None
        if receive is not None:
            text = f"no rank sent a message with tag {receive.tag} in {task.timeout:g}s"
            task.end(explain(task.name, DeadlineError(text), self._names))
        elif source >= 0 and not task.state.done():
            # The link ends too, or the late message would be taken for the next one.
            error = DeadlineError(f"its message did not arrive in {task.timeout:g}s")
            error.rank = SENDER
            self._fail(source, error)

    def _fail(self, source: int, cause: BaseException) -> None:
        """Ends the link from `source`, and the receives that no other source can satisfy."""
        with self._changed:
            self._failures.setdefault(source, cause)
            link = self._connected.get(source)
            hopeless = [each for each in self._waiting if not self._live_sources(each)]
            self._waiting = [each for each in self._waiting if self._live_sources(each)]
            self._changed.notify_all()
        if link is not None:
            with contextlib.suppress(MusterError):  # It is closed.
                link.abort(str(cause))
        for receive in hopeless:
            self._refuse(receive)

    def _refuse(self, receive: _Receive) -> None:
        """For a receive from any source, the last one to fail is blamed."""
        with self._changed:
            source = next(reversed(self._failures)) if receive.source is None else receive.source
        receive.task.end(self._explain(receive.task, source))

    def _explain(self, task: Task, source: int) -> Exception:
        names = [self._names[self._rank], self._names[source]]
        return explain(task.name, self._failures[source], names)

    def close(self) -> None:
        """Fails the receives that are unfinished and all later ones, and ends the threads."""
        for source in self._others:
            self._fail(source, dist.DistBackendError("the process group has been closed"))
        with self._changed:
            self._kept.clear()
        for reader in self._readers.values():
            if reader is not threading.current_thread():
                reader.join()
