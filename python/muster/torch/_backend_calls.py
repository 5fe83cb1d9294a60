"""The calls of a process group, as torch names them."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._collectives import Communicator
from muster._errors import DeadlineError, InvalidArgumentError, MusterError
from muster.torch import _backend_inbox
from muster.torch._backend_inbox import Inbox
from muster.torch._backend_links import Links, Rendezvous
from muster.torch._backend_parts import gather_parts, scatter_parts
from muster.torch._backend_queues import Call, CallQueue
from muster.torch._backend_reductions import reduction, sum_sparse
from muster.torch._backend_tensors import Operands, lengths
from muster.torch._backend_work import Task, Work, explain, joined

_POLL_SECONDS = 0.05

Tensors = Sequence[Tensor]
Options = Any  # One of torch's classes, such as AllreduceOptions; or None.


def _op(opts: Options) -> dist.ReduceOp:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Options) -> int:
    return 0 if opts is None else int(opts.rootRank if hasattr(opts, "rootRank") else opts)


def _only(items: Sequence[Any]) -> Any:
    """torch's lists have an item for each of a process's devices, and there is always one."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise InvalidArgumentError(f"the muster backend takes one tensor here, not {len(items)}")
    return items[0]


class GroupCalls:
    """What torch's `Backend` and `ProcessGroup` have in common.

    Collectives run one after another. Messages in each direction between two ranks have a link and
    threads of their own, from their first use, so that they wait for nothing else.
    """

    def _connect(
        self, store: dist.Store, names: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        """`names` has the global rank of each of the group's."""
        self._names, self._rank, self._size = names, rank, len(names)
        self.set_timeout(timeout)
        self._links = Links(Rendezvous(store, names, rank, timeout))
        self._inbox = Inbox(self._links, names, rank)
        self._lock = threading.Lock()
        self._outboxes: dict[int, CallQueue] | None = {}  # None once closed.
        self._coalesced: list[Task] | None = None
        self._collectives = self._monitored_barriers = 0
        self._all = CallQueue(names, lambda *_: communicator)
        try:
            communicator = self._links.connect_all(self._timeout)
        except MusterError as error:
            raise explain("connecting", error, names) from None
        self.barrier().wait()  # Rank 0 may have the store, and the others may still be reading it.

    def _task(self, name: str, opts: Options, inputs: Tensors, results: list[Tensor]) -> Task:
        limit = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", timedelta())
        own = limit.total_seconds()  # Negative if it is not set.
        task = Task(name, inputs, results, own if own > 0 else self._timeout)
        if self._coalesced is not None:
            self._coalesced.append(task)
        return task

    def _start(
        self,
        name: str,
        opts: Options,
        operands: Operands,
        *calls: Call,
        queue: CallQueue | None = None,
    ) -> Work:
        def make(communicator: Communicator) -> None:
            for call in calls:
                call(communicator)
            operands.finish()

        task = self._task(name, opts, operands.inputs, operands.results)
        self._collectives += queue is None
        (queue or self._all).submit(task, make, blocking=not getattr(opts, "asyncOp", True))
        return Work(task)

    def _get_sequence_number_for_group(self) -> int:
        """With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch compares it among the ranks."""
        return self._collectives

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        tasks, self._coalesced = self._coalesced or [], None
        return Work(joined("coalesced", tasks))

    def _each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self._size:
            raise InvalidArgumentError(f"a list has {len(tensors)} tensors for {self._size} ranks")
        return tensors

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        if (tensor := _only(tensors)).is_sparse:
            operands = Operands()
            operands.inputs = operands.results = [tensor]
            return self._start("sparse_all_reduce", opts, operands, sum_sparse(tensor, _op(opts)))
        return self.allreduce_coalesced([tensor], opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        operands = Operands()
        array, op = operands.update(*tensors), reduction(_op(opts), tensors[0].dtype)
        return self._start("all_reduce", opts, operands, lambda comm: op.allreduce(comm, array))

    def reduce(self, tensors: Tensors, opts: Options = None) -> Work:
        operands, tensor, root = Operands(), _only(tensors), _root(opts)
        op = reduction(_op(opts), tensor.dtype)
        array = operands.update(tensor) if root == self._rank else operands.read(tensor)
        return self._start("reduce", opts, operands, lambda comm: op.reduce(comm, array, root))

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        operands, tensor, root = Operands(), _only(tensors), _root(opts)
        array = operands.read(tensor) if root == self._rank else operands.write(tensor)
        operands.inputs = operands.results = [tensor]
        return self._start("broadcast", opts, operands, lambda comm: comm.broadcast(array, root))

    def _allgather(self, operands: Operands, outputs: Tensors, input: Tensor) -> Call:
        own, whole, counts = operands.read(input), operands.write(*outputs), lengths(outputs)
        return lambda comm: comm.allgather(own, whole, counts if len(set(counts)) > 1 else None)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        operands = Operands()
        call = self._allgather(operands, self._each(_only(outputs)), _only(inputs))
        return self._start("all_gather", opts, operands, call)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None
    ) -> Work:
        operands = Operands()
        pairs = zip(zip(*self._each(outputs), strict=True), inputs, strict=True)
        calls = [self._allgather(operands, output, input) for output, input in pairs]
        return self._start("all_gather", opts, operands, *calls)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        operands, pairs = Operands(), zip(outputs, inputs, strict=True)
        calls = [self._allgather(operands, [output], input) for output, input in pairs]
        return self._start("all_gather", opts, operands, *calls)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        operands, root = Operands(), _root(opts)
        own = operands.read(_only(inputs))
        parts = list(map(operands.write, self._each(_only(outputs)))) if root == self._rank else []
        return self._start("gather", opts, operands, gather_parts(own, parts, root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        operands, root = Operands(), _root(opts)
        own, whole = operands.read(input), operands.write(output) if root == self._rank else None
        return self._start("gather", opts, operands, lambda comm: comm.gather(own, whole, root))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Work:
        operands, root = Operands(), _root(opts)
        own = operands.write(_only(outputs))
        parts = list(map(operands.read, self._each(_only(inputs)))) if root == self._rank else []
        return self._start("scatter", opts, operands, scatter_parts(parts, own, root))

    def _reduce_scatter(
        self, operands: Operands, output: Tensor, inputs: Tensors, opts: Options
    ) -> Call:
        op = reduction(_op(opts), output.dtype)
        whole, own, counts = operands.read(*inputs), operands.write(output), lengths(inputs)
        if len(set(counts)) == 1:
            if len(whole) != len(own) * self._size:
                raise InvalidArgumentError(f"the input must be {self._size} times the output")
            return lambda comm: op.reduce_scatter(comm, whole, own)
        if len(own) != counts[self._rank]:
            raise InvalidArgumentError("the output must be as long as this rank's input")

        def uneven(comm: Communicator) -> None:
            op.allreduce(comm, whole)  # It is a copy.
            with torch.inference_mode():
                own.copy_(whole.split(counts)[self._rank])

        return uneven

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None
    ) -> Work:
        operands = Operands()
        call = self._reduce_scatter(operands, _only(outputs), self._each(_only(inputs)), opts)
        return self._start("reduce_scatter", opts, operands, call)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        operands, pairs = Operands(), zip(outputs, inputs, strict=True)
        calls = [self._reduce_scatter(operands, output, [input], opts) for output, input in pairs]
        return self._start("reduce_scatter", opts, operands, *calls)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        operands = Operands()
        sent, received = operands.read(*self._each(inputs)), operands.write(*self._each(outputs))
        arguments = sent, received, lengths(inputs), lengths(outputs)
        return self._start("all_to_all", opts, operands, lambda comm: comm.all_to_all(*arguments))

    def _parts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        count = len(tensor)
        rows = rows or [count // self._size] * self._size
        if sum(rows) != count or min(rows) < 0 or len(rows) != self._size:
            raise InvalidArgumentError(
                f"{count} rows cannot be split as {rows} among {self._size} ranks"
            )
        width = lengths([tensor])[0] // max(count, 1)
        return [each * width for each in rows]

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Options = None,
    ) -> Work:
        operands, counts = (
            Operands(),
            (self._parts(input, input_rows), self._parts(output, output_rows)),
        )
        arguments = operands.read(input), operands.write(output), *counts
        return self._start("all_to_all", opts, operands, lambda comm: comm.all_to_all(*arguments))

    def barrier(self, opts: Options = None) -> Work:
        return self._start("barrier", opts, Operands(), Communicator.barrier)

    def monitored_barrier(self, opts: Options = None, wait_all_ranks: bool = False) -> None:
        """A barrier whose timeout covers the calls before it, and whose error says who is late."""
        limit = getattr(opts, "timeout", opts)
        seconds = self._timeout if limit is None or limit < timedelta() else limit.total_seconds()
        deadline = time.monotonic() + seconds
        self._monitored_barriers += 1
        # The store may have died with a rank, which the barrier itself will then name.
        with contextlib.suppress(dist.DistError, MusterError):
            self._links.mark_arrival(self._monitored_barriers)
        task = Task("monitored_barrier", [], [], math.inf)
        self._all.submit(task, Communicator.barrier, blocking=False)
        cause = task.state.exception() if task.ends_within(seconds) else DeadlineError()
        if cause is None:
            return
        timed_out, blamed = isinstance(cause, DeadlineError), getattr(cause, "rank", None)
        try:
            late = self._late_ranks(deadline if wait_all_ranks else 0)
        except (dist.DistError, MusterError):
            late = []
        if not (late and wait_all_ranks):
            # The collective may blame a rank that has only given up first.
            late = late[:1] if blamed is None or (late and blamed not in late) else [blamed]
        text = (
            f"Rank {self._names[self._rank]} timed out in monitoredBarrier" if timed_out else cause
        )
        if late:
            who = f"Rank{'s' * wait_all_ranks} {', '.join(map(str, late))}"
            text = f"{who} failed to pass monitoredBarrier in {1000 * seconds:.0f} ms: {text}"
        error = dist.DistBackendError(str(text))
        error.rank = late[0] if late else None
        self._all.abort(error)  # The others must not pass a barrier that this rank has given up.
        raise error

    def _late_ranks(self, deadline: float) -> list[int]:
        """The global ranks that are not at the last monitored barrier by `deadline`."""
        late: Sequence[int] = range(self._size)
        while True:
            number = self._monitored_barriers
            late = [each for each in late if not self._links.has_arrived(each, number)]
            if not late or time.monotonic() >= deadline:
                return [self._names[each] for each in late]
            time.sleep(_POLL_SECONDS)

    def _other(self, rank: int) -> int:
        if rank == self._rank or not 0 <= rank < self._size:
            raise InvalidArgumentError(f"{rank} is not another rank of the group")
        return rank

    def _outbox(self, receiver: int) -> CallQueue:
        with self._lock:
            if self._outboxes is None:
                return self._all  # Which says that the group is closed.
            if receiver not in self._outboxes:
                connect = functools.partial(self._links.offer, receiver)
                names = [self._names[receiver], self._names[self._rank]]
                self._outboxes[receiver] = CallQueue(names, connect)
            return self._outboxes[receiver]

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> Work:
        operands, queue = Operands(), self._outbox(self._other(to))
        call = functools.partial(
            _backend_inbox.send, elements=operands.read(_only(tensors)), tag=tag
        )
        return self._start("send", None, operands, call, queue=queue)

    def _receive(self, name: str, tensor: Tensor, source: int | None, tag: int) -> Work:
        operands = Operands()
        array = operands.write(tensor)
        task = self._task(name, None, [tensor], operands.results)
        self._inbox.receive(source, tag, array, operands, task)
        return Work(task)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._receive("recv", _only(tensors), self._other(source), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if self._size == 1:
            raise InvalidArgumentError("the group has no other rank to receive from")
        return self._receive("recvAnySource", _only(tensors), None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        """For how long a peer may be inactive in the calls that start from now on."""
        self._given_timeout = timeout
        self._timeout: float = timeout.total_seconds() or math.inf

    def _close(self, finish: bool) -> None:
        with self._lock:
            outboxes, self._outboxes = self._outboxes or {}, None
        if not finish:
            self._all.abort(dist.DistBackendError("the process group was aborted"))
        self._all.close(finish)
        for queue in outboxes.values():
            queue.close()
        self._inbox.close()
        self._links.close()

    def shutdown(self) -> None:
        """Finishes the collectives that were started, and closes the links."""
        self._close(finish=True)

    def abort(self) -> None:
        """From any thread: unfinished and later calls fail, on the other ranks too."""
        self._close(finish=False)
