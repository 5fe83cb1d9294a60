"""What sums the buckets of gradients over the members."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from muster._step import Step
from muster.torch._buckets import Bucket


class GroupError(Exception):
    """A process group has failed, and its sums are lost."""

    alone = False  # This member's failed, and no other's had.


class DataPlane(abc.ABC):
    """All members start the same buckets in the same order, once those are sealed.

    An attempt begins with `enter`, and then has one or more rounds of `begin`, `start` for the
    buckets that are ready early, and `finish`. Its sums may be committed only after `wait`. A
    failure shows in the step, or as a `GroupError` from `finish` or `wait`.
    """

    def enter(self, step: Step) -> bool:
        """It may make calls on the links, so all members must be at the same point.

        Returns whether the buckets' memory may still be in use, and must be replaced.
        """
        return False

    @abc.abstractmethod
    def begin(self, buckets: Sequence[Bucket]) -> None:
        """Forgets the last round. The next has these buckets."""

    def keep(self, keeps: bool) -> None:  # noqa: B027
        """Whether `undo` may be wanted in this round."""

    @abc.abstractmethod
    def start(self, step: Step, bucket: Bucket) -> None:
        """Does not wait for the device. It may be called on any thread, by one at a time."""

    def flush(self, step: Step) -> None:  # noqa: B027
        """Before a call of the caller's own on the links, while buckets are under way."""

    @abc.abstractmethod
    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        """Reduces the rest too. The current streams may then be given work on the sums."""

    def zero_if_failed(self) -> None:  # noqa: B027
        """After `finish`, if the program may see the sums before `wait`."""

    @abc.abstractmethod
    def undo(self, step: Step) -> bool:
        """After a failure. Returns whether each bucket has this member's own sum again."""

    def wait(self, step: Step) -> None:  # noqa: B027
        """Until all members' reductions have ended."""

    def close(self) -> bool:
        """Frees the process group, so that the links serve the rest of the quorum.

        Returns what `enter` does.
        """
        return False
