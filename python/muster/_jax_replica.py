"""The step loop for pytrees."""

from __future__ import annotations

import array
import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from muster import _jax_layout, _jax_reductions, _replica, _step
from muster._arguments import Op
from muster._errors import FailureError, InvalidArgumentError
from muster._jax_flat import Workspace
from muster._jax_forward import Evaluation, ForwardPasses, Snapshot
from muster._jax_nnx import Optimizers, outside_variables
from muster._jax_random import Sampler, generators_preserved, key_of
from muster._jax_reductions import Model
from muster._jax_repeats import RepeatCheck
from muster._jax_state import State
from muster._seeds import mix, seed_host
from muster._shared_work import visit_items

_Tree = TypeVar("_Tree")


def _code_of(function: object) -> object:
    """The same for a function that each step defines again."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__wrapped__", function)
    return getattr(function, "__code__", type(function))


class Step:
    """One attempt at one step. It also has every attribute of `muster.Step`, such as `skip`.

    Its reductions return new trees, whose values mean nothing unless `commit` then returns True.
    """

    def __init__(
        self,
        state: State,
        step: _step.Step,
        is_first: bool,
        mapped: set[object],
        models: dict[object, Model],
        space: Workspace,
    ) -> None:
        self._state = state
        self._step = step
        self._is_first = is_first  # This process has committed no step.
        self._mapped = mapped  # The code of the functions that `map` has checked.
        self._models = models  # What each `mean_over` last gave in this quorum, in shapes alone.
        self._space = space
        self._loops = 0  # Over micro-batches or items, which have ended.
        self._index: int | None = None  # Of the micro-batch or the item that is running.
        self._has_micro_batches = False
        self._is_merging = False
        self._is_shared_by_hand = False

    def __repr__(self) -> str:
        return repr(self._step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    @property
    def epoch(self) -> int:
        """How many whole epochs of the `Sampler` came before this step."""
        return self._state.positions.epoch(self._step.number)

    def key(self, index: int | None = None) -> jax.Array:
        """Returns the random key of micro-batch `index`, by default of the one that is running.

        It is the same whoever runs that micro-batch, and on a retry. Between micro-batches the
        default is a key of the step, which all members share. Split it if you need several.
        """
        return key_of(self._seed("key", self._index if index is None else int(index)))

    def share(self, count: int) -> range:
        """As `muster.Step.share`. Unlike `micro_batches`, it seeds nothing."""
        self._is_shared_by_hand = True
        return self._step.share(count)

    def micro_batches(self, count: int | Sampler) -> Iterator[Any]:
        """Yields what `mean_over` would give its function, for a program that adds up by itself.

        Every member must run the loop to its end, where it merges what `flax.nnx` has changed.
        """
        total, argument = self._work(count)
        calls = [(index, True) for index in self._step.share(total)]
        return (argument(index) for index, _ in self._micro_batches(total, calls, exact=False))

    def mean_over(
        self, count: int | Sampler, function: Callable[[Any], _Tree], *, exact: bool = False
    ) -> _Tree:
        """Returns the mean of `function(index)` over `range(count)`. The members share the calls.

        With a `Sampler` for `count`, the function gets an array of its samples' indices instead.
        Each call has its own `key`, and its own seeds for NumPy, `random` and the state's
        `nnx.Rngs`. A member whose share is empty makes the first call once, for the shapes alone.
        In step 0, each of several members makes it once more, to check that it can be repeated. An
        `exact` mean has the same bits with any members.
        """
        total, argument = self._work(count)
        kind = _jax_reductions.ExactMean if exact else _jax_reductions.Mean
        step, place = self._step, (self._loops, _code_of(function))
        share, mean = step._replica._kept.share(step, total), kind(self._space, total)
        check = RepeatCheck() if step.number == 0 and min(total, self.members) > 1 else None
        calls = [(index, True) for index in share]
        if not share and not check and place in self._models:
            mean.begin(self._models[place])
        elif check or not share:
            calls.insert(int(0 in share), (0, False))
        is_first_loop = not (self._has_micro_batches or self._is_shared_by_hand or check)
        gathers = is_first_loop and step._replica._can_keep_work()
        keeps = gathers and not (step.learner or step.failed or step._replica._kept.needs_order)

        def more() -> list[tuple[int, bool]] | None:
            """The calls that fall to this member after a failure. None once the loop is over."""
            nonlocal share
            mean.prepare(step)
            # No reduction begins before all members have ended, so a death before that spoils none.
            step.allreduce(array.array("b", [0]))
            if not (keeps and step._call_failed and step._replica._resume(step, total, share)):
                return None
            done, kept = len(share), step._replica._kept
            share = share if kept.is_undecided else kept.share(step, total)
            return [(index, True) for index in share[done:]]

        work = self._micro_batches(total, calls, exact, more if gathers else None, keeps)
        with contextlib.closing(work):
            for index, counts in work:
                try:
                    term = function(argument(index))
                except Exception:
                    if counts or not share:
                        raise
                    continue  # The program may have data for each of its own calls, and no more.
                if check and index == 0:
                    check.add(term)
                if counts:
                    mean.add(term)
                elif not (share or mean.has_begun):
                    self._models[place] = mean.model_of(term)
                    mean.begin(self._models[place])
                del term
        if check:
            check.judge(self._step)
        result: _Tree = mean.result(self._step)
        return result

    def allreduce(self, tree: _Tree, op: Op = "sum", *, quantized: bool = False) -> _Tree:
        """Returns the tree with each leaf reduced by `op` over the members.

        It makes one call for each type of leaf. `quantized` sends 8 bits for each element of the
        floats of up to 32 bits.
        """
        self._is_shared_by_hand = True
        result: _Tree = _jax_reductions.allreduce(self._space, self._step, tree, op, quantized)
        return result

    def mean(self, tree: _Tree, weight: float, *, quantized: bool = False) -> _Tree:
        """Returns the mean of the members' trees, in which this one counts for `weight`.

        The values of a tree of weight zero play no part, even if they are NaN. If all weights are
        zero, so is the mean. `quantized` is as in `allreduce`.
        """
        self._is_shared_by_hand = True
        result: _Tree = _jax_reductions.weighted_mean(
            self._space, self._step, tree, float(weight), quantized
        )
        return result

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """As `muster.Step.map`. Each item has its own `key` and seeds. Arrays come as NumPy's.

        The function may update the state's nnx metrics, which then have all the items' updates.
        """
        visit = visit_items(items)
        evaluation = Evaluation(self._state.tree()) if self._state.has_objects else None

        def call(item: Any) -> Any:
            return function(item), evaluation.take() if evaluation else []

        def visit_seeded(is_own: Callable[[int], bool], run: Callable[[int, Any], None]) -> Any:
            def run_seeded(index: int, item: Any) -> None:
                self._seed_work(index, evaluation)
                run(index, item)

            with self._shared_work("map", evaluation):
                return visit(is_own, run_seeded)

        # An evaluation may first come at any step, and the search is too slow for each.
        code = _code_of(function)
        outsiders = None if code in self._mapped else self._outsiders()
        results = self._step._map("map", call, visit_seeded)
        self._loops += 1
        if outsiders:
            outsiders.check_no_metric_changed()
        self._mapped.add(code)
        if evaluation:
            evaluation.merge([changes for _, changes in results])
        return [result for result, _ in results]

    def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `muster.Step.once`. The call may not change the state's objects."""

        @functools.wraps(function)
        def call() -> Any:
            snapshot = Snapshot(self._state.tree()) if self._state.has_objects else None
            with self._shared_work("once", snapshot):
                return function(*args, **kwargs)

        return self._step.once(call)

    def commit(self) -> bool:
        """Returns whether the step committed. If so, assign the next state to `replica.state`."""
        self._state.check_intact()  # One that is gone must not be voted for.
        if self._is_merging and not self._step._call_failed:
            raise FailureError(
                "a loop over step.micro_batches() has not ended, so what it changed in the state "
                "is not merged; run it to its end, or call skip() or veto()"
            )
        if self._state.has_objects and self._is_shared_by_hand and not self._has_micro_batches:
            Snapshot(self._state.tree(), self._state.leaves).check_unused()
        # After the commit, a device's error would spoil the state, and a save would have to wait.
        self._space.wait()
        if committed := self._step.commit():
            self._state.commit(self._step.number)
        return committed

    def _seed(self, purpose: str, index: int | None) -> int:
        place = () if index is None else (self._loops, index, self._step._replica.shard)
        return mix(self._state.seed, self._step.number, purpose, *place)

    def _seed_work(self, index: int, snapshot: Snapshot | None) -> None:
        self._index = index
        seed_host(self._seed("host", index))
        if snapshot:
            snapshot.seed(self._seed("streams", index))

    def _work(self, count: int | Sampler) -> tuple[int, Callable[[int], Any]]:
        """The number of micro-batches, and what the program gets for each index."""
        if not isinstance(count, Sampler):
            if count < 1:
                raise InvalidArgumentError(f"count is {count}; a step needs a micro-batch")
            return count, int
        shard, shards = self._step._replica.shard, self._step._replica.ranks_per_replica
        first = self._state.positions.place(count, self._state.seed, shards)
        return count.micro_batches, lambda index: np.array(
            count._batch_at(first + (index * shards + shard) * count.batch_size)
        )

    def _outsiders(self) -> Snapshot | None:
        variables = outside_variables(self._state.tree())
        return Snapshot(variables) if variables else None

    def _micro_batches(
        self,
        count: int,
        calls: list[tuple[int, bool]] | None,
        exact: bool,
        more: Callable[[], list[tuple[int, bool]] | None] | None = None,
        keeps: bool = False,
    ) -> Generator[tuple[int, bool], None, None]:
        """`calls` has each index, and whether that call counts. `more` may give further ones."""
        self._has_micro_batches, self._is_merging = True, self._state.has_objects
        outsiders = self._outsiders() if self._is_first else None
        passes = None
        if self._is_merging:
            passes = ForwardPasses(self._state.tree(), outsiders, self._space.inner)
        try:
            with generators_preserved():
                while calls is not None:
                    for index, counts in calls:
                        self._seed_work(index, passes)
                        yield index, counts
                        if passes and counts:
                            passes.collect()
                        elif passes:
                            passes.reset()
                        if counts and not keeps and self._step.failed:
                            break
                    calls = more() if more else None
        finally:
            self._index = None
            self._loops += 1
            if passes:
                passes.reset()
        if outsiders:
            outsiders.check_no_metric_changed()
        if passes:
            passes.merge(self._step, count, exact)
        self._is_merging = False

    @contextlib.contextmanager
    def _shared_work(self, call: str, snapshot: Snapshot | None) -> Iterator[None]:
        try:
            with generators_preserved():
                yield
        finally:
            self._index = None
        if snapshot:
            snapshot.undo_shared_work(call)


class Replica(_replica.Replica):
    """A `muster.Replica` whose state is a pytree.

    Healing gives the loop new arrays, and leaves alone those that the program holds. The objects of
    `flax.nnx` stay the program's own: Muster heals them in place, and restores them for a retry.

    Args:
        state: Any pytree of arrays, random keys and numbers.
        seed: Fixes `Step.key`, a `Sampler`'s order, and the micro-batches' random numbers. The
            default follows from the initial state and from any `numpy.random.seed`, and a resumed
            job keeps it.
        **options: The options of `muster.Replica`, apart from `buffers` and `in_place`.
    """

    def __init__(self, state: object, *, seed: int | None = None, **options: Any) -> None:
        for name in ("buffers", "in_place"):
            if name in options:
                raise TypeError(f"JAX's arrays never change, so a muster.jax.Replica has no {name}")
        # The callbacks hold this and not the replica, which is thus freed when it is dropped.
        self._state = State(state, seed)
        super().__init__((self._state.save, self._state.load), **options)
        assert self._callbacks is not None
        self._callbacks.upgrade = _jax_layout.upgrade
        callbacks = weakref.proxy(self._callbacks)
        self._state.checkpoint = lambda: callbacks.source

    @property
    def state(self) -> Any:
        """The latest state. Assign to it once after each `commit` that returned True."""
        return self._state.tree()

    @state.setter
    def state(self, tree: object) -> None:
        self._state.assign(tree)

    @property
    def seed(self) -> int:
        """The job's seed, once the loop has begun."""
        return self._state.seed

    def steps(self, total: int) -> _replica.Steps[tuple[Step, Any]]:  # type: ignore[override]
        """As `muster.Replica.steps`, but each attempt comes with the state that it starts from.

        After the loop, the job's final state is `state`.
        """
        return _replica.Steps(lambda: self._with_state(total))

    def _with_state(self, total: int) -> Iterator[tuple[Step, Any]]:
        self._state.begin()
        is_first = True  # Until a step has committed.
        mapped: set[object] = set()
        models: dict[object, Model] = {}
        space = Workspace()
        with contextlib.closing(self._attempts(total)) as attempts:
            for step in attempts:
                optimizers = Optimizers() if is_first else None
                self._state.begin_attempt(step.number)
                space.forget()
                if step._starts_quorum:  # Other shapes than the members' would have ended the last.
                    models.clear()
                yield Step(self._state, step, is_first, mapped, models, space), self._state.tree()
                self._state.end_attempt()
                if optimizers and step._applied:
                    optimizers.check(self._state.leaves)
                is_first &= not step._applied

    def _undo_attempt(self, by_break: bool = False) -> None:
        self._state.undo()

    def leave(self) -> bool:
        """Does the same as `muster.Replica.leave`. Assign the last committed state first."""
        self._state.settle()
        return super().leave()
