"""One attempt at a step of a PyTorch model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from muster import _step
from muster._arguments import at_least
from muster._errors import FailureError
from muster._shared_work import exchange
from muster.torch._attributes import Attributes
from muster.torch._batches import copy_of
from muster.torch._buffers import Buffers
from muster.torch._data import NO_BATCH, BatchSource, Fetch
from muster.torch._discovery import check_no_sync_batch_norm
from muster.torch._gradients import Gradients
from muster.torch._names import parameters_of
from muster.torch._state import State
from muster.torch._stream import Stream
from muster.torch._weight_samples import WeightSamples


@dataclasses.dataclass
class Training:
    """The parts of a replica that last as long as its loop."""

    state: State
    gradients: Gradients
    buffers: Buffers
    source: BatchSource
    attributes: Attributes
    samples: WeightSamples
    scalers: list[torch.amp.GradScaler]
    sync_batch_norms: dict[str, nn.Module]
    has_phases: bool  # It has several optimizers, so one may step before the commit.
    # Between its loops, the script may swap in a moving average or perturb the weights.
    may_swap: bool
    has_swapped: bool = False  # Before its first loop.
    rereads: bool = False  # A step has read a loader twice, so steps now keep their batches.
    skipping: int | None = None  # A step whose skip may have come too late for the others to hear.


class Step:
    """One attempt at one step. It also has every attribute of `muster.Step`, such as `number`.

    The gradients become the weighted mean over all members' micro-batches. They reach `.grad` when
    the loop over this member's micro-batches ends, or else in `reduce` or `commit`.
    """

    def __init__(self, step: _step.Step, training: Training) -> None:
        self._step, self._training = step, training
        self._state, self._gradients = training.state, training.gradients
        self._buffers, self._seeds = training.buffers, training.state.seeds
        self.committed = False
        self._loops = 0
        self._is_by_hand = False  # The program has used the members itself, so no work is kept.
        self._has_first = step._leads  # Of the last loop's micro-batches.
        self._micro_batch: tuple[int, int] | None = None  # Its index, and their number.
        self._applied: set[nn.Parameter] = set()  # By an optimizer, since the last mean.
        self._read: dict[object, tuple[int, dict[int, Any]]] = {}  # For a later loop.
        self._changes: list[dict[str, Any]] = []  # Every member's, to Muster's own record.
        data = self._state.data
        data.begin(step.number)
        self._epoch, self._starts_epoch = data.epoch(), data.starts_epoch()
        if training.has_phases:
            self._state.frozen_before_step = self._state.frozen()
        self._buffers.remember()
        self._state.rollback.keep_rates()
        training.samples.take()
        training.attributes.before_work = None
        self._begin_quorum()
        if self._seeds.used:
            self._seeds.set_alike(step.number, -1)

    def _begin_quorum(self) -> None:
        """Connecting a process group is none of the program's doing."""
        if self._loops:
            self._training.attributes.share(self._step)
            self._gradients.go_on(self._step)
            return
        self._is_held = False
        # A first swap that spoils a learner's copy shows in its hash, and costs only a pause.
        self._hold_state(True, preserves=self._training.has_swapped)
        self._training.attributes.share(self._step)
        self._gradients.begin(self._step, self._has_changes, self._release_state)
        self._step._has_begun = False

    def _hold_state(self, held: bool, preserves: bool = True) -> None:
        """Keeps a signal and a learner from getting weights that are not the last commit's."""
        if (held := held and self._training.may_swap) != self._is_held:
            self._is_held = held
            self._step._handle("step").hold_state(held)
        if held and preserves and self._step._serves_state:
            self._step._handle("step").preserve_all()

    def _release_state(self) -> None:
        if self._is_held and (self._loops <= 1 or self._training.has_phases):
            self._hold_state(False)

    def __repr__(self) -> str:
        return repr(self._step)

    def __getattr__(self, name: str) -> Any:
        self._is_by_hand |= name in ("allreduce", "start_allreduce", "allgather_bytes")
        return getattr(self._step, name)

    @property
    def epoch(self) -> int:
        """How many whole epochs the steps before this one have read through `batches`."""
        return self._epoch

    @property
    def starts_epoch(self) -> bool:
        """Whether this is step 0, or the step before has read the last sample of an epoch."""
        return self._starts_epoch

    @property
    def data_state(self) -> dict[Any, Any]:
        """A dict that belongs to the current micro-batch's index, whichever member runs that.

        It is for what differs between data shards, such as a position in a file or an RNN's hidden
        state. It may hold tensors and plain values, and comes back on the CPU in the next step.
        """
        if self._micro_batch is None:
            raise FailureError("data_state exists only inside a loop over a step's micro-batches")
        return self._state.data.own(*self._micro_batch)

    def share(self, count: int) -> range:
        """Returns what `muster.Step.share` does. In a loop over it, each backward counts once."""
        self._gradients.count_passes(at_least("count", count, 1))
        self._is_by_hand = True
        return self._step.share(count)

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yields this member's part of `range(count)`, and seeds the generators for each."""
        return self._loop(at_least("count", count, 1), lambda index: index)

    def _share(self, count: int) -> Sequence[int]:
        return self._step._replica._kept.share(self._step, count)

    def batches(self, loader: DataLoader[Any] | Stream) -> Iterator[Any]:
        """Yields this member's micro-batches, from a `Stream` or a loader that has a `Sampler`.

        A second loop over the same loader in one step yields the same batches again.
        """
        count, kept = self._read.get(loader, (0, {}))
        self._training.rereads |= bool(count) and not isinstance(loader, Stream)
        if kept:
            return self._loop(count, lambda index: copy_of(kept[index]))
        keeps = self._training.rereads and not isinstance(loader, Stream)

        def open_loader(share: Callable[[int], Sequence[int]]) -> tuple[int, Fetch]:
            count, fetch = self._training.source.open(loader, self._step.number, share)

            def fetch_and_keep(index: int) -> Any:
                kept[index] = copy_of(batch := fetch(index))
                return batch

            return count, fetch_and_keep if keeps else fetch

        count, fetch = open_loader(self._share)
        self._read[loader] = count, kept
        return self._loop(count, fetch, lambda rest: open_loader(lambda _: rest)[1])

    def _loop(
        self, count: int, fetch: Fetch, reopen: Callable[[Sequence[int]], Fetch] | None = None
    ) -> Iterator[Any]:
        """`reopen` gives what fetches other micro-batches than those of this member's share."""
        step, replica = self._step, self._step._replica
        share = self._share(count)
        if self._micro_batch is not None:  # It is zipped with another, which does the rest.
            self._is_by_hand = True
            for index in share:
                with self._seeds.preserved():
                    batch = fetch(index)
                if batch is not NO_BATCH:
                    yield batch
            return
        if self._gradients.reduced and self._loops:
            self._training.may_swap |= not self._training.has_phases
            self._hold_state(True)
            self._gradients.next_phase(self._applied)
            self._applied = set()
        self._gradients.expect(count)
        self._buffers.begin_loop()
        phase = (self._loops,) if self._loops else ()
        # A later loop builds on a mean, which some members may lack.
        keeps = not (self._loops or self._is_by_hand or step.learner) and replica._can_keep_work()
        if replica.ranks_per_replica == 1:  # Several would have to agree on these.
            keeps = keeps and not (step.failed or replica._kept.needs_order)
        self._gradients.keep(keeps)
        self._loops += 1
        self._release_state()
        rest = share
        while True:
            self._has_first = 0 in share
            yield from self._run(count, rest, fetch, phase, keeps)
            if not step._open:
                return
            if not keeps or self._is_by_hand or self._gradients.reduced:
                break
            self._reduce(skips=False, agree=replica._on_all_shards)
            if self._gradients.reduced:
                break
            with self._state.rollback.committed_rates():
                if not replica._resume(step, count, share):
                    break
            done = len(share)
            # If that quorum has failed too, it has shared out nothing.
            share = share if replica._kept.is_undecided else self._share(count)
            rest = share[done:]
            fetch = reopen(rest) if reopen and rest else fetch
        self.reduce()
        # An update that draws any must draw the same ones.
        self._seeds.set_alike(step.number, count, *phase)

    def _run(
        self, count: int, indices: Sequence[int], fetch: Fetch, phase: tuple[int, ...], keeps: bool
    ) -> Iterator[Any]:
        step = self._step
        # The ranks of a replica must run the same micro-batches, whatever each has heard.
        may_stop = step._replica.ranks_per_replica == 1
        try:
            for position, index in enumerate(indices):
                if position and may_stop and (self._is_by_hand or not keeps) and step.failed:
                    return
                self._gradients.next_micro_batch(index, last=position + 1 == len(indices))
                self._micro_batch = index, count
                if (batch := fetch(index)) is NO_BATCH:
                    continue
                self._seeds.set(step.number, index, *phase)
                yield batch
                if not step._open:
                    return
                if not self._gradients.reduced:
                    self._buffers.end_micro_batch(index)
        finally:
            self._micro_batch = None

    def backward(self, loss: Tensor, weight: float) -> None:
        """Runs the backward pass of a loss that is a mean over `weight` items, such as tokens.

        It multiplies the loss by `weight`. A plain `loss.backward()` has a weight of 1.
        """
        self._gradients.backward(loss, float(weight))

    def reduce(self) -> None:
        """Waits for the mean gradient, which means nothing unless `commit` then returns True."""
        self._step._handle("reduce")
        self._reduce(skips=False)

    def _reduce(self, skips: bool, agree: Callable[[bool], bool] | None = None) -> None:
        step, gradients = self._step, self._gradients
        if gradients.reduced:
            return
        if gradients.had_any:
            check_no_sync_batch_norm(self._training.sync_batch_norms)
            if not self._loops:
                self._buffers.check_unchanged()
        # The buffers may change until the vote, and one wait for the device can cover their copy.
        waits = not self._buffers.on_device
        gradients.reduce(skips or self._training.skipping == step.number, agree, waits)
        if not gradients.reduced:
            return
        if gradients.skipped and not step._is_skipped:
            # The member that skips is about to vote, wherever the others are in their step.
            self._exchange(skips=True)
            step._is_skipped = not step._call_failed
        self._buffers.end_phase(step, self._has_first)
        self._hold_state(True)

    def evaluate(self, function: Callable[[Any], Any], loader: Iterable[Any]) -> list[Any]:
        """Returns `function(batch)` for each of the loader's batches, which the members share.

        It is `map`, with the replica's modules in eval mode and with no gradients. Give every
        member the whole loader, with an ordinary sampler.
        """
        self._keep_settings("evaluate")
        modules = [each for root in self._state.objects.modules.values() for each in root.modules()]
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.callback(setattr, module, "training", module.training)
            for root in self._state.objects.modules.values():
                stack.callback(root.train, root.training)
                root.eval()
            stack.enter_context(torch.no_grad())
            return self._map("evaluate", function, loader)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Does what `muster.Step.map` does, and seeds the generators for each item."""
        return self._map("map", function, items)

    def _map(self, call: str, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        visit = self._training.source.visit(items)

        def seeded(
            is_own: Callable[[int], bool], run: Callable[[int, Any], None]
        ) -> tuple[int, int]:
            def run_seeded(index: int, item: Any) -> None:
                with self._seeds.preserved():  # The loader's draws must not depend on the share.
                    self._seeds.set(call, self._step.number, index)
                    run(index, item)

            self._seeds.set_alike(call)
            return visit(is_own, run_seeded)

        self._keep_settings(call)
        with self._seeds.preserved():
            if not self._training.samples.changed():
                self._release_state()  # So that a signal need not wait for a long evaluation.
            results = self._step._map(call, function, seeded)
        self._hold_state(True, preserves=self._training.has_swapped)
        return results

    def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Does what `muster.Step.once` does, and puts back the generators afterwards."""
        self._keep_settings("once")
        self._hold_state(True, preserves=self._training.has_swapped)
        with self._seeds.preserved():
            return self._step.once(function, *args, **kwargs)

    def _keep_settings(self, call: str) -> None:
        """So that the program may act on a result at once, as in `scheduler.step(loss)`."""
        self._step._before_commit(call)
        if self._training.may_swap and not self._training.has_swapped:
            self._training.has_swapped = bool(self._training.samples.changed())
        if not self._step._has_begun:
            self._state.rollback.keep_settings()
            self._step.wait()  # For a save on another thread, which has the live objects.
            if (attributes := self._training.attributes).before_work is None:
                attributes.before_work = attributes.changed()

    def _before_optimizer(self, optimizer: Optimizer) -> None:
        if self.committed:
            return
        if not (self._training.has_phases and self._step._open and self._gradients.reduced):
            raise FailureError(
                f"the optimizer may step only once step {self._step.number}'s commit() has "
                "returned True; one of several may also step after a loop over the micro-batches"
            )
        self._state.rollback.keep_optimizer(optimizer)
        self._step._handle("step").preserve_all()
        self._step.wait()
        self._applied.update(parameters_of(optimizer))

    def commit(self) -> bool:
        """Returns whether the step committed. Step the optimizer only if it did."""
        return self._vote("commit")

    def skip(self) -> None:
        """Has every member go to the next step with no update."""
        self._vote("skip")

    def veto(self, reason: str) -> None:
        """Has every member redo the step."""
        self._step._handle("veto")
        self._end()
        self._step.veto(reason)
        self._undo()

    def _has_changes(self) -> bool:
        return self._state.has_changes(self._loops > 0)

    def _exchange(self, skips: bool) -> None:
        if self._gradients.exchanges:
            own = {**self._state.changes(self._loops > 0), "skips": skips}
            self._changes = exchange(self._step, "the end of the step", own) or []

    def _vote(self, call: str) -> bool:
        step, state, skips = self._step, self._state, call == "skip"
        step._handle(call)
        if skips and not step._call_failed:
            self._training.skipping = step.number
        self._reduce(skips)
        self._buffers.start_agreeing(step, step._leads)
        self._gradients.wait()
        if not (reason := self._gradients.veto_reason) and not step._is_skipped:
            self._exchange(skips)
        if reason := reason or state.data.veto_reason(self._changes):
            self.veto(reason)
            return False
        skips |= step._is_skipped or any(each["skips"] for each in self._changes)
        self._buffers.agree(step)
        self._end()
        if skips and not (self._gradients.exchanges or self._has_changes()):
            step.skip()
        elif step.commit():  # A skip must commit too, if it moves on in the data.
            self.committed = not skips
            state.apply(self._changes, step.number)
            state.log_notes(step.member_index == 0 and self._seeds.shard == 0)
        if self.committed:
            self._training.attributes.note_commit()
            state.rollback.forget()
            state.frozen_before_step = None
            self._buffers.apply()
            self._gradients.stop_watching_all()
        else:
            self._undo()
        return self.committed

    def _end(self) -> None:
        self._gradients.end()
        self._buffers.restore()

    def _undo(self, keep_settings: bool = False) -> None:
        self._state.rollback.undo(keep_settings)
        self._state.frozen_before_step = None
        for scaler in self._training.scalers:  # Or it would refuse to unscale or step again.
            scaler._per_optimizer_states.clear()
