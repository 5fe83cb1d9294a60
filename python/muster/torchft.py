"""A stand-in for `torchft._torchft`, as of torchft's nightly, of 0.2.0 and of early 2025.

Call `install` before using torchft, or leave the script as it is and start it with
`python -m muster.torchft SCRIPT [ARGUMENT ...]`.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from muster import _events
from muster._arguments import Duration, seconds
from muster._command import run_command
from muster._errors import FailureError, MusterError
from muster._lifetime import Resource
from muster._native import core

if TYPE_CHECKING:
    from muster import _core

__all__ = [
    "LighthouseClient",
    "LighthouseServer",
    "ManagerClient",
    "ManagerServer",
    "Quorum",
    "QuorumMember",
    "QuorumResult",
    "Timestamp",
    "install",
    "lighthouse_main",
]

_NATIVE_MODULE = "torchft._torchft"


@dataclass
class Timestamp:
    """A Unix time.

    Attributes:
        seconds: Whole seconds since 1970.
        nanos: The nanoseconds after that.
    """

    seconds: int
    nanos: int


@dataclass
class QuorumMember:
    """One replica of a `Quorum`, as it described itself.

    Args:
        replica_id: The replica's name.
        address: The address of its Manager.
        store_address: The address of its TCPStore.
        step: How many steps it has committed.
        world_size: How many ranks it has.
        shrink_only: Whether it asked to keep newcomers out.
        data: Whatever it wanted the others to know.
    """

    replica_id: str
    address: str
    store_address: str
    step: int
    world_size: int
    shrink_only: bool
    data: dict[Any, Any] | None = None


@dataclass
class Quorum:
    """The replicas that take part in a step.

    Args:
        quorum_id: A number that rises when the members change, or one has failed to commit.
        participants: The members, in the byte order of their ids.
        created: When the quorum was issued.
    """

    quorum_id: int
    participants: list[QuorumMember]
    created: Timestamp


def _earlier_name_of(name: str) -> Any:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


@dataclass
class QuorumResult:
    """What a quorum means for one rank: its replica's place, and who heals from whom.

    It also has torchft's earlier names `recover_src_rank`, `recover_dst_ranks` and `max_rank`.

    Attributes:
        quorum_id: The quorum's id.
        replica_rank: This replica's position among the members.
        replica_world_size: The number of members.
        recover_src_manager_address: The Manager of the replica to heal from.
        recover_src_replica_rank: That replica's position, or None if this one need not heal.
        recover_dst_replica_ranks: The positions of the replicas that heal from this one.
        store_address: The TCPStore in which this rank's process group meets.
        max_step: The highest step of any member.
        max_replica_rank: This replica's position among the members at that step, or None.
        max_world_size: The number of members at that step.
        heal: Whether this replica must heal.
        commit_failures: The highest count of failed commits that a member reported.
        replica_ids: The members' names.
        reconfigure_handles: For each member, what its rank of this number gave for building a
            process group.
    """

    quorum_id: int = 0
    replica_rank: int = 0
    replica_world_size: int = 1
    recover_src_manager_address: str = ""
    recover_src_replica_rank: int | None = None
    recover_dst_replica_ranks: list[int] = field(default_factory=list)
    store_address: str = ""
    max_step: int = 0
    max_replica_rank: int | None = None
    max_world_size: int = 1
    heal: bool = False
    commit_failures: int = 0
    replica_ids: list[str] = field(default_factory=list)
    reconfigure_handles: list[str] = field(default_factory=list)

    recover_src_rank = _earlier_name_of("recover_src_replica_rank")
    recover_dst_ranks = _earlier_name_of("recover_dst_replica_ranks")
    max_rank = _earlier_name_of("max_replica_rank")


@contextlib.contextmanager
def _worded_as_torchft() -> Iterator[None]:
    """Programs match on the text of its errors."""
    try:
        yield
    except MusterError as error:
        code = "CANCELLED" if isinstance(error, TimeoutError) else error.code
        name = code.title().replace("_", "")
        error.args = (f"status: {name}, message: {json.dumps(str(error), ensure_ascii=False)}",)
        raise


def _required(**arguments: object) -> None:
    if missing := [name for name, value in arguments.items() if value is None]:
        raise TypeError(f"missing required argument: {missing[0]!r}")


def _flag(name: str, value: object) -> bool:
    if type(value).__name__ not in ("bool", "bool_"):  # Python's or NumPy's.
        raise TypeError(f"{name} is {value!r}; give a bool")
    return bool(value)


def _seconds_of(name: str, milliseconds: int | None, default: int) -> float:
    return seconds(name, default if milliseconds is None else milliseconds) / 1000


class LighthouseServer(Resource["_core.LighthouseServer"]):
    """Decides which replicas take part in each step.

    It admits this user's processes on this node, and the ranges of `MUSTER_TORCHFT_ALLOW`.

    Args:
        bind: "host:port". Port zero takes a free one.
        min_replicas: The fewest replicas that a quorum may have.
        join_timeout_ms: The wait for replicas that are alive but late; 100 if None.
        quorum_tick_ms: Has no effect, as a quorum is issued when it is ready.
        heartbeat_timeout_ms: How long a replica may be silent; 5000 if None.
    """

    _exit_order = 3

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
    ) -> None:
        options = {
            "bind": bind,
            "min_replicas": min_replicas,
            "join_timeout": _seconds_of("join_timeout_ms", join_timeout_ms, 100),
            "heartbeat_timeout": _seconds_of("heartbeat_timeout_ms", heartbeat_timeout_ms, 5000),
        }
        _events.start()
        super().__init__(core.start_lighthouse(options))
        self._address = self._handle.address

    def __repr__(self) -> str:
        return f"<muster.torchft.LighthouseServer {self._address}{' closed' * self.closed}>"

    def address(self) -> str:
        """The "http://host:port" for clients, with this machine's name."""
        return self._address

    def shutdown(self) -> None:
        """Stops it. Safe to repeat."""
        self.close()


class ManagerServer(Resource["_core.ManagerServer"]):
    """Gathers the ranks of one replica, and speaks for them to the Lighthouse.

    It admits this user's processes on this node, and the ranges of `MUSTER_TORCHFT_ALLOW`.

    Args:
        replica_id: The replica's name, which a restart should change.
        lighthouse_addr: "http://host:port".
        hostname: The name by which the other replicas reach this server.
        bind: "host:port". Port zero takes a free one.
        store_addr: The "host:port" of the replica's TCPStore.
        world_size: How many ranks the replica has.
        heartbeat_interval: The time between heartbeats.
        connect_timeout: How long to wait for the Lighthouse, at the start and after an outage.
        quorum_retries: Further attempts after one has failed; negative for no limit.
    """

    def __init__(
        self,
        replica_id: str,
        lighthouse_addr: str,
        hostname: str,
        bind: str,
        store_addr: str,
        world_size: int,
        heartbeat_interval: Duration,
        connect_timeout: Duration,
        quorum_retries: int = 0,
    ) -> None:
        options = {
            "replica_id": replica_id,
            "lighthouse_addr": lighthouse_addr,
            "hostname": hostname,
            "bind": bind,
            "store_addr": store_addr,
            "world_size": world_size,
            "heartbeat_interval": seconds("heartbeat_interval", heartbeat_interval),
            "connect_timeout": seconds("connect_timeout", connect_timeout),
            "quorum_retries": quorum_retries,
        }
        _events.start()
        super().__init__(core.start_manager(options))
        self._address = self._handle.address

    def __repr__(self) -> str:
        return f"<muster.torchft.ManagerServer {self._address}{' closed' * self.closed}>"

    def address(self) -> str:
        """The "http://host:port" for clients."""
        return self._address

    def shutdown(self) -> None:
        """Stops it, and the replica leaves the job at once. Safe to repeat."""
        self.close()


class LighthouseClient:
    """Asks a Lighthouse directly. It sends no heartbeats by itself. Thread-safe.

    Args:
        addr: "http://host:port".
        connect_timeout: How long to try.
    """

    def __init__(self, addr: str, connect_timeout: Duration) -> None:
        _events.start()
        self._handle = core.connect_to_lighthouse(addr, seconds("connect_timeout", connect_timeout))

    def quorum(
        self,
        replica_id: str,
        timeout: Duration,
        address: str = "",
        store_address: str = "",
        step: int = 0,
        world_size: int = 0,
        shrink_only: bool = False,
        data: dict[Any, Any] | None = None,
    ) -> Quorum:
        """Waits up to `timeout` for a quorum that has this replica.

        `address`, `store_address`, `step`, `world_size`, `shrink_only` and `data` describe the
        replica, as in `QuorumMember`. `data` reaches the others as JSON.
        """
        if not isinstance(data, dict | None):
            raise TypeError(f"data is a {type(data).__name__}; give a dict or None")
        limit = seconds("timeout", timeout)
        with _worded_as_torchft():
            member = {
                "replica_id": replica_id,
                "address": address,
                "store_address": store_address,
                "step": step,
                "world_size": world_size,
                "shrink_only": _flag("shrink_only", shrink_only),
                "data": _dump(data),
            }
            quorum_id, members, created = self._handle.quorum(member, limit)
            participants = [QuorumMember(*each[:6], _load(each[0], each[6])) for each in members]
        return Quorum(quorum_id, participants, Timestamp(*divmod(created, 10**9)))

    def heartbeat(self, replica_id: str, timeout: Duration = timedelta(seconds=5)) -> None:
        """Reports within `timeout` that the replica is alive, until this client is dropped."""
        limit = seconds("timeout", timeout)
        with _worded_as_torchft():
            self._handle.heartbeat(replica_id, limit)


def _internal(message: str) -> FailureError:
    error = FailureError(message)
    error.code = "INTERNAL"
    return error


def _dump(data: dict[Any, Any] | None) -> str:
    try:
        return "" if data is None else json.dumps(data)
    except (TypeError, ValueError) as error:
        raise _internal(f"{type(error).__name__}: {error}") from error


def _load(replica_id: str, text: str) -> dict[Any, Any] | None:
    if not text:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(text), dict):
            return data
    raise _internal(f"the data of replica {replica_id!r} is not a JSON object")


class ManagerClient:
    """One rank's connection to a Manager. Thread-safe.

    `group_rank` may also be given by its earlier name, `rank`.

    Args:
        addr: "http://host:port".
        connect_timeout: How long to try.
    """

    _handle: _core.ManagerClient

    # Not __init__: tests call a mock of this class with no arguments, as torchft's own allows.
    def __new__(cls, addr: str, connect_timeout: Duration) -> ManagerClient:
        _events.start()
        self = super().__new__(cls)
        self._handle = core.connect_to_manager(addr, seconds("connect_timeout", connect_timeout))
        return self

    def _quorum(
        self,
        group_rank: int | None = None,
        step: int | None = None,
        checkpoint_metadata: str | None = None,
        shrink_only: bool | None = None,
        init_sync: bool | timedelta = True,
        commit_failures: int = 0,
        timeout: Duration | None = None,
        reconfigure_handle: str = "",
        *,
        rank: int | None = None,
    ) -> QuorumResult:
        """Waits for the replica's other ranks, and then for the Lighthouse."""
        if isinstance(init_sync, timedelta):  # The fifth argument was once the timeout.
            init_sync, timeout = True, init_sync
        request = {
            "group_rank": rank if group_rank is None else group_rank,
            "step": step,
            "checkpoint_metadata": checkpoint_metadata,
            "shrink_only": _flag("shrink_only", shrink_only),
            "init_sync": _flag("init_sync", init_sync),
            "commit_failures": commit_failures,
            "reconfigure_handle": reconfigure_handle,
        }
        _required(**request, timeout=timeout)
        limit = seconds("timeout", timeout or 0)
        with _worded_as_torchft():
            return QuorumResult(**self._handle.quorum(request, limit))

    def _checkpoint_metadata(self, rank: int, timeout: Duration) -> str:
        """What that rank gave with its latest `_quorum`."""
        limit = seconds("timeout", timeout)
        with _worded_as_torchft():
            return self._handle.checkpoint_metadata(rank, limit)

    def should_commit(
        self,
        group_rank: int | None = None,
        step: int | None = None,
        should_commit: bool | None = None,
        timeout: Duration | None = None,
        *,
        rank: int | None = None,
    ) -> bool:
        """Votes `should_commit` on `step`, and waits up to `timeout` for the replica's other ranks.

        Returns True if all voted yes on the same step. `group_rank`, or `rank`, is the voter.
        """
        voter = rank if group_rank is None else group_rank
        _required(group_rank=voter, step=step, should_commit=should_commit, timeout=timeout)
        limit = seconds("timeout", timeout or 0)
        with _worded_as_torchft():
            return self._handle.should_commit(
                voter or 0, step or 0, _flag("should_commit", should_commit), limit
            )


def lighthouse_main() -> NoReturn:
    """Becomes `muster lighthouse`, with this process's arguments."""
    run_command(["lighthouse", *sys.argv[1:]])


def install() -> None:
    """Puts this module in the place of `torchft._torchft`, and imports torchft. Safe to repeat.

    Names that the program has imported from torchft already stay as they were.
    """
    own = importlib.import_module("muster.torchft")
    theirs = sys.modules.get(_NATIVE_MODULE)
    sys.modules[_NATIVE_MODULE] = own
    vars(importlib.import_module("torchft"))["_torchft"] = own
    if theirs is None or theirs is own:
        return
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torchft.") and module is not own:
            for name in __all__:
                if vars(module).get(name, own) is getattr(theirs, name, None):
                    setattr(module, name, getattr(own, name))


def _run_script() -> None:
    del sys.argv[0]
    if not sys.argv or not os.path.exists(sys.argv[0]):
        problem = f"there is no script {sys.argv[0]!r}\n" if sys.argv else ""
        print(f"{problem}usage: python -m muster.torchft SCRIPT [ARGUMENT ...]", file=sys.stderr)
        sys.exit(2)
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    install()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_script()
