"""Collects a step's gradients as the backward passes make them, and averages them over members."""

from __future__ import annotations

import array
import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muster import _events
from muster._allocator import keep_freed_memory
from muster._errors import FailureError, InvalidArgumentError
from muster._native import core
from muster._step import Step
from muster.torch._buckets import Bucket, group
from muster.torch._data_plane import DataPlane, GroupError
from muster.torch._placeholders import Placeholders
from muster.torch._sameness import Sameness, warn_if_same
from muster.torch._shards import is_sharded, local, most_sharded, sum_over_shards
from muster.torch._sparse import SparseGradients, sparse_parameters
from muster.torch._tensor_parallel import placed_like

# Weights are added as multiples of this, so that their sum does not depend on the members.
_WEIGHT_UNIT = 2.0**-20
_MAX_WEIGHT = 2.0**24
# A member whose process group alone keeps failing drops out before its vetoes fail the job.
_MOST_FAILURES_ALONE = 3


class _Weights:
    """How much a member's gradients count for in one attempt."""

    def __init__(self, sharded: Any) -> None:
        self._sharded = sharded
        self.counts_passes = self.weighing = False
        self._given: int | None = None
        self._micro_batches = 0
        self._uncounted = 1  # Micro-batches that count once a gradient comes.
        self._in_loop = False

    def next_micro_batch(self) -> None:
        # FSDP may hold gradients back until a later micro-batch.
        held_back = self._in_loop and self._sharded is not None
        self._uncounted = 1 + (self._uncounted if held_back else 0)
        self._in_loop, self.counts_passes = True, False

    def on_gradient(self) -> None:
        if not self.weighing:
            self._micro_batches += self._uncounted
            self._uncounted = 0

    def give(self, weight: float) -> None:
        self._given = (self._given or 0) + round(weight / _WEIGHT_UNIT)
        self._uncounted = max(0, self._uncounted - 1)

    def total(self, passes: int) -> int:
        """In units, and summed over the shards, whose gradients FSDP has averaged."""
        plain = passes if self.counts_passes and self._given is None else self._micro_batches
        own = round(plain / _WEIGHT_UNIT) + (self._given or 0)
        if self._sharded is not None and self._given is not None:
            return sum_over_shards(self._sharded, own)
        return own * self.shards

    @property
    def shards(self) -> int:
        return 1 if self._sharded is None else int(self._sharded.device_mesh.size())


class _Layout:
    """The buckets of the parameters that are trainable at one time."""

    def __init__(self, buckets: list[Bucket], placeholders: Placeholders) -> None:
        self.buckets = buckets
        self.places = {
            id(parameter): (index, slot)
            for index, bucket in enumerate(buckets)
            for slot, parameter in enumerate(bucket.parameters)
        }
        self.watch(placeholders)

    def watch(self, placeholders: Placeholders) -> None:
        self.placeholders = placeholders
        self.native_places = core.Places()
        for bucket in self.buckets:
            for slot, parameter in enumerate(bucket.parameters):
                if parameter not in placeholders:
                    self.native_places.add(parameter, bucket.slots, slot)


class Gradients:
    """Each gradient leaves `.grad` for its bucket at once, and comes back as part of the mean.

    A step has one *phase* for each of its loops over micro-batches, and each phase has one mean.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        names: Mapping[nn.Parameter, str],
        make_bucket: Callable[[list[nn.Parameter]], Bucket],
        bucket_bytes: int,
        plane: DataPlane,
        overlap: bool,
    ) -> None:
        keep_freed_memory()
        self._modules, self._names = modules, names
        self._own = {p for each in modules for p in each.parameters()}
        self._parameters: list[nn.Parameter] = []
        self._sharded = most_sharded(sorted(self._own, key=names.__getitem__))
        self._make_bucket = make_bucket
        self._bucket_bytes = bucket_bytes
        self._plane = plane
        self._overlap = overlap
        self._unbucketed = sparse_parameters(modules)
        self._sparse = SparseGradients(names)
        # By which parameters are trainable. A step may switch between a few, as a GAN's does.
        self._layouts: dict[tuple[bool, ...], _Layout] = {}
        self._in_use: set[tuple[bool, ...]] = set()
        self._trainable: tuple[bool, ...] = ()
        self._watches_all = True  # Until a step has shown that the script leaves `.grad` alone.
        self._hooks: dict[int, Any] = {}
        # Open from a gradient that `_on_gradient` has added, until anything else happens.
        self._collector = core.Collector()
        self._step: Step | None = None
        self._wants_exchange: Callable[[], bool] | None = None
        self._on_first: Callable[[], None] | None = None  # For an attempt's first gradient.
        self._failures_alone = 0
        self._discarding = False
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    def set_order(self, parameters: list[nn.Parameter]) -> None:
        """The one that all members have."""
        ordered = [each for each in parameters if each in self._own]
        if list(map(id, ordered)) != list(map(id, self._parameters)):
            self._parameters = ordered
            self._drop_layouts(set())

    def begin(
        self, step: Step, wants_exchange: Callable[[], bool], on_first: Callable[[], None]
    ) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._drop_layouts(set() if self._plane.enter(step) else self._in_use)
        self._in_use = set()
        self._step, self._wants_exchange, self._on_first = step, wants_exchange, on_first
        self._earlier: dict[nn.Parameter, Tensor] = {}  # What earlier phases have left in `.grad`.
        self.veto_reason: str | None = None  # Why the attempt must be redone.
        self.exchanges = False  # Some member's `wants_exchange`.
        self.skipped = False  # By a member that had not reduced yet.
        self.had_any = False
        self._owes_wait = False
        self._sameness = Sameness()
        self._begin_phase(step.active_members)  # One micro-batch each, unless `expect` says more.

    def _begin_phase(self, count: int) -> None:
        self._collector.close()
        self._count = count
        self._last = True
        self._started = 0
        self._weights = _Weights(self._sharded)
        self._sparse.terms, self._sparse.micro_batch = [], 0
        self._planned = self.reduced = self._keeps = False
        self._choose_layout()

    def end(self) -> None:
        self._collector.close()
        self._step = self._wants_exchange = self._on_first = None
        self._layout.placeholders.clear()

    def stop_watching_all(self) -> None:
        """One placeholder in each step costs next to nothing."""
        if self._watches_all and self.had_any:
            self._watches_all = False
            for trainable, layout in self._layouts.items():
                layout.placeholders.close()
                is_current = trainable == self._trainable
                layout.watch(self._placeholders() if is_current else Placeholders([], []))

    def close(self) -> None:
        self._collector.close()
        self._step = self._wants_exchange = self._on_first = None
        self._drop_layouts(set())
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._plane.begin([])
        self._plane.close()

    def _find_trainable(self) -> tuple[bool, ...]:
        return tuple([each.requires_grad for each in self._parameters])

    def _drop_layouts(self, kept: set[tuple[bool, ...]]) -> None:
        for trainable in set(self._layouts) - kept:
            self._layouts.pop(trainable).placeholders.close()

    def _placeholders(self) -> Placeholders:
        trained = [each for each in self._parameters if each.requires_grad]
        if not self._watches_all:
            trained = trained[-1:] if self._sharded is None else []
        return Placeholders(trained, self._modules)

    def _choose_layout(self) -> None:
        self._trainable = trainable = self._find_trainable()
        if trainable not in self._layouts:
            self._buckets = []
            self._plane.begin([])
            self._layout = _Layout([], Placeholders([], []))
            if not self._in_use and len(self._layouts) == 1:  # So that memory holds only one.
                self._drop_layouts(set())
            trained = list(itertools.compress(self._parameters, trainable))
            hook = functools.partial(self._collector.collect, self._on_gradient, self._on_full)
            for each in trained:
                if id(each) not in self._hooks:
                    self._hooks[id(each)] = each.register_post_accumulate_grad_hook(hook)
            dense = [each for each in trained if each not in self._unbucketed]
            buckets = [self._make_bucket(each) for each in group(dense, self._bucket_bytes)]
            self._layouts[trainable] = _Layout(buckets, self._placeholders())
        self._in_use.add(trainable)
        self._layout = self._layouts[trainable]
        self._buckets = self._layout.buckets
        for bucket in self._buckets:
            bucket.clear()
        self._plane.begin(self._buckets)

    def _has_begun(self) -> bool:
        return self.reduced or bool(self._sparse.terms) or any(any(b.used) for b in self._buckets)

    def next_phase(self, applied: set[nn.Parameter]) -> None:
        """The gradients of the parameters `applied` have been used, and the others add up."""
        self._earlier = {}
        for parameter in self._parameters:
            if parameter.grad is not None and parameter not in applied:
                self._earlier[parameter] = parameter.grad.clone()
            parameter.grad = None
        self._begin_phase(self._count)

    def expect(self, count: int) -> None:
        """The phase has so many micro-batches."""
        if self._has_begun():
            raise FailureError(
                "a loop over a step's micro-batches must come before any backward pass, or after "
                "another such loop has ended"
            )
        if self._trainable != self._find_trainable():
            self._choose_layout()
        self._count, self._planned = count, True

    def keep(self, keeps: bool) -> None:
        """Whether `reduce` may be asked to keep the sums."""
        self._plane.keep(keeps)
        self._keeps = keeps

    def go_on(self, step: Step) -> None:
        """With the sums that `reduce` has kept, in a new quorum."""
        self._plane.enter(step)
        self._plane.begin(self._buckets)
        self._plane.keep(self._keeps)

    def count_passes(self, count: int) -> None:
        """The program may be about to loop over its share by itself."""
        if not (self._planned or self._has_begun()):
            self._count, self._last, self._weights.counts_passes = count, False, True

    def next_micro_batch(self, index: int, last: bool) -> None:
        self._collector.close()
        self._weights.next_micro_batch()
        self._sparse.micro_batch = index
        self._last = last

    def backward(self, loss: Tensor, weight: float) -> None:
        if not 0 <= weight <= _MAX_WEIGHT:
            raise InvalidArgumentError(f"weight is {weight}; it must be from 0 to 2**24")
        self._collector.close()
        self._weights.weighing = True
        # A mean over no items is NaN. FSDP has already mixed it with the other shards'.
        self._discarding = weight == 0 and self._sharded is None
        try:
            (loss * weight).backward()
        finally:
            self._collector.close()
            self._weights.weighing = self._discarding = False
        self._weights.give(weight)

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        step, gradient = self._step, parameter.grad
        if step is None or gradient is None:
            return
        if self.reduced:
            raise FailureError(
                f"a backward pass came after step {step.number} had averaged its gradients; make "
                "them all inside a loop over its micro-batches"
            )
        if not self.had_any and self._on_first:
            with self._lock:
                step._has_begun = self.had_any = True
                self._on_first()
        gradient = placed_like(parameter, gradient)
        place = self._layout.places.get(id(parameter))
        if place is None and parameter not in self._unbucketed:
            return  # It was frozen when the phase began, and `reduce` will find its gradient.
        self._layout.placeholders.put(parameter)
        if step.spare or self._discarding or self.skipped:
            return
        if step.number == 0:
            self._sameness.add(parameter, gradient)
        if place is None or gradient.is_sparse:
            with self._lock:
                self._sparse.add(parameter, gradient)
                self._weights.on_gradient()
            return
        index, slot = place
        bucket = self._buckets[index]
        plain = not gradient.requires_grad and not is_sharded(gradient)
        with self._lock:
            if index < self._started:
                self._give_up_overlap()
                return
            bucket.add(slot, gradient if plain else local(gradient), self._count)
            self._weights.on_gradient()
            if self._last and self._overlap:
                bucket.awaited[slot] = 0
                self._start_ready(step)
            if step.number:  # The first step's gradients are also checked for sameness.
                places = self._layout.native_places
                self._collector.open(places, self._count, self._last and self._overlap)

    def _on_full(self) -> None:
        assert self._step is not None
        with self._lock:
            self._start_ready(self._step)

    def _start_ready(self, step: Step) -> None:
        # All members must start them in the same order. Nothing is left to overlap with the last.
        while self._started < len(self._buckets) - 1 and self._buckets[self._started].is_full:
            bucket = self._buckets[self._started]
            bucket.seal(self._count)
            self._plane.start(step, bucket)
            self._started += 1

    def _give_up_overlap(self) -> None:
        self._collector.close()
        if self._overlap:
            self._overlap = False
            self.veto_reason = "a parameter got a second gradient after its first had been sent"
            _events.logger.warning(
                "%s, so this step is redone, and reductions now wait for the last backward pass; "
                "overlap=False saves that",
                self.veto_reason,
            )

    def reduce(self, skips: bool, agree: Callable[[bool], bool] | None, waits: bool) -> None:
        """With `agree`, which asks all shards, a failure may leave the sums as they were.

        Unless it `waits`, the device may still be reducing, and `wait` must come before the vote.
        """
        step = self._step
        if step is None or self.reduced:
            return
        self._collector.close()
        self.reduced = True
        self._layout.placeholders.clear()
        if self.skipped:
            self._hand_out_zeros()
            return
        passes = [*(max(each.used) for each in self._buckets), self._sparse.passes()]
        weight = self._weights.total(max(passes))
        if not all(self._trainable):
            self._check_frozen()
        rest = self._buckets[self._started :]
        for bucket in rest:
            bucket.seal(self._count)
        tally = error = None
        try:
            self._plane.finish(step, rest)
            tally = self._tally(step, weight, skips)
        except GroupError as caught:
            error = caught
        if agree is not None and not agree(not step._call_failed):
            if agree(self._undo(step)):
                self.reduced = False
                return
            tally = None
        if error is not None:
            self._fail(error)
            return
        if not waits:
            self._plane.zero_if_failed()
        # The device is still busy, so the time that this takes is hidden.
        self._hand_out_mean(step, tally)
        self._owes_wait = True
        if waits or self.skipped:  # After a skip, the members make no more calls.
            self.wait()

    def wait(self) -> None:
        if self._owes_wait and self._step is not None:
            self._owes_wait = False
            try:
                self._plane.wait(self._step)
            except GroupError as error:
                self._fail(error)
            else:
                self._failures_alone = 0

    def _fail(self, error: GroupError) -> None:
        self._failures_alone += error.alone
        if self._failures_alone == _MOST_FAILURES_ALONE:
            raise FailureError(f"{error}, on this member alone, again and again") from error
        self.veto_reason = str(error)
        self._hand_out_zeros()

    def _undo(self, step: Step) -> bool:
        if self.veto_reason:
            return False
        self._started = 0
        for bucket in self._buckets:
            bucket.await_all()
        return self._plane.undo(step)

    def _check_frozen(self) -> None:
        for parameter, was_trainable in zip(self._parameters, self._trainable, strict=True):
            if not was_trainable and parameter.requires_grad:
                self.veto_reason = "a parameter was unfrozen after the step's backward passes began"
            elif not was_trainable and parameter.grad is not None:
                raise FailureError(
                    f"{self._names[parameter]!r} was unfrozen and frozen again inside a loop over "
                    "micro-batches, so its gradient was not averaged; unfreeze it before the loop"
                )

    def _tally(self, step: Step, weight: int, skips: bool) -> array.array[int] | None:
        assert self._wants_exchange is not None
        flags = self._wants_exchange(), bool(self._sparse.terms), skips
        tally = array.array("q", [0 if step.spare else weight, *flags, *self._sameness.terms()])
        for bucket in self._buckets:
            tally.extend(bucket.used)
        step.allreduce(tally)
        return None if step._call_failed else tally

    def _hand_out_mean(self, step: Step, tally: array.array[int] | None) -> None:
        if tally is None:
            return self._hand_out_zeros()
        self.exchanges |= bool(tally[1])
        self.skipped = bool(tally[3])
        if step.number == 0 and step.member_index == 0:
            warn_if_same(*tally[4:7])
        total, used = tally[0] * _WEIGHT_UNIT / self._weights.shards, iter(tally[7:])
        with torch.no_grad():
            for bucket in self._buckets if total else ():
                bucket.open(self._count, total)
                bucket.hand_out(used)
            if tally[2] and total:
                self._sparse.hand_out(step, total)
            for parameter, earlier in self._earlier.items():
                parameter.grad = earlier if parameter.grad is None else parameter.grad + earlier
        return None

    def _hand_out_zeros(self) -> None:
        """A program that looks at its gradients before the commit must survive a peer's death."""
        with torch.no_grad():
            for bucket in self._buckets:
                bucket.zero()
                bucket.hand_out(itertools.repeat(1))
            for parameter in self._unbucketed:
                if parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter, layout=torch.sparse_coo)
