"""Collects a step's gradients as the backward passes make them, and averages them over members."""

from __future__ import annotations

import array
import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from muster import _events
from muster._errors import FailureError, InvalidArgumentError
from muster._replica import Step
from muster.torch._buckets import Bucket, group
from muster.torch._process_group import GroupError
from muster.torch._reducers import NativeReducer, ProcessGroupReducer
from muster.torch._shards import is_sharded, local, sum_over_shards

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


class Gradients:
    """Each gradient leaves `.grad` for its bucket at once, and comes back as part of the mean."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        make_bucket: Callable[[list[nn.Parameter]], Bucket],
        bucket_bytes: int,
        reducer: NativeReducer | ProcessGroupReducer,
        overlap: bool,
    ) -> None:
        self._parameters = parameters
        sharded = filter(is_sharded, parameters)
        self._sharded = max(sharded, key=lambda each: each.device_mesh.size(), default=None)
        self._make_bucket = make_bucket
        self._bucket_bytes = bucket_bytes
        self._reducer = reducer
        self._overlap = overlap
        self._trainable: list[bool] = []
        self._buckets: list[Bucket] = []
        self._hooks: list[Any] = []
        self._step: Step | None = None
        self._failures_alone = 0
        self._discarding = False
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    def begin(self, step: Step) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if self._reducer.begin(step) or self._trainable != self._find_trainable():
            self._build()
        for bucket in self._buckets:
            bucket.clear()
        self._step = step
        self._count = step.active_members  # One micro-batch each, unless `expect` says otherwise.
        self._last = True
        self._started = 0
        self._weights = _Weights(self._sharded)
        self._planned = self.reduced = False
        self.veto_reason: str | None = None  # Why the attempt must be redone.

    def end(self) -> None:
        self._step = None

    def close(self) -> None:
        self._step = None
        self._unhook()
        self._reducer.close()

    def _find_trainable(self) -> list[bool]:
        return [each.requires_grad for each in self._parameters]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _build(self) -> None:
        self._unhook()
        self._trainable = self._find_trainable()
        trained = [each for each in self._parameters if each.requires_grad]
        self._buckets.clear()
        for index, members in enumerate(group(trained, self._bucket_bytes)):
            self._buckets.append(self._make_bucket(members))
            for slot, parameter in enumerate(members):
                hook = functools.partial(self._on_gradient, index, slot)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _has_begun(self) -> bool:
        return self.reduced or any(any(bucket.used) for bucket in self._buckets)

    def expect(self, count: int) -> None:
        """The whole step has so many micro-batches."""
        if self._has_begun():
            raise FailureError(
                "a step has one loop over its micro-batches, and it comes before any backward pass"
            )
        self._count, self._planned = count, True

    def count_passes(self, count: int) -> None:
        """The program may be about to loop over its share by itself."""
        if not (self._planned or self._has_begun()):
            self._count, self._last, self._weights.counts_passes = count, False, True

    def next_micro_batch(self, last: bool) -> None:
        self._weights.next_micro_batch()
        self._last = last

    def backward(self, loss: Tensor, weight: float) -> None:
        if not 0 <= weight <= _MAX_WEIGHT:
            raise InvalidArgumentError(f"weight is {weight}; it must be from 0 to 2**24")
        self._weights.weighing = True
        # A mean over no items is NaN. FSDP has already mixed it with the other shards'.
        self._discarding = weight == 0 and self._sharded is None
        try:
            (loss * weight).backward()
        finally:
            self._weights.weighing = self._discarding = False
        self._weights.give(weight)

    def _on_gradient(self, index: int, slot: int, parameter: nn.Parameter) -> None:
        step, gradient = self._step, parameter.grad
        if step is None or gradient is None:
            return
        if self.reduced:
            raise FailureError(
                f"a backward pass came after step {step.number} had averaged its gradients; make "
                "them all inside the loop over its micro-batches"
            )
        if gradient.is_sparse:
            raise InvalidArgumentError("Muster averages no sparse gradient; use sparse=False")
        parameter.grad = None
        if step.spare or self._discarding:
            return
        bucket = self._buckets[index]
        plain = not gradient.requires_grad and not is_sharded(gradient)
        with self._lock:
            if index < self._started:
                self._give_up_overlap()
                return
            bucket.add(slot, gradient if plain else local(gradient), self._count)
            self._weights.on_gradient()
            if self._last and self._overlap:
                bucket.awaited.discard(slot)
                self._start_ready(step)

    def _start_ready(self, step: Step) -> None:
        # All members must start them in the same order. Nothing is left to overlap with the last.
        while self._started < len(self._buckets) - 1 and not self._buckets[self._started].awaited:
            bucket = self._buckets[self._started]
            bucket.seal(self._count)
            self._reducer.start(step, bucket)
            self._started += 1

    def _give_up_overlap(self) -> None:
        if self._overlap:
            self._overlap = False
            self.veto_reason = "a parameter got a second gradient after its first had been sent"
            _events.logger.warning(
                "%s, so this step is redone, and reductions now wait for the last backward pass; "
                "overlap=False saves that",
                self.veto_reason,
            )

    def reduce(self) -> None:
        step = self._step
        if step is None or self.reduced:
            return
        self.reduced = True
        weight = self._weights.total(max((max(each.used) for each in self._buckets), default=0))
        if self._trainable != self._find_trainable():
            self.veto_reason = "a parameter's requires_grad changed during the step"
        rest = self._buckets[self._started :]
        for bucket in rest:
            bucket.seal(self._count)
        try:
            self._reducer.finish(step, rest)
            # The device is still busy, so the time that this takes is hidden.
            self._hand_out_mean(step, weight)
            self._reducer.wait(step)
        except GroupError as error:
            self._failures_alone += error.alone
            if self._failures_alone == _MOST_FAILURES_ALONE:
                raise FailureError(f"{error}, on this member alone, again and again") from error
            self.veto_reason = str(error)
            self._hand_out_zeros()
            return
        self._failures_alone = 0

    def _hand_out_mean(self, step: Step, weight: int) -> None:
        refused = any(bucket.refused for bucket in self._buckets)
        tally = array.array("q", [0 if step.spare else weight, refused])
        for bucket in self._buckets:
            tally.extend(bucket.used)
        step.allreduce(tally)
        if step.failed:
            self._hand_out_zeros()
        if step.failed or tally[0] == 0:
            return
        used = iter(tally[2:])
        with torch.no_grad():
            for bucket in self._buckets:
                bucket.open(self._count, tally[0] * _WEIGHT_UNIT / self._weights.shards)
                if tally[1]:
                    bucket.flat.fill_(math.nan)
                bucket.hand_out(used)

    def _hand_out_zeros(self) -> None:
        """A program that looks at its gradients before the commit must survive a peer's death."""
        with torch.no_grad():
            for bucket in self._buckets:
                bucket.flat.zero_()
                bucket.hand_out(itertools.repeat(1))
