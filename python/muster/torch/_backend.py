"""The `torch.distributed` backend named "muster", and the init method "muster://"."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch import Tensor

from muster import _job
from muster._collectives import Communicator
from muster._errors import InvalidArgumentError, MusterError
from muster.torch._backend_links import Links, Rendezvous
from muster.torch._backend_queues import Call, CallQueue, Work
from muster.torch._backend_tensors import Operands, lengths, reduction
from muster.torch._store import Store, current_job

NAME = "muster"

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


class ProcessGroup(dist.ProcessGroup):
    """The `torch.distributed.ProcessGroup` that `init_process_group("muster")` makes.

    Collectives run one after another. Messages in each direction between two ranks have links and a
    thread of their own, from their first use, so that they wait for nothing else.
    """

    def __init__(
        self, store: dist.Store, names: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, len(names))
        self._store, self._names, self._rank, self._size = store, names, rank, len(names)
        self._name = self._description = ""
        self.set_timeout(timeout)
        self._links = Links(Rendezvous(store, names, rank, timeout))
        self._lock = threading.Lock()
        self._pairs: dict[tuple[int, int], CallQueue] | None = {}  # None once closed.
        self._all = CallQueue(names, lambda *_: communicator)
        try:
            communicator = self._links.connect_all(self._timeout)
        except MusterError as error:
            raise self._all.explain("connecting", error) from None
        self.barrier().wait()  # Rank 0 may have the store, and the others may still be reading it.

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

        limit = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", timedelta())
        own = limit.total_seconds()  # Negative if it is not set.
        work = Work(name, make, operands.results, own if own > 0 else self._timeout)
        return (queue or self._all).submit(work, blocking=not getattr(opts, "asyncOp", True))

    def _each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self._size:
            raise InvalidArgumentError(f"a list has {len(tensors)} tensors for {self._size} ranks")
        return tensors

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        operands = Operands()
        array, op = operands.update(*tensors), reduction(_op(opts), tensors[0].dtype)
        return self._start("all_reduce", opts, operands, lambda comm: comm.allreduce(array, op))

    def reduce(self, tensors: Tensors, opts: Options = None) -> Work:
        operands, tensor, root = Operands(), _only(tensors), _root(opts)
        op = reduction(_op(opts), tensor.dtype)
        array = operands.update(tensor) if root == self._rank else operands.read(tensor)
        return self._start("reduce", opts, operands, lambda comm: comm.reduce(array, root, op))

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        operands, tensor, root = Operands(), _only(tensors), _root(opts)
        array = operands.read(tensor) if root == self._rank else operands.write(tensor)
        operands.results = [tensor]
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
        whole = operands.write(*self._each(_only(outputs))) if root == self._rank else None
        return self._start("gather", opts, operands, lambda comm: comm.gather(own, whole, root))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Work:
        operands, root = Operands(), _root(opts)
        own = operands.write(_only(outputs))
        whole = operands.read(*self._each(_only(inputs))) if root == self._rank else None
        return self._start("scatter", opts, operands, lambda comm: comm.scatter(whole, own, root))

    def _reduce_scatter(
        self, operands: Operands, output: Tensor, inputs: Tensors, opts: Options
    ) -> Call:
        op = reduction(_op(opts), output.dtype)
        whole, own, counts = operands.read(*inputs), operands.write(output), lengths(inputs)
        if len(set(counts)) == 1:
            if len(whole) != len(own) * self._size:
                raise InvalidArgumentError(f"the input must be {self._size} times the output")
            return lambda comm: comm.reduce_scatter(whole, own, op)
        if len(own) != counts[self._rank]:
            raise InvalidArgumentError("the output must be as long as this rank's input")

        def uneven(comm: Communicator) -> None:
            comm.allreduce(whole, op)  # It is a copy.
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
        rows = rows or [len(tensor) // self._size] * self._size
        if sum(rows) != len(tensor):
            raise InvalidArgumentError(f"{len(tensor)} rows cannot be split as {rows}")
        return lengths(self._each(tensor.split(list(rows))))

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

    def _pair(self, receiver: int, sender: int) -> CallQueue:
        if receiver == sender or not (0 <= receiver < self._size and 0 <= sender < self._size):
            peer = receiver + sender - self._rank
            raise InvalidArgumentError(f"{peer} is not another rank of the group")
        with self._lock:
            if self._pairs is None:
                return self._all  # Which says that the group is closed.
            if (receiver, sender) not in self._pairs:
                connect = functools.partial(self._links.connect_pair, receiver, sender)
                names = [self._names[receiver], self._names[sender]]
                self._pairs[receiver, sender] = CallQueue(names, connect)
            return self._pairs[receiver, sender]

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> Work:
        operands, queue = Operands(), self._pair(to, self._rank)
        array = operands.read(_only(tensors))

        def call(comm: Communicator) -> None:
            comm.send(torch.tensor(tag, device="cpu"), 0)
            comm.send(array, 0)

        return self._start("send", None, operands, call, queue=queue)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        operands, queue = Operands(), self._pair(self._rank, source)
        array = operands.write(_only(tensors))

        def call(comm: Communicator) -> None:
            comm.receive(found := torch.tensor(0, device="cpu"), 1)
            if found != tag:
                raise InvalidArgumentError(
                    f"the next message has tag {int(found)}, not {tag}; the muster backend needs "
                    "messages to be received in the order in which they were sent"
                )
            comm.receive(array, 1)

        work = self._start("recv", None, operands, call, queue=queue)
        work.source = source
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise InvalidArgumentError("the muster backend receives only from a given rank; pass src")

    def set_timeout(self, timeout: timedelta) -> None:
        """For how long a peer may be inactive in the calls that start from now on."""
        self._timeout: float = timeout.total_seconds() or math.inf

    def _close(self, finish: bool) -> None:
        with self._lock:
            pairs, self._pairs = self._pairs or {}, None
        if not finish:
            self._all.abort(dist.DistBackendError("the process group was aborted"))
        self._all.close(finish)
        for queue in pairs.values():
            queue.close(finish=False)
        self._links.close()

    def shutdown(self) -> None:
        """Finishes the collectives that were started, and closes the links."""
        self._close(finish=True)

    def abort(self) -> None:
        """From any thread: unfinished and later calls fail, on the other ranks too."""
        self._close(finish=False)

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Where torch puts tensors of its own, such as those of the calls on objects."""
        return [torch.device("cpu")]

    # torch would ask a C++ backend for these.
    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    # The older names of some calls.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _create(options: Any, _: object) -> ProcessGroup:
    names = options.global_ranks_in_group or range(options.group_size)
    return ProcessGroup(options.store, names, options.group_rank, options.timeout)


def _rendezvous(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: object
) -> Iterator[tuple[Store, int, int]]:
    parts = urlparse(url)
    place: dict[str, Any] = {name: int(value) for name, value in parse_qsl(parts.query)}
    job = current_job() or _job.init(parts.netloc or None, timeout=timeout, **place)
    for name, value in place.items():
        if (own := getattr(job, name)) != value:
            raise InvalidArgumentError(f"{name} is {value}, but this process's job has {own}")
    # `muster run` keeps the store while it restarts workers, and Gloo would dial the dead.
    number, _notes = Rendezvous(Store(job), range(job.world_size), job.rank, timeout).open()
    yield Store(job, f"torch/{number:016x}"), job.rank, job.world_size


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
dist.register_rendezvous_handler(NAME, _rendezvous)
