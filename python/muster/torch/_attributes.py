"""What a loop changes in its modules outside their `state_dict`, such as a layer's eval mode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from muster._shared_work import exchange
from muster._step import Step
from muster.torch._names import plain_name
from muster.torch._shards import is_sharded


def _mark(value: Any) -> object:
    """Differs once the value has changed."""
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version
    return value


class Attributes:
    """Members need not agree on them between steps, so they are in no hash and no checkpoint.

    But a member that joins takes them from one that has been training, as it has missed the lines
    of the program that changed them.
    """

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self._modules = {
            f"{owner}/{plain_name(f'{path}.')}": module
            for owner, root in roots.items()
            for path, module in root.named_modules(remove_duplicate=False)
        }
        self._first = {key: _mark(value) for key, value in self._values()}
        self._has_met = False  # The other members, at the start of a quorum.
        self.is_current = False  # This member has had the job's last step.
        self.before_work: dict[tuple[str, str], Any] | None = None  # An evaluation changes modes.

    def _values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, module in self._modules.items():
            for name, value in vars(module).items():
                if type(value) in (bool, int, float) and not name.startswith("_"):
                    yield (path, name), value
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None and not is_sharded(buffer):
                    yield (path, name), buffer

    def changed(self) -> dict[tuple[str, str], Any]:
        values = self._values()
        return {key: value for key, value in values if self._first.get(key) != _mark(value)}

    def note_load(self) -> None:
        self.is_current = self._has_met = False

    def note_commit(self) -> None:
        self.is_current |= self._has_met

    def share(self, step: Step) -> None:
        """At the start of each attempt."""
        self._has_met |= step._starts_quorum and not step.learner
        if not step._starts_quorum or step.members == 1:
            return
        current = exchange(step, "the start of a quorum", self.is_current) or []
        if all(current) or not any(current):
            return
        own = None
        if step.member_index == current.index(True):
            own = self.changed() if self.before_work is None else self.before_work
        changes = exchange(step, "the modules' attributes", own)
        if changes is None or self.is_current:
            return
        for (path, name), value in changes[current.index(True)].items():
            before = getattr(self._modules[path], name, None)
            setattr(
                self._modules[path],
                name,
                value.to(before.device)
                if isinstance(before, Tensor) and isinstance(value, Tensor)
                else value,
            )
        self.is_current = True
