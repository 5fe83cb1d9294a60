"""What each rank has for itself, kept by every worker so that any can go on for any rank."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from muster.torch._world import attributes, generators
from muster.torch._world.attributes import Entries, Key, Marks, Part
from muster.torch._world.world import World

if TYPE_CHECKING:
    from muster.torch._world.data import RankData

Parts = Callable[[], Mapping[str, Part]]

# A hosted rank takes on what its host changes outside rounds, but for these two.
_RANDOM, _CURSORS = "random", "cursors"


class Values:
    """Holds attributes. Those of a `SimpleNamespace` could not be swapped for a hosted rank's."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value


class _Published:
    """The attributes of some parts, and what the other workers have been told of them."""

    def __init__(self, entries: Entries, marks: Marks) -> None:
        self.entries, self.marks = entries, marks
        self._unconfirmed: Marks = {}

    def changes(self, parts: Mapping[str, Part]) -> Entries:
        changes: Entries = {}
        self._unconfirmed = {}
        for key, value, mark in attributes.scan(parts, self.marks):
            self._unconfirmed[key] = mark
            known = self.entries.get(key[0], {}).get(key[1])
            with contextlib.suppress(TypeError):
                entry = attributes.entry_for(value, self.marks.get(key), known)
                changes.setdefault(key[0], {})[key[1]] = entry
        return changes

    def confirm(self) -> None:
        self.marks.update(self._unconfirmed)

    def load(self, parts: Mapping[str, Part], device: torch.device) -> None:
        for name, part in parts.items():
            values = vars(part.owner)
            for attribute, entry in self.entries.get(name, {}).items():
                if attributes.is_usable(entry) and attributes.is_plain(values.get(attribute)):
                    values[attribute] = attributes.value_of(entry, values.get(attribute), device)
                    self.marks[name, attribute] = attributes.mark(values[attribute])


class RankView:
    """One rank's generators and attributes, and what has been published of them."""

    def __init__(self, states: States, rank: int, published: _Published) -> None:
        self._states, self.rank, self.published = states, rank, published
        self._random: generators.State = {}  # As published.
        self._new_random: generators.State = {}

    def changes(self) -> Entries:
        """While this rank's values are the live ones."""
        changes = self.published.changes(self._states.local_parts())
        self._new_random = generators.capture(self._states.device)
        for name, state in self._new_random.items():
            if state != self._random.get(name):
                changes.setdefault(_RANDOM, {})[name] = attributes.entry_for(state)
        return changes

    def confirm(self) -> None:
        self.published.confirm()
        self._random = self._new_random

    def published_random(self) -> generators.State | None:
        entries = self.published.entries.get(_RANDOM, {})
        device = self._states.device
        self._random = {name: attributes.value_of(e, None, device) for name, e in entries.items()}
        return self._random or None


class HostedRank(RankView):
    """Has its own copies of the objects' attributes, which it swaps in to do its work."""

    def __init__(self, states: States, rank: int, entries: Entries | None = None) -> None:
        published = _Published(states.by_rank[rank] if entries is None else entries, {})
        super().__init__(states, rank, published)
        self._generators = self.published_random() or generators.capture(states.device)
        self._values: dict[Key, Any] = {}  # From its earlier rounds.
        self._inherited: Mapping[Key, Any] = {}
        self._dicts: dict[int, tuple[object, dict[str, Any]]] = {}
        self._private: Iterable[object] = ()

    def begin(self, inherited: Mapping[Key, Any], private: Iterable[object] = ()) -> None:
        """For a round. What it changes in the objects `private` is lost afterwards."""
        self._inherited, self._private, self._dicts = inherited, list(private), {}

    def _swap(self) -> None:
        for key, (owner, values) in self._dicts.items():
            self._dicts[key] = owner, vars(owner)
            object.__setattr__(owner, "__dict__", values)
        device = self._states.device
        theirs, self._generators = self._generators, generators.capture(device)
        generators.restore(theirs, device)

    def enter(self) -> None:
        parts = self._states.local_parts()
        new = {name: part for name, part in parts.items() if id(part.owner) not in self._dicts}
        for owner in (*(part.owner for part in new.values()), *self._private):
            self._dicts.setdefault(id(owner), (owner, dict(vars(owner))))
        self._swap()
        world = self._states.world
        self._outer, world.current = world.current, self.rank
        for name, part in new.items():
            self._furnish(name, part)

    def leave(self) -> None:
        for name, part in self._states.local_parts().items():
            for attribute, value in part.items():
                key = name, attribute
                if key in self._values or attribute in self.published.entries.get(name, ()):
                    self._values[key] = value
            if name == _CURSORS:
                self._values.update({(name, attribute): value for attribute, value in part.items()})
        self._swap()
        self._states.world.current = self._outer

    def changes(self) -> Entries:
        changes = super().changes()
        for name, changed in changes.items():
            self._values.update(dict.fromkeys((name, attribute) for attribute in changed))
        return changes

    def _furnish(self, name: str, part: Part) -> None:
        states, values, marks = self._states, vars(part.owner), self.published.marks
        entries = self.published.entries.get(name, {})
        if name == _CURSORS:
            values.clear()
        for attribute, value in part.items():
            if attributes.is_plain(value):
                values[attribute] = attributes.clone(states.defaults.get((name, attribute), value))
        if part.blank and not entries:
            part.blank()
        for key, _, mark in list(attributes.scan({name: part}, marks)):
            # A newcomer has no value of its own for what the job has made since it began.
            if key not in self._values and key in states.first_marks:
                marks[key] = mark
        fresh = {a: e for a, e in entries.items() if (name, a) not in self._values}
        _Published({name: fresh}, marks).load({name: part}, states.device)
        for source in (self._values, self._inherited):
            for (owner, attribute), value in source.items():
                if owner == name:
                    is_own = source is self._values
                    values[attribute] = value if is_own else attributes.clone(value)


class States:
    """`local` gives the objects that differ between ranks, and `shared` those that rank 0 keeps.

    Only attributes that have changed since this was made are sent, so a script's settings stay.
    """

    def __init__(self, world: World, device: torch.device, local: Parts, shared: Parts) -> None:
        self.world, self.device = world, device
        self._local, self._shared = local, shared
        self.cursors = Values()  # The current rank's places in its data.
        self.record = Values()  # The adapter's own part of what is shared.
        self.data: dict[str, RankData] = {}  # By name.
        self._cursors, self._record = Part(self.cursors), Part(self.record)
        found = list(attributes.scan(self.local_parts(), {}))
        self.defaults = {k: attributes.clone(v) for k, v, _ in found if attributes.is_small(v)}
        self.first_marks = {key: mark for key, _, mark in found}
        self._first_shared = {k: mark for k, _, mark in attributes.scan(self.shared_parts(), {})}
        self.forget()

    def forget(self) -> None:
        """Before a training, whose workers may not all have been there until now."""
        self._use([{} for _ in range(self.world.size)], {})

    def _use(self, by_rank: list[Entries], shared: Entries) -> None:
        self.by_rank = by_rank
        rank = self.world.rank
        self.own = RankView(self, rank, _Published(by_rank[rank], dict(self.first_marks)))
        self.shared = _Published(shared, dict(self._first_shared))
        self._hosted: dict[int, HostedRank] = {}
        self._sender: int | None = None  # Of the shared parts.

    def local_parts(self) -> dict[str, Part]:
        return {**self._local(), _CURSORS: self._cursors}

    def shared_parts(self) -> dict[str, Part]:
        return {**self._shared(), "record": self._record}

    @property
    def has_begun(self) -> bool:
        return any(self.by_rank)

    def state_dict(self) -> str:
        return json.dumps([self.by_rank, self.shared.entries], sort_keys=True)

    def load_state_dict(self, state: str) -> None:
        self._use(*json.loads(state))

    def take_own(self) -> None:
        """Makes what has been published of this worker's rank its live values."""
        self.own.published.load(self.local_parts(), self.device)
        if random := self.own.published_random():
            generators.restore(random, self.device)

    def take_places(self) -> None:
        """Only those in the data."""
        self.own.published.load({_CURSORS: self._cursors}, self.device)
        self.shared.load({"record": self._record}, self.device)

    def take_shared(self) -> None:
        self.shared.load(self.shared_parts(), self.device)

    def value(self, rank: int, key: Key, default: Any) -> Any:
        entry = self.by_rank[rank].get(key[0], {}).get(key[1], default)
        is_known = entry is not default and attributes.is_usable(entry)
        return attributes.value_of(entry, default, self.device) if is_known else default

    def outside_changes(self) -> dict[Key, Any]:
        """What this worker has changed since its last round, as every rank would have."""
        found = attributes.scan(self._local(), self.own.published.marks)
        return {key: attributes.clone(value) for key, value, _ in found}

    def shared_changes(self) -> Entries:
        if self._sender != self.world.rank:  # The last sender's values may differ from any here.
            entries = self.shared.entries
            stale = {(name, attribute) for name in entries for attribute in entries[name]}
            self.shared.marks = {k: m for k, m in self._first_shared.items() if k not in stale}
        return self.shared.changes(self.shared_parts())

    def publish_shared(self, changes: Entries, sender: int) -> None:
        attributes.merge(self.shared.entries, changes)
        self._sender = sender
        if sender == self.world.rank:
            self.shared.confirm()

    def host(self, rank: int) -> HostedRank:
        """Give it back with `publish` or `keep`. Otherwise what it does is forgotten."""
        return self._hosted.pop(rank, None) or HostedRank(self, rank)

    def keep(self, view: HostedRank) -> None:
        self._hosted[view.rank] = view

    def publish(self, rank: int, changes: Entries, view: RankView | None) -> None:
        """`view` is the one that made the changes, if this worker has it."""
        attributes.merge(self.by_rank[rank], changes)
        self._hosted.pop(rank, None)
        if view is not None:
            view.confirm()
        if isinstance(view, HostedRank):
            self.keep(view)

    @contextlib.contextmanager
    def shared_preserved(self) -> Iterator[None]:
        """For a call that repeats an earlier one, and must not count twice."""
        parts = self.shared_parts()
        before = [(key, attributes.clone(value)) for key, value, _ in attributes.scan(parts, {})]
        try:
            yield
        finally:
            for (name, attribute), value in before:
                vars(parts[name].owner)[attribute] = value
