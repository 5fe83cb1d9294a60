"""What a script sets before its loop, and how a change to that reaches a job that has begun.

The job keeps a record of those settings. A value that the loop has changed since is the job's
progress. One that differs from the record is the user's new wish.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from muster._arrays import library_of
from muster._errors import FailureError
from muster._outline import leaves
from muster._sharded import local_of
from muster.torch._objects import Objects
from muster.torch._optimizers import differ, goes_by_steps, plain, some_of
from muster.torch._trees import portable

# An object with more plain values than this holds data, such as a history.
_MOST_SETTINGS = 1000


def _plain_values(state: object) -> dict[str, object]:
    values = {path: leaf for path, leaf in leaves(state) if not library_of(local_of(leaf))}
    return dict(sorted(values.items())) if len(values) <= _MOST_SETTINGS else {}


class Script:
    def __init__(self, objects: Objects, frozen: list[str]) -> None:
        self._objects = objects
        self._first = {name: portable(objects.save(name), math.inf) for name in self._adjustable()}
        self.record: dict[str, Any] = {
            "frozen": frozen,
            "groups": {name: plain(each.first_groups) for name, each in objects.optimizers.items()},
            "values": {name: _plain_values(objects.save(name)) for name in objects.others},
        }

    def _adjustable(self) -> list[str]:
        """Those whose values are known to be settings, and not times or ids."""
        objects = self._objects
        return [
            name
            for name in objects.others
            if name in objects.optimizer_of
            or isinstance(objects.objects[name], torch.amp.GradScaler)
        ]

    def next_record(self, first: Mapping[str, Any] | None) -> dict[str, Any]:
        """After `resume`. It has no value that may differ between members, such as a time."""
        kept = first["values"] if first else {}
        values = self.record["values"]
        return {
            **self.record,
            "values": {n: values[n] if n in self._first else kept.get(n, {}) for n in values},
        }

    def _changed_values(self, name: str, first: Mapping[str, Any]) -> list[str]:
        own, theirs = self.record["values"][name], first["values"].get(name, {})
        keys = {p.partition("/")[0] for p in own} & {p.partition("/")[0] for p in theirs}
        paths = (path for path in sorted(own | theirs) if path.partition("/")[0] in keys)
        return [path for path in paths if differ(own.get(path), theirs.get(path))]

    def _in_words(self, name: str, paths: list[str], first: Mapping[str, Any]) -> list[str]:
        own, theirs = self.record["values"][name], first["values"].get(name, {})
        # A scheduler's copies of the rates would only repeat the optimizer's change.
        return [
            f"{name}'s {path} is now {own.get(path)!r}, and was {theirs.get(path)!r}"
            for path in paths
            if "base_lrs/" not in path and "_last_lr/" not in path
        ]

    def _frozen_changes(self, first: Mapping[str, Any]) -> list[str]:
        own, theirs = set(self.record["frozen"]), set(first["frozen"])
        sides = (own - theirs, "frozen"), (theirs - own, "trained")
        return [f"now {word}: {some_of(names)}" for names, word in sides if names]

    def join(self, state: Mapping[str, Any], first: Mapping[str, Any]) -> list[str]:
        """Loads a live job's state as it is. Returns how this script differs from the job's."""
        changes = self._frozen_changes(first)
        for name, optimizer in self._objects.optimizers.items():
            theirs = first["groups"][name]
            said = optimizer.merge(state[name]["param_groups"], theirs)[1]
            if [each["params"] for each in optimizer.first_groups] != [g["params"] for g in theirs]:
                raise FailureError(
                    f"this replica's {name} has other parameter groups than the running job's "
                    f"({'; '.join(said)}); to change them, stop the whole job and resume it"
                )
            changes += [f"{name}'s {each}" for each in said]
            optimizer.load_state_dict(state[name])
        for name in self._objects.others:
            self._objects.load(name, state[name])
            if name in self._first:
                changes += self._in_words(name, self._changed_values(name, first), first)
        return changes

    def resume(
        self, state: Mapping[str, Any], first: Mapping[str, Any] | None, frozen: set[str]
    ) -> list[str]:
        """Loads a checkpoint's state, and puts in what this script has changed, `frozen` too."""
        changes = [] if first else self._overridden(state, frozen)
        first = first or self.record
        changes += self._frozen_changes(first)
        own, theirs = set(self.record["frozen"]), set(first["frozen"])
        frozen -= theirs - own
        frozen |= own - theirs

        objects = self._objects
        stale = set()  # The optimizers whose rates must be worked out anew.
        for name, optimizer in objects.optimizers.items():
            if name in state:
                job = state[name]["param_groups"]
                groups, said, new_rates = optimizer.merge(job, first["groups"][name])
                optimizer.load_state_dict({**state[name], "param_groups": groups})
                changes += [f"{name}'s {each}" for each in said]
                stale |= {optimizer} if new_rates else set()
        for name in filter(state.__contains__, objects.others):
            paths = self._changed_values(name, first)
            if name not in self._first:
                changes += self._kept(name, paths, state[name])
                objects.load(name, state[name])
                continue
            changes += self._in_words(name, paths, first)
            keys = {path.partition("/")[0] for path in paths} & set(self._first[name])
            if goes_by_steps(objects.objects[name]):
                stale |= {objects.optimizer_of[name]} if paths else set()
                if objects.optimizer_of[name] in stale:
                    continue
            objects.load(name, {**state[name], **{key: self._first[name][key] for key in keys}})
            if _has_another_formula(objects.objects[name]):
                changes.append(f"{name}'s function now gives another rate at this step")
                stale.add(objects.optimizer_of[name])
        for optimizer in stale:
            names = [
                name
                for name, owner in objects.optimizer_of.items()
                if owner is optimizer and name in state and goes_by_steps(objects.objects[name])
            ]
            if names:
                optimizer.reschedule(
                    {objects.objects[n]: portable(self._first[n], math.inf) for n in names},
                    {objects.objects[name]: _steps_of(state[name]) for name in names},
                )
        return changes

    def _kept(self, name: str, paths: list[str], state: object) -> list[str]:
        own, job = self.record["values"][name], _plain_values(state)
        return [
            f"{name}'s {path} stays {job[path]!r}, as it is in its state_dict(), although the "
            f"script now begins with {own[path]!r}"
            for path in paths
            if path in job and path in own and differ(own[path], job[path])
        ]

    def _overridden(self, state: Mapping[str, Any], frozen: set[str]) -> list[str]:
        """A checkpoint of format 1 does not tell the script's settings from the loop's."""
        odd = frozen ^ set(self.record["frozen"])
        found = [f"whether {some_of(odd)} trains"] if odd else []
        for name, groups in self.record["groups"].items():
            for own, job in zip(groups, state.get(name, {}).get("param_groups", []), strict=False):
                found += [
                    f"{name}'s {key} of {plain(job[key])}"
                    for key in own
                    if key in job and differ(own[key], job[key])
                    if key != "lr" or "initial_lr" not in own
                ]
        words = ", ".join(dict.fromkeys(found))
        return [f"it has no record of its script's settings, so these stay: {words}"] * bool(found)


def _has_another_formula(scheduler: object) -> bool:
    """A function is in no state, but the rate that it gave last is."""
    if not isinstance(scheduler, LambdaLR):
        return False
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [base * function(scheduler.last_epoch) for base, function in pairs]
    return differ(rates, scheduler.get_last_lr())


def _steps_of(scheduler_state: Mapping[str, Any]) -> int:
    """A chain of schedulers leaves the counting to its links."""
    if "last_epoch" not in scheduler_state:
        return _steps_of(scheduler_state["_schedulers"][0])
    return int(scheduler_state["last_epoch"])
