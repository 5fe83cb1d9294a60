"""The `torch.distributed` backend named "muster", and the init method "muster://"."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from muster import _job
from muster._errors import InvalidArgumentError
from muster.torch._backend_calls import GroupCalls
from muster.torch._backend_links import Rendezvous
from muster.torch._store import Store, current_job

NAME = "muster"
_DEVICES = ["cpu", "cuda"]
_TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


class _BackendBase(c10d.Backend):
    """What torch asks of a backend before it makes any call."""

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._given_timeout = timeout

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME, self._given_timeout)


class Backend(GroupCalls, _BackendBase):
    """What a group dispatches its calls to, from torch 2.16 on.

    2.14 and 2.15 take a backend in Python too, but hide its works' `is_completed` and source.
    """

    supports_splitting = True

    def __init__(
        self, store: dist.Store, names: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, len(names), timeout)
        self._connect(store, names, rank, timeout)

    def split(
        self, store: dist.Store, ranks: Sequence[int], options: c10d.Backend.Options
    ) -> Backend | None:
        if self._rank not in ranks:
            return None
        names = [self._names[rank] for rank in ranks]
        return Backend(store, names, ranks.index(self._rank), options._timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank has no part in making a group that it is not in."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The constructor has connected, and the links serve every device."""


class ProcessGroup(dist.ProcessGroup):
    """The `torch.distributed.ProcessGroup` that `init_process_group("muster")` makes.

    The manual's page on `torch.distributed` has its rules and limits.
    """

    def getBackendName(self) -> str:  # noqa: N802
        return NAME  # A group of torch's own would say "custom".

    def _use(self, backend: c10d.Backend, devices: Sequence[str]) -> None:
        self._backend = backend
        for device in devices:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)
        self._set_default_backend(self.BackendType.CUSTOM)


class PythonGroup(ProcessGroup):
    """What torch asks of a group that makes the calls itself."""

    supports_splitting = supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        if _TORCH >= (2, 15):  # torch's flight recorder asks a group for its backend.
            self._use(_BackendBase(rank, size, timeout), ["cpu"])

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Where torch puts tensors of its own, such as those of the calls on objects."""
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> PythonGroup:
        return self

    # torch would ask a C++ backend for these.
    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


class _DirectGroup(GroupCalls, PythonGroup):
    """The backend's group, for torch before 2.16."""

    def __init__(
        self, store: dist.Store, names: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(store, rank, len(names), timeout)
        if _TORCH < (2, 14):
            _allow_monitored_barrier()
        self._connect(store, names, rank, timeout)

    # The other names of some calls.
    _allgather_base = GroupCalls.all_gather_single
    allgather_into_tensor_coalesced = GroupCalls.all_gather_single_coalesced
    _reduce_scatter_base = GroupCalls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = GroupCalls.reduce_scatter_single_coalesced
    alltoall_base = GroupCalls.all_to_all_single
    gather_into_tensor = GroupCalls.gather_single
    _start_coalescing = GroupCalls.start_coalescing
    _end_coalescing = GroupCalls.end_coalescing


@functools.cache
def _allow_monitored_barrier() -> None:
    """Before 2.14, torch's function refuses every backend that is not named Gloo."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        if isinstance(chosen := group or dist.group.WORLD, _DirectGroup):
            limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
            chosen.monitored_barrier(limit, wait_all_ranks)
        else:
            original(group, timeout, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def _create(options: Any, _: object) -> Backend | ProcessGroup:
    names = options.global_ranks_in_group or range(options.group_size)
    arguments = options.store, names, options.group_rank, options.timeout
    if _TORCH < (2, 16):
        return _DirectGroup(*arguments)
    backend, given = Backend(*arguments), options.process_group
    device = given.bound_device_id
    if given.name() != "custom" or given._device_types or (device and device.type == "cpu"):
        return backend  # Other backends may share the group, as in "cpu:muster,cuda:nccl".
    group = ProcessGroup(given.get_group_store(), options.group_rank, len(names))
    group._use(backend, _DEVICES)
    group.bound_device_id = device
    return group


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


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)
dist.register_rendezvous_handler(NAME, _rendezvous)
