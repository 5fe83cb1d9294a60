"""Averages gradients over the ranks as DDP does, and keeps this worker's sum until that is done."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from muster import _events
from muster._step import Step
from muster.torch._buckets import Bucket, group, make_bucket
from muster.torch._data_plane import DataPlane, GroupError
from muster.torch._sparse import sparse_parameters

_BUCKET_BYTES = 8 << 20


class Gradients:
    """Each rank that this worker runs adds to `.grad`. The buckets only get copies."""

    def __init__(self, modules: list[nn.Module], size: int, plane: DataPlane) -> None:
        self._parameters = list(dict.fromkeys(p for each in modules for p in each.parameters()))
        self._sparse = sparse_parameters(modules)
        self._size = size
        self._plane = plane
        self._trained: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        self._buckets: list[Bucket] = []
        self._hooks: list[Any] = []
        self._overlaps = True
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self.begin()

    def begin(self) -> None:
        self._earlier: dict[nn.Parameter, Tensor] | None = None  # What the script has left there.
        self._sums: dict[nn.Parameter, Tensor] = {}
        self._early: tuple[Step, int] | None = None  # With the quorum that has buckets under way.
        self._is_stale = False

    def enter(self, step: Step) -> None:
        """At the start of a quorum."""
        if self._plane.enter(step):
            self._make_buckets()

    def close(self) -> None:
        self._remove_hooks()
        self._plane.close()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def before_backward(self, step: Step | None = None) -> None:
        """With `step`, no gradient comes after this pass, so reductions may start during it."""
        if self._earlier is None:
            self._lay_out()
            self._earlier = {p: p.grad.clone() for p in self._trained if p.grad is not None}
            self.discard()
        if step is not None and self._overlaps and self._hooks and not self._sums:
            self._restart()
            self._early = step, step.quorum

    def _lay_out(self) -> None:
        if (trainable := [each.requires_grad for each in self._parameters]) == self._trainable:
            return
        self._trainable = trainable
        self._trained = [each for each in self._parameters if each.requires_grad]
        self._make_buckets()

    def _make_buckets(self) -> None:
        self._remove_hooks()
        self._buckets = []
        self._plane.begin([])
        dense = [each for each in self._trained if each not in self._sparse]
        self._buckets = list(map(make_bucket, group(dense, _BUCKET_BYTES)))
        self._places = {
            parameter: (index, slot)
            for index, bucket in enumerate(self._buckets)
            for slot, parameter in enumerate(bucket.parameters)
        }
        if len(self._buckets) > 1 and self._size > 1:
            self._hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in dense]

    def _restart(self) -> None:
        self._plane.begin(self._buckets)
        self._started = 0
        for bucket in self._buckets:
            bucket.clear()

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        if self._early is None or parameter.grad is None:
            return
        step, quorum = self._early
        index, slot = self._places[parameter]
        bucket = self._buckets[index]
        with self._lock:
            self._is_stale |= bool(bucket.used[slot]) or index < self._started
            if self._is_stale or step.quorum != quorum:
                return
            bucket.add(slot, parameter.grad.detach().to_dense(), self._size)
            bucket.awaited[slot] = 0
            # All workers start them in the same order. Nothing is left to overlap with the last.
            while self._started < len(self._buckets) - 1:
                if not self._buckets[self._started].is_full:
                    break
                self._start_next(step)

    def _start_next(self, step: Step) -> None:
        bucket = self._buckets[self._started]
        bucket.seal(self._size)
        self._plane.start(step, bucket)
        self._started += 1

    def before_exchange(self) -> None:
        """All workers must have started the same reductions by then. How many one has started
        depends on how far its device has got, and on the parameters that it has used."""
        if self._early is None:
            return
        step, quorum = self._early
        with self._lock:
            if step.quorum == quorum and any(any(each.used) for each in self._buckets):
                while self._started < len(self._buckets) - 1:
                    self._start_next(step)
                self._plane.flush(step)

    def discard(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def set_aside(self, is_last: bool) -> None:
        """After a rank's micro-batches, so that the sum is added up as DDP would.

        If another rank's follow, it waits on the host: a device may have no room for both.
        """
        for parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                if (known := self._sums.get(parameter)) is not None:
                    gradient = known + gradient.to(known.device)
                self._sums[parameter] = gradient if is_last else gradient.cpu()
                parameter.grad = None

    @torch.no_grad()
    def reduce(self, step: Step) -> Any:
        """It may be repeated. Returns what `hand_out` needs to hear from this worker, if any."""
        self.before_backward()
        self.set_aside(is_last=True)
        if self._early != (step, step.quorum):
            self._restart()
            self._is_stale = False
        self._early = None
        while not self._reduce_rest(step):
            self._restart()
        if len(self._sums) == len(self._trained) and not (self._sparse or self._is_stale):
            return None
        unused = [index for index, each in enumerate(self._trained) if each not in self._sums]
        sparse = [(i, self._sums.get(p)) for i, p in enumerate(self._trained) if p in self._sparse]
        return self._is_stale, unused, sparse

    def _reduce_rest(self, step: Step) -> bool:
        """False: a process group has failed among live workers, who now use the links."""
        rest = self._buckets[self._started :]
        for bucket in rest:
            for slot, parameter in enumerate(bucket.parameters):
                if not bucket.used[slot] and parameter in self._sums:
                    total = self._sums[parameter].to(parameter.device)
                    bucket.add(slot, total.to_dense(), self._size)
            bucket.seal(self._size)
        try:
            self._plane.finish(step, rest)
            self._plane.wait(step)
        except GroupError as error:
            if not step._call_failed:
                _events.logger.warning("%s, so the gradients go through host memory", error)
                if self._plane.close():
                    self._make_buckets()
                return False
        return True

    @torch.no_grad()
    def hand_out(self, notes: Sequence[Any]) -> bool:
        """`notes` has one for each worker. False: a gradient came too late, so reduce again."""
        if any(note and note[0] for note in notes):
            self._overlaps = False
            return False
        unused = set.intersection(*(set(note[1]) if note else set() for note in notes))
        skipped = {self._trained[index] for index in unused}
        for bucket in self._buckets:
            bucket.open(self._size, self._size)
            bucket.hand_out(each not in skipped for each in bucket.parameters)
        terms = [(self._trained[i], term) for note in notes if note for i, term in note[2]]
        shares = [(p, term.to(p.device) / self._size) for p, term in terms if term is not None]
        for parameter, term in (*shares, *(self._earlier or {}).items()):
            parameter.grad = term if parameter.grad is None else parameter.grad + term
        self.begin()
        return True
