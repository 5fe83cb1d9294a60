"""An optimizer's state by the names of its parameters, and what a script has changed in it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from muster._errors import FailureError
from muster.torch._names import Stateful, parameters_of
from muster.torch._trees import conform, overwrite, portable

Group = dict[str, Any]  # Its "params" are names.

_RATES = ("lr", "initial_lr")
# The lists of torch's schedulers that have an entry for each group.
_PER_GROUP = ("lr", "lrs", "lambdas", "momentums")


def plain(value: Any) -> Any:
    """Fit to be compared and shown."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def differ(one: object, other: object) -> bool:
    one, other = plain(one), plain(other)
    return one != other and repr(one) != repr(other)  # NaN is no change.


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in sorted(group) if key not in ("params", "param_names")}


def _as_it_was(theirs: Tensor, loaded: Tensor, parameter: Tensor) -> Tensor:
    """Loading casts to the parameter's type, and a fused optimizer needs the parameter's layout."""
    if loaded.dtype != theirs.dtype:
        loaded = theirs.to(loaded.device)
    dense = loaded.layout == torch.strided
    if dense and loaded.shape == parameter.shape and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)
    return loaded


def _reordered(state: Any, order: Sequence[int]) -> Any:
    if isinstance(state, list):
        return [_reordered(each, order) for each in state]
    if not isinstance(state, dict):
        return state
    return {
        key: [value[index] for index in order]
        if str(key).endswith(_PER_GROUP) and isinstance(value, list) and len(value) == len(order)
        else _reordered(value, order)
        for key, value in state.items()
    }


class NamedOptimizer:
    """Saves an optimizer and its schedulers with the groups in an order that all members share.

    That is by their least names, and then those that the loop has added.
    """

    def __init__(self, optimizer: Optimizer, names: Mapping[nn.Parameter, str]) -> None:
        self.optimizer = optimizer
        self._names = names
        groups = [self._group(each) for each in optimizer.param_groups]
        self._order = sorted(range(len(groups)), key=lambda index: groups[index]["params"][:1])
        # As the script has made them.
        self.first_groups: list[Group] = portable([groups[i] for i in self._order], math.inf)

    def _group(self, group: Mapping[str, Any]) -> Group:
        if strays := [each for each in group["params"] if each not in self._names]:
            raise FailureError(
                f"an optimizer has {len(strays)} parameters that are in no module of the replica, "
                "and could not be healed; give their module too, and make the optimizer after "
                "sharding"
            )
        return {**_settings(group), "params": sorted(self._names[each] for each in group["params"])}

    def _whole_order(self) -> list[int]:
        return [*self._order, *range(len(self._order), len(self.optimizer.param_groups))]

    def groups(self) -> list[Group]:
        return [self._group(self.optimizer.param_groups[index]) for index in self._whole_order()]

    def by_name(self, state: Any) -> Any:
        """From the form of the optimizer's `state_dict`. Some keep an entry of no parameter's."""
        sizes = [len(each["params"]) for each in state["param_groups"]]
        if sizes != (own := [len(each["params"]) for each in self.optimizer.param_groups]):
            raise FailureError(
                f"this optimizer has groups of {own} parameters, and the checkpoint's has {sizes}"
            )
        indices = [index for group in state["param_groups"] for index in group["params"]]
        names = dict(zip(indices, map(self._names.get, parameters_of(self.optimizer)), strict=True))
        entries = {names[key]: value for key, value in state["state"].items() if key in names}
        groups = [
            {**self._group(live), **_settings(saved)}
            for live, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True)
        ]
        return {
            **state,
            "state": {name: entries[name] for name in sorted(entries, key=str)},
            "other_state": {key: each for key, each in state["state"].items() if key not in names},
            "param_groups": [dict(sorted(groups[index].items())) for index in self._whole_order()],
        }

    def state_dict(self) -> Any:
        self.groups()  # Which names a stray parameter.
        return self.by_name(self.optimizer.state_dict())

    def load_state_dict(self, theirs: Any) -> None:
        """`theirs` has the groups that the script makes, and perhaps some that its loop adds."""
        optimizer = self.optimizer
        self._set_later_groups(theirs["param_groups"][len(self._order) :])
        own = optimizer.state_dict()
        indices = [index for group in own["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, parameters_of(optimizer), strict=True))
        entries = theirs["other_state"] | {
            index: theirs["state"][self._names[parameter]]
            for index, parameter in parameters.items()
            if self._names[parameter] in theirs["state"]
        }
        written: set[int] = set()
        state = {
            key: conform(values, own["state"].get(key), parameters.get(key))
            for key, values in overwrite(own["state"], entries, written).items()
        }
        groups = [
            {**mine, **conform(overwrite(mine, _settings(group), written), mine)}
            for mine, group in zip(
                own["param_groups"], self._in_own_order(theirs["param_groups"]), strict=True
            )
        ]
        rest = {key: value for key, value in theirs.items() if key != "other_state"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*casts", FutureWarning)  # That is undone below.
            optimizer.load_state_dict({**rest, "state": state, "param_groups": groups})
        for loaded, group in zip(optimizer.param_groups, groups, strict=True):  # They are copies.
            loaded.update({key: value for key, value in group.items() if isinstance(value, Tensor)})
        for index, parameter in parameters.items():
            for key, value in state.get(index, {}).items():
                loaded = optimizer.state[parameter]
                if isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
                    loaded[key] = _as_it_was(value, loaded[key], parameter)

    def _set_later_groups(self, groups: list[Group]) -> None:
        if [each["params"] for each in self.groups()[len(self._order) :]] == [
            each["params"] for each in groups
        ]:
            return
        del self.optimizer.param_groups[len(self._order) :]
        parameters = {name: each for each, name in self._names.items()}
        with_names = "param_names" in self.optimizer.param_groups[0]
        for group in groups:
            added = [(n, parameters[n]) if with_names else parameters[n] for n in group["params"]]
            self.optimizer.add_param_group({"params": added})

    def _in_own_order(self, groups: list[Group]) -> list[Group]:
        return [group for _, group in sorted(zip(self._whole_order(), groups, strict=True))]

    def set_groups(self, groups: list[Group]) -> None:
        """Changes the settings alone."""
        self._set_later_groups(groups[len(self._order) :])
        written: set[int] = set()
        for live, group in zip(
            self.optimizer.param_groups, self._in_own_order(groups), strict=True
        ):
            live.update(overwrite(live, portable(_settings(group), math.inf), written))

    def in_shared_order(self, scheduler_state: Any) -> Any:
        return _reordered(scheduler_state, self._whole_order())

    def from_shared_order(self, scheduler_state: Any) -> Any:
        order = self._whole_order()
        return _reordered(scheduler_state, sorted(range(len(order)), key=order.__getitem__))

    def merge(self, job: list[Group], first: list[Group]) -> tuple[list[Group], list[str], bool]:
        """The job's groups, with what this script does otherwise than the one that made `first`.

        Also returns those changes in words, and whether a schedule of the rates must begin anew.
        """
        merged, changes, reschedule = [], [], len(first) != len(self.first_groups)
        places = {name: index for index, group in enumerate(first) for name in group["params"]}
        for position, own in enumerate(self.first_groups):
            matches = [places[name] for name in own["params"] if name in places]
            match = max(sorted(set(matches)), key=matches.count, default=None)
            reschedule |= match != position
            if match is None:
                merged.append(own)
                continue
            changed = [
                key
                for key in _settings(own)
                if key in first[match] and differ(own[key], first[match][key])
            ]
            merged.append({**own, **job[match], **{key: own[key] for key in [*changed, "params"]}})
            reschedule |= any(key in changed for key in _RATES)
            which = f" for {own['params'][0]!r} and its group" if len(first) > 1 else ""
            changes += [
                f"{key}{which} is now {plain(own[key])}, and was {plain(first[match][key])}"
                for key in changed
                if key != "lr" or "initial_lr" not in changed
            ]
        names = {name for group in self.first_groups for name in group["params"]}
        for odd, word in ((names - set(places), "now"), (set(places) - names, "no longer")):
            if odd:
                changes.append(f"{word} has {some_of(odd)}")
        later = [each for each in job[len(first) :] if names.isdisjoint(each["params"])]
        return merged + later, changes, reschedule

    def reschedule(self, schedulers: Mapping[Stateful, Any], steps: Mapping[Stateful, int]) -> None:
        """Runs the script's schedulers from their first states, for the job's `steps` of each."""
        groups = self.groups()
        for group, own in zip(groups, self.first_groups, strict=False):
            group.update({key: own[key] for key in _RATES if key in own})
        self.set_groups(groups)
        for scheduler, state in schedulers.items():
            own = scheduler.state_dict()
            scheduler.load_state_dict(conform(self.from_shared_order(state), own))
        left = {each: steps[each] - getattr(each, "last_epoch", 0) for each in schedulers}
        most = max(left.values())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They want the optimizer to have stepped.
            for done in range(most):
                for each, count in left.items():
                    if (done + 1) * count // most > done * count // most:
                        each.step()  # type: ignore[attr-defined]


def goes_by_steps(scheduler: object) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def some_of(names: set[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
