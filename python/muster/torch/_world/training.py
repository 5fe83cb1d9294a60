"""One run of a framework's training loop, as the steps of a replica."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from muster import _events
from muster._errors import FailureError, JobFinished, Left
from muster._replica import Replica
from muster.torch._attributes import Attributes
from muster.torch._base import refuse_options
from muster.torch._hints import StateHints
from muster.torch._names import Stateful
from muster.torch._plane_choice import data_plane
from muster.torch._world.data import RankData
from muster.torch._world.global_batch import GlobalBatch
from muster.torch._world.job_state import JobState
from muster.torch._world.read_ahead import ReadAhead
from muster.torch._world.refusals import check_objects, refuse
from muster.torch._world.rounds import Round
from muster.torch._world.states import States
from muster.torch._world.step_channel import StepChannel

NO_END = 2**60


class Training:
    """A step runs from one global batch to the next, with the update, logs and saves between.

    A newcomer is let in only between two steps, where the framework is about to read a batch.
    `step` is how many the framework has done, if it has resumed from a checkpoint of its own.
    """

    def __init__(
        self,
        states: States,
        model: nn.Module,
        others: Iterable[Stateful | None],
        options: Mapping[str, Any],
        step: int = 0,
        total: int = NO_END,
    ) -> None:
        self.states, self._world = states, states.world
        given = [each for each in others if each is not None]
        check_objects(model, given)
        refuse_options(options, "buffers", "in_place", "initial_step", "ranks_per_replica")
        modules = [each for each in (model, *given) if isinstance(each, nn.Module)]
        devices = [p.device for each in modules for p in each.parameters()]
        options = dict(options)
        plane = data_plane(options.pop("backend", "auto"), devices, options, has_learners=False)
        self.state = JobState(states, model, given)
        self._attributes = Attributes(self.state.objects.modules)
        self._first_step = step
        self.is_finished = self._is_closed = False

        self._world.before_training()
        self._read_ahead = ReadAhead(states)
        self._read_ahead.catch_up()
        states.forget()
        states.publish_shared(states.shared_changes(), -1)
        own = weakref.proxy(self.state)
        self._replica = Replica(
            (lambda: own.save(), lambda state: own.load(state)),
            in_place=True,
            initial_step=step,
            heal_in_background=False,  # A framework's loop cannot replay a step without its data.
            **options,
        )
        if self._replica.ranks_per_replica > 1:
            self._replica._close_after_error()
            raise refuse("a framework with --ranks-per-replica", "; use muster.torch.Replica")
        assert self._replica._callbacks is not None
        self._replica._callbacks.hints = StateHints(self.state.objects)
        self.channel = StepChannel(
            self._replica, max(total, step), self._world.start, self._attributes.share
        )
        named = self.state.named.items()
        trained = {name: each for name, each in named if any(each is m for m in modules)}
        self.batch = GlobalBatch(states, self.channel, trained, plane)

    def join(self, expects_state: bool = False) -> bool:
        """Returns whether the job has begun already. The framework must then restore `state`.

        `expects_state` says that the framework's own checkpoint was left unread, for the job's.
        """
        self.state.save()  # A fault in it should show now, and not at the first heal.
        self._begin_step()
        has_begun, channel = self.states.has_begun, self.channel
        if not (has_begun or self.is_finished) and (
            channel.step.number != self._first_step or (expects_state and len(channel.present) == 1)
        ):
            raise FailureError(
                "the job begins from another of the framework's checkpoints than this worker has "
                "read, so it must start again"
            )
        self._world.use(channel)
        self._world.note_training()
        return has_begun

    def start(self, is_restored: bool) -> None:
        """After `join`, and any restoring."""
        if self.is_finished:
            self._close(took_part=False)
        else:
            self._world.update_main(again=is_restored)
            if not self.states.has_begun:
                self._publish()

    def _begin_step(self) -> None:
        try:
            self.is_finished = not self.channel.begin_step()
        except (Left, JobFinished) as error:
            _events.logger.warning("%s", error)
            raise SystemExit(0) from error  # The rest of the script would save other weights.

    def _publish(self) -> None:
        """All that has changed outside rounds, so that a newcomer can go on from here."""
        world, states = self._world, self.states
        changes = Round(states, "a step", lambda: None)
        shared: list[bytes] = []

        def supply(rank: int) -> bytes:
            if rank == 0 and not shared:
                states.record.main = world.rank
                shared.append(json.dumps([world.rank, states.shared_changes()]).encode())
            return (shared[0] if rank == 0 else b"") + b"\n" + changes.report_of(rank)

        parts = [each.partition(b"\n") for each in self.channel.exchange("the next step", supply)]
        changes.publish([own for _, _, own in parts])
        sender, entries = json.loads(parts[0][0].decode())
        states.publish_shared(entries, sender)
        self.batch.follows_publishing = True

    def next_step(self, data: RankData, index: int) -> None:
        """Before each global batch is read, which begins with the batches of that index."""
        self.states.record.reading = data.name, index
        if not self.batch.is_reduced:
            return
        self.batch.is_reduced = False
        number = self._end_step(stop=False)
        if self.is_finished or self.channel.step.number != number + 1:
            raise FailureError(
                f"the job is no longer at this worker's step {number + 1}, so it must start again"
            )
        self._world.update_main()
        self._read_ahead.post(data)

    def _end_step(self, stop: bool) -> int:
        self._publish()
        number = self.channel.step.number
        self.channel.commit(stop)
        self._attributes.is_current = True
        self._begin_step()
        return number

    def finish(self) -> None:
        if not self._is_closed:
            self.batch.drop()
            self._end_step(stop=True)
            if not self.is_finished:
                raise FailureError("the job goes on after this worker's training has ended")
            self._close(took_part=True)

    def _close(self, took_part: bool) -> None:
        self._is_closed = True
        self.batch.gradients.close()
        self._replica.close()
        if took_part:
            self._world.after_training(self.channel.starts, self.channel.main)
        else:
            self._world.after_training({}, self.states.record.main or 0)

    def abandon(self) -> None:
        """After an exception. It does nothing once the training has finished."""
        if not self._is_closed:
            self._is_closed = True
            self.batch.gradients.close()
            self._replica._close_after_error()
            self._world.drop_out()
