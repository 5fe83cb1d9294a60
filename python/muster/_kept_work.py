"""The micro-batches that members have computed, which outlive a failure of their attempt.

A member that keeps work stays inside its loop over micro-batches, so that the program's own sums
go on too. It joins the next quorum from there, and the members share out only what is missing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from muster._native import core
from muster._shared_work import exchange

if TYPE_CHECKING:
    from muster import _core
    from muster._step import Step


class KeptWork:
    def __init__(self) -> None:
        self.vetoed: int | None = None  # A step that the program wants all to do again.
        self._plan: _core.KeptWork | None = None
        self._attempt = 0, 0  # The plan's quorum and step.
        self._objection: str | None = None  # To a commit with the plan.
        self.needs_order = False  # The program may join the members' parts as if they followed on.
        self.is_undecided = False  # The last quorum failed before its members had agreed.

    def agree(self, step: Step, count: int = 0, done: Sequence[int] = ()) -> bool:
        """At the start of a quorum in which any member goes on. Returns whether `done` counts."""
        self._plan = None
        self._objection = "the members' loops over this step's micro-batches differ"
        own = count, list(done), self.vetoed == step.number
        messages = exchange(step, "the micro-batches that are kept", own)
        self.is_undecided = not step._replica._on_all_shards(messages is not None)
        if self.is_undecided or messages is None:
            return True
        self.vetoed = None
        plan = core.KeptWork(messages, -1 if step.learner else step.member_index)
        self._plan, self._attempt = plan if plan.total else None, (step.quorum, step.number)
        return plan.counts_own

    def share(self, step: Step, count: int) -> Sequence[int]:
        """All of this member's micro-batches in this attempt, with those that it has kept first."""
        plan = self._plan_of(step)
        if plan is None or plan.total != count:
            return step._share(count)
        self._objection = None
        own = step._share(plan.missing)
        return tuple(plan.share_with(own.start, own.stop))

    def note_gather(self, step: Step) -> None:
        self.needs_order = True
        if self._plan_of(step):
            self._objection = "allgather_bytes() would have the kept micro-batches out of order"

    def veto_reason(self, step: Step) -> str | None:
        return self._objection if self._plan_of(step) else None

    def _plan_of(self, step: Step) -> _core.KeptWork | None:
        return self._plan if self._attempt == (step.quorum, step.number) else None
