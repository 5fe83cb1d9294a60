"""The step loop that survives failures."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from muster import _events
from muster._arguments import (
    HOSTINGS,
    TRANSPORTS,
    Duration,
    Hosting,
    Transport,
    choice,
    flag,
    seconds,
    texts,
)
from muster._arrays import address_of
from muster._errors import FailureError, InvalidArgumentError, MusterError
from muster._in_place import InPlace
from muster._kept_work import KeptWork
from muster._lifetime import Resource, report_exit_status
from muster._loop_exit import LoopExit
from muster._native import core
from muster._shared_work import SharedWork
from muster._state import Callbacks, StridedArrays, flatten, is_strided, lend_for_good
from muster._step import Step

if TYPE_CHECKING:
    from muster import _core  # noqa: F401

_Attempt = TypeVar("_Attempt")


class Steps(Generic[_Attempt]):
    """The attempts of a replica. Each `for` loop gets its own iterator, which a `break` ends."""

    def __init__(self, attempts: Callable[[], Iterator[_Attempt]]) -> None:
        self._attempts = attempts
        self._by_hand = attempts()

    def __iter__(self) -> Iterator[_Attempt]:
        return self._attempts()

    def __next__(self) -> _Attempt:
        return next(self._by_hand)


class Replica(Resource["_core.Replica"]):
    """One copy of the training state, which Muster keeps equal to the others while workers die.

    Change the state only after a `Step.commit` that returned True. `coordinator`, `rank`,
    `world_size` and `token` come from the process's `Job` if it has one, and otherwise from the
    launcher. With neither, the replica trains alone. If there is a `Job`, its `shutdown_timeout`,
    `hosting` and `bind_address` replace the ones given here.

    Args:
        state: Everything that a step changes and later steps depend on. It is a dict of arrays,
            which may be nested and which Muster heals in place, or a pair of callbacks `(save,
            load)`. `save()` returns arrays and plain values in dicts, lists and tuples, and
            `load(state)` receives another replica's.
        buffers: The arrays that the forward pass changes, such as BatchNorm's statistics, as names
            from `state` or as a dict of further arrays. Muster restores them when a step does not
            commit, and copies the first member's to all members when it does.
        coordinator: The coordinator's `"host:port"`.
        rank: This process's number in the job.
        world_size: The number of ranks. A rank beyond the job's first size may join if its own
            `world_size` covers it.
        token: The job's secret. The default is `MUSTER_TOKEN`, or the user's own.
        transport: `"tcp"`, `"shm"` or `"auto"`, which follows `MUSTER_TRANSPORT` and otherwise uses
            shared memory within a node.
        initial_step: How many steps the state already holds, if the program loaded it from a file.
            The job starts from the state that is furthest along.
        hash_interval: The steps between two comparisons of the members' states. Zero turns off
            every comparison.
        connect_timeout: How long to wait for the first contact with the coordinator.
        collective_timeout: How long a link to a peer may be inactive. Time that the peer spends in
            its own code does not count.
        quorum_timeout: How long each wait for a quorum may take, apart from time that a peer spends
            in its own code. The error names the ranks that were waited for.
        coordinator_timeout: How long a coordinator that runs inside another rank may be out of
            reach.
        shutdown_timeout: How long a rank that runs the coordinator waits for the others at the end.
        hosting: `"hosted"` has rank 0 run the coordinator, and `"provided"` connects to one that is
            already running. `"auto"` follows `MUSTER_HOSTING`, and otherwise decides from the
            launcher and the other arguments.
        bind_address: Where a coordinator inside rank 0 listens.
        in_place: With callbacks, lets Muster heal straight into the arrays that `save()` returned,
            so that healing needs no memory for a second copy.
        checkpoint_dir: A folder that all replicas share. The loop resumes from its newest complete
            checkpoint. The default is `MUSTER_CHECKPOINT_DIR`, or else a folder that `muster run`
            provides for the one run. `~` is expanded, and `s3://` or `gs://` opens with fsspec.
        checkpoint_every: The steps between two checkpoints.
        checkpoint_interval: Muster also writes a checkpoint after this long, or after 150 times
            what the last one cost if that is longer.
        checkpoints_kept: How many of the newest checkpoints stay on disk.
        ranks_per_replica: How many consecutive ranks make one replica, each with a shard of the
            state. The default is `MUSTER_RANKS_PER_REPLICA`, or else 1.
        leave_on_sigterm: Whether Muster delays SIGTERM during the loop until the replica has
            finished its step and left. With a checkpoint folder it also delays SIGINT and SIGHUP.
        leave_timeout: How long Muster delays such a signal while nothing makes progress.
        heal_in_background: Whether a new process gets the state while the others train, as a
            learner. Otherwise they wait for it.
        shares_by_speed: Whether a member that stays slower gets fewer micro-batches. By default it
            does in the loops whose mean Muster takes, and not in one over `Step.share`.
    """

    _exit_order = 1

    def __init__(
        self,
        state: Mapping[str, object] | tuple[Callable[[], object], Callable[[Any], object]],
        *,
        buffers: Mapping[str, object] | Iterable[str] = (),
        coordinator: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        token: str | None = None,
        transport: Transport = "auto",
        initial_step: int = 0,
        hash_interval: int = 100,
        connect_timeout: Duration = 300.0,
        collective_timeout: Duration = 300.0,
        quorum_timeout: Duration = 1800.0,
        coordinator_timeout: Duration = 30.0,
        shutdown_timeout: Duration = 300.0,
        hosting: Hosting = "auto",
        bind_address: str | None = None,
        in_place: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        checkpoint_interval: Duration = 60.0,
        checkpoints_kept: int = 3,
        ranks_per_replica: int | None = None,
        leave_on_sigterm: bool = True,
        leave_timeout: Duration = 120.0,
        heal_in_background: bool = True,
        shares_by_speed: bool | None = None,
    ) -> None:
        arrays: dict[str, object] = {}
        self._callbacks: Callbacks | None = None
        if isinstance(state, Mapping):
            arrays = flatten(state, "state")
        elif isinstance(state, tuple | list) and len(state) == 2 and all(map(callable, state)):
            self._callbacks = Callbacks(state[0], state[1], flag("in_place", in_place))
        else:
            raise TypeError("state must be a dict of arrays, or a pair of callbacks (save, load)")
        changing = _take_buffers(buffers, arrays)
        self._in_place = InPlace(*(tree for tree in (state, buffers) if isinstance(tree, Mapping)))
        self._access: Callbacks | StridedArrays | None = self._callbacks
        if any(map(is_strided, arrays.values())):
            self._access = StridedArrays(arrays)
            arrays, in_place = {}, True
        self._shares_by_speed = (
            None if shares_by_speed is None else flag("shares_by_speed", shares_by_speed)
        )
        options = {
            "coordinator": coordinator,
            "rank": rank,
            "world_size": world_size,
            "token": token,
            "transport": choice("transport", transport, TRANSPORTS),
            "initial_step": initial_step,
            "hash_interval": hash_interval,
            "connect_timeout": seconds("connect_timeout", connect_timeout),
            "collective_timeout": seconds("collective_timeout", collective_timeout),
            "quorum_timeout": seconds("quorum_timeout", quorum_timeout),
            "coordinator_timeout": seconds("coordinator_timeout", coordinator_timeout),
            "shutdown_timeout": seconds("shutdown_timeout", shutdown_timeout),
            "hosting": choice("hosting", hosting, HOSTINGS),
            "bind_address": bind_address,
            "in_place": flag("in_place", in_place),
            "checkpoint_dir": None if checkpoint_dir is None else os.fspath(checkpoint_dir),
            "checkpoint_every": checkpoint_every,
            "checkpoint_interval": seconds("checkpoint_interval", checkpoint_interval),
            "runtime_handles_sigint": signal.getsignal(signal.SIGINT) is signal.default_int_handler,
            "checkpoints_kept": checkpoints_kept,
            "ranks_per_replica": ranks_per_replica,
            "leave_on_sigterm": flag("leave_on_sigterm", leave_on_sigterm),
            "leave_timeout": seconds("leave_timeout", leave_timeout),
            "heal_in_background": flag("heal_in_background", heal_in_background),
            "shares_by_speed": self._shares_by_speed is not False,
        }
        report_exit_status()
        _events.start()
        lent = lend_for_good(arrays), lend_for_good(changing)
        super().__init__(core.create_replica(*lent, self._access, options))
        _allow_stack_capture()
        self._rank = self._handle.rank
        self._world_size = self._handle.world_size
        self._ranks_per_replica = self._handle.ranks_per_replica
        self._left = False
        self._finished = False
        self._loop: LoopExit | None = None  # While one is under way.
        self._total = 0
        self._shared = SharedWork()
        self._kept = KeptWork()
        self._busy_until = 0.0

    def __repr__(self) -> str:
        return f"<muster.Replica rank {self._rank} of {self._world_size}{' closed' * self.closed}>"

    @property
    def rank(self) -> int:
        """This process's number in the job."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks, which stays the same when one dies. See also `Step.members`."""
        return self._world_size

    @property
    def ranks_per_replica(self) -> int:
        """How many consecutive ranks make one replica, each with a shard of its state."""
        return self._ranks_per_replica

    @property
    def shard(self) -> int:
        """This rank's position in its replica, from zero."""
        return self._rank % self._ranks_per_replica

    def steps(self, total: int) -> Steps[Step]:
        """Yields attempts until the job has done `total` steps, and joins and heals as needed.

        When the loop ends normally, the state is the job's final one, in a restarted worker too. If
        all members `break`, the job ends there. If only this one does, or the loop's body raises,
        this replica drops out and the others go on.
        """
        return Steps(lambda: self._attempts(total))

    def _check_not_finished(self) -> None:
        if self._finished:
            raise FailureError(
                "this replica's loop has ended; steps(total) counts the whole job's steps"
            )

    def _attempts(self, total: int) -> Generator[Step, None, None]:
        self._check_not_finished()
        loop = self._loop = LoopExit()
        self._total = total
        step = None
        try:
            if self._callbacks:
                self._callbacks.save()  # A fault in it should show now, not at the first heal.
            while not self._left:
                self._in_place.check()
                if not (attempt := self._handle.next(total)):
                    self._finished = True
                    break
                step = Step(self, attempt)
                self._shared.begin(step)
                if step._resumed:
                    self._kept.agree(step)
                yield step
                if step._open and not self._left:
                    raise FailureError(
                        f"step {step.number} was not ended: call commit(), skip() or veto() on "
                        "every attempt"
                    )
        except GeneratorExit:
            self._end_loop(
                loop.is_break(step is not None and step.number + 1 == total and step._applied)
            )
            raise
        except MusterError as error:
            # The program may have changed the state, so nobody may heal from it or save it.
            if not self._left:
                with contextlib.suppress(MusterError):
                    self._handle.abandon(str(error))
            raise
        except BaseException:
            self._end_loop(by_break=False)
            raise
        finally:
            self._loop = None

    def _rejoin(self, step: Step, veto_reason: str | None) -> None:
        """Ends the attempt, and makes `step` the next one, all inside the loop's body."""
        loads = self._callbacks and self._callbacks.loads
        if veto_reason is None:
            self._handle.commit()
        else:
            self._handle.veto(veto_reason)
        attempt = self._handle.next(self._total)
        healed = loads != (self._callbacks and self._callbacks.loads)
        if not attempt or attempt[0] != step.number or healed:
            raise FailureError(
                f"the job went on without this worker during step {step.number}'s shared work, so "
                "it must start again"
            )
        step._enter(attempt)
        if step._resumed:
            self._kept.agree(step)
        self._begin_quorum()

    def _resume(self, step: Step, count: int, done: Sequence[int]) -> bool:
        """Goes on with a failed attempt in the next quorum, with the micro-batches that are `done`.

        If it returns False, the attempt has failed for good.
        """
        if not (self._can_serve_state() and (attempt := self._handle.resume())):
            return False
        step._enter(attempt)
        counts = self._kept.agree(step, count, done)
        self._begin_quorum()
        if not counts:
            self._handle.discard()
            return False
        self._shared.resume(step)
        return True

    def _begin_quorum(self) -> None:
        """What an attempt does at its start, for one that goes on in a new quorum."""

    def _can_keep_work(self) -> bool:
        return self._ranks_per_replica == 1

    def _can_serve_state(self) -> bool:
        """Whether `save` would give the last commit's state, in the middle of an attempt."""
        return True

    def _on_all_shards(self, condition: bool) -> bool:
        """Whether it holds on every rank of this replica, if those communicate."""
        return condition

    @contextlib.contextmanager
    def busy(self, timeout: Duration) -> Iterator[None]:
        """A context in which this worker is waited for, for up to `timeout` more than usual.

        It is for work that takes longer than the step timeout, such as one member's validation.
        """
        outer = self._busy_until
        self._busy_until = max(outer, time.monotonic() + seconds("timeout", timeout))
        self._note_progress()
        try:
            yield
        finally:
            self._busy_until = outer
            if not self.closed:
                self._note_progress()

    def _note_progress(self) -> None:
        self._handle.keep_alive(max(0.0, self._busy_until - time.monotonic()))

    def _end_loop(self, by_break: bool) -> None:
        if self._loop is None or self._left or self.closed:
            return
        self._loop = None
        try:
            self._undo_attempt(by_break)
            self._in_place.check()
            if by_break:
                self._handle.break_loop()
            else:
                self._handle.fail("the program left its step loop")
        except Exception as error:
            # Python lets nothing be raised from here, in a loop that is being left.
            _events.logger.error("rank %d could not end its loop: %s", self._rank, error)
            with contextlib.suppress(MusterError):
                self._handle.abandon(str(error))

    def _undo_attempt(self, by_break: bool = False) -> None:
        """Puts back what a step that is still open has changed."""

    def leave(self) -> bool:
        """Leaves a job that goes on, and ends the loop. Call it once the last update is applied.

        Returns whether another replica has the job's state. If none has, save it if it matters.
        """
        self._in_place.check()
        self._left = True
        return self._handle.leave()

    def leave_after_step(self) -> None:
        """Has the loop raise `Left` once its next step has ended, so that no member redoes one.

        It is safe to call on any thread, and in a signal handler.
        """
        self._handle.leave_after_step()

    def close(self) -> None:
        """Frees the sockets and threads. In the loop it counts as a `break`. It may be repeated."""
        self._end_loop(by_break=True)
        super().close()

    def _close_after_error(self) -> None:
        self._end_loop(by_break=False)
        self._handle.close_at_once()

    def _before_exit(self, crashed: bool) -> None:
        self._end_loop(not crashed and self._loop is not None and self._loop.script_has_ended())


def _allow_stack_capture() -> None:
    """For `muster status --stacks`. This handler needs no lock, and passes on to the library's."""
    with contextlib.suppress(RuntimeError, ValueError):
        faulthandler.register(core.stack_signal(), core.stack_file(), all_threads=False, chain=True)


def _take_buffers(
    buffers: Mapping[str, object] | Iterable[str], state: dict[str, object]
) -> dict[str, object]:
    """The arrays that `buffers` means, which are taken out of `state`."""
    if isinstance(buffers, Mapping):
        arrays = flatten(buffers, "buffers")
        for name, array in arrays.items():
            if name in state and address_of(state[name]) == address_of(array):
                del state[name]
        return arrays
    names = dict.fromkeys(texts("buffers", buffers))
    if missing := [name for name in names if name not in state]:
        raise InvalidArgumentError(
            f"buffers names {missing[0]!r}, which is not an array of state; to give further "
            "arrays, make buffers a dict"
        )
    return {name: state.pop(name) for name in names}
