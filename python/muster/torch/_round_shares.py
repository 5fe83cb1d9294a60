"""Which member takes the local steps of which share of a DiLoCo round."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from muster._shared_work import exchange
from muster._step import Step


class Share(NamedTuple):
    position: int
    members: int

    def of(self, count: int) -> range:
        """What `Step.share` gives the member at this position."""
        each, extra = divmod(count, self.members)
        return range(*(n * each + min(n, extra) for n in (self.position, self.position + 1)))


class RoundShares:
    """A round keeps the shares that it began with. A dead member's goes to another, whole."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._round = -1
        self._split = [0, 0]  # The quorum in which the round began, and its active members.
        self._done: list[int] = []

    def has_trained(self, round_: Step) -> bool:
        return self._round == round_.number and bool(self._done)

    def finish(self, share: Share) -> None:
        self._done.append(share.position)

    def claim(self, round_: Step, on_all_shards: Callable[[bool], bool]) -> list[Share]:
        """Those that this member is to train on in this attempt. It may have to give up its own."""
        if not self.has_trained(round_):
            self.forget()
        members = exchange(round_, "the start of the round", (self._split, self._done))
        if not on_all_shards(members is not None) or members is None:
            return []
        split = max(each[0] for each in members)
        if not split[1]:
            split = [round_.quorum, round_.active_members]
        counted: list[list[int]] = []
        missing = set(range(split[1]))
        for their_split, done in members:
            # One that was cut off for a while may have trained on what another has since.
            counted.append(done if their_split == split and missing.issuperset(done) else [])
            missing.difference_update(counted[-1])
        self._round, self._split, self._done = round_.number, split, counted[round_.member_index]
        takers = sorted(range(round_.active_members), key=lambda member: len(counted[member]))
        return [
            Share(position, split[1])
            for turn, position in enumerate(sorted(missing))
            if takers[turn % len(takers)] == round_.member_index
        ]
