"""A replica's `save` and `load` callbacks: the program's objects, and Muster's own record."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from muster import _events
from muster._errors import FailureError
from muster.torch._changes import Script
from muster.torch._data_state import DataState
from muster.torch._names import Stateful, parameter_names
from muster.torch._objects import Objects, Rollback
from muster.torch._seeds import Seeds
from muster.torch._trees import portable

RECORD = "muster"
_FORMAT = 2


class State:
    """`optional` names the objects that a checkpoint may lack."""

    def __init__(
        self,
        objects: Objects,
        seeds: Seeds,
        optional: frozenset[str] = frozenset(),
        stand_ins: Callable[[], Mapping[int, Tensor] | None] = lambda: None,
    ) -> None:
        self.objects, self.seeds, self.data = objects, seeds, DataState()
        self.rollback = Rollback(objects)
        self._optional, self._stand_ins = optional, stand_ins
        self._parameters = {name: each for each, name in parameter_names(objects.objects).items()}
        self.order = list(self._parameters)  # The job's, in which the members send gradients.
        self.threads: int | None = None  # If the bits must not depend on their number.
        self.frozen_before_step: list[str] | None = None  # If a step may change that.
        self._script = Script(objects, self.frozen())
        self._first_script = self._script.record  # That of the run which last changed it.
        self.before_save: Callable[[], None] | None = None
        self.notes: list[str] = []  # On a resume, for one member to log.

    def parameters(self) -> list[nn.Parameter]:
        return [self._parameters[name] for name in self.order]

    def frozen(self) -> list[str]:
        return sorted(name for name, each in self._parameters.items() if not each.requires_grad)

    def save(self) -> dict[str, Any]:
        if self.before_save:
            self.before_save()
        stand_ins, frozen = self._stand_ins(), self.frozen_before_step
        record = {
            "format": _FORMAT,
            "seeds": self.seeds.state_dict(),
            "data": self.data.state_dict(),
            "order": self.order,
            "threads": self.threads,
            "frozen": self.frozen() if frozen is None else frozen,
            "script": self._first_script,
        }
        saved = {name: self.rollback.saved(name, stand_ins) for name in self.objects.objects}
        return {RECORD: record, **saved}

    def upgrade(
        self, state: Any, given: Mapping[str, Stateful], trained: list[nn.Parameter]
    ) -> dict[str, Any]:
        """Format 1 has no record, and a flag for each of the parameters `trained`."""
        if RECORD in state:
            check_format(state)
            return dict(state)
        state = self.objects.from_format_1(state, given)
        flags = {
            p: flag == "1" for p, flag in zip(trained, state.pop("Trainable", ""), strict=False)
        }
        wanted = self.seeds.wanted
        state[RECORD] = {
            "seeds": {"seed": wanted if isinstance(wanted, int) else 0, "order": 0, "used": False},
            "data": DataState().state_dict(),
            "order": self.order,
            "threads": None,
            "frozen": [
                name
                for name, each in self._parameters.items()
                if not flags.get(each, each.requires_grad)
            ],
            "script": None,
        }
        return state

    def load(self, state: dict[str, Any], checkpoint: str | None) -> None:
        record = state.pop(RECORD)
        own = set(self.objects.objects)
        missing = own - set(state) if checkpoint else set()
        check_same_objects(own - (missing & self._optional), set(state))
        self.rollback.forget()
        self.frozen_before_step = None
        for name in self.objects.modules:
            self.objects.load(name, state[name])
        if set(record["order"]) == set(self.order):  # Otherwise other weights are tied.
            self.order = record["order"]
        self.seeds.load_state_dict(record["seeds"])
        self.data.load_state_dict(record["data"])
        own_threads = self.threads
        self.threads = self.threads and (record["threads"] or self.threads)

        frozen = set(record["frozen"])
        if checkpoint:
            changes = self._script.resume(state, record["script"], frozen)
            self.seeds.resume()
            if self.threads != own_threads:
                changes.append(f"exact mode stays on {self.threads} threads, not {own_threads}")
            changes += [
                f"it has no {name}, which starts afresh"
                for name in sorted(missing)
                if name in self.objects.optimizers | self.objects.optimizer_of
            ]
            self.notes = [f"resuming from {checkpoint}: {'; '.join(changes)}"] if changes else []
            self._first_script = self._script.next_record(record["script"])
        else:
            if changes := self._script.join(state, record["script"]):
                _events.logger.warning(
                    "this worker's script differs from the running job's, whose settings hold "
                    "until the whole job resumes from a checkpoint: %s",
                    "; ".join(changes),
                )
            self.notes = []
            self._first_script = portable(record["script"], math.inf)
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in frozen and _has_gradients(parameter))

    def has_changes(self, seeds_step: bool) -> bool:
        """Whether this member's attempt would change the record."""
        new_seeds = self.seeds.new_seed is not None or (seeds_step and not self.seeds.used)
        return new_seeds or self.data.has_changes()

    def changes(self, seeds_step: bool) -> dict[str, Any]:
        return {**self.data.changes(), "seeds_step": seeds_step, "new_seed": self.seeds.new_seed}

    def apply(self, changes: list[dict[str, Any]], step: int) -> None:
        """Those of all members, once the step counts."""
        if not changes:
            return
        self.data.apply(changes)
        self.notes += [f"from step {step} on, {note}" for note in self.data.notes]
        self.seeds.used |= any(each["seeds_step"] for each in changes)
        for seed in {each["new_seed"] for each in changes} - {None}:
            self.notes.append(
                f"after step {step}, the seed is {seed}, and was {self.seeds.seed}; the data keeps "
                "its order"
            )
            self.seeds.seed, self.seeds.new_seed = seed, None

    def log_notes(self, speaks: bool) -> None:
        for note in self.notes if speaks else ():
            _events.logger.warning("%s", note)
        self.notes = []


def _has_gradients(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def check_format(state: Mapping[str, Any]) -> None:
    if (found := state[RECORD]["format"]) != _FORMAT:
        raise FailureError(
            f"the checkpoint's PyTorch state has format {found}, and this release reads up to "
            f"{_FORMAT}. Use the release of Muster that wrote it, or a later one"
        )


def check_same_objects(own: set[str], theirs: set[str]) -> None:
    if own != theirs:
        raise FailureError(
            f"this replica's state has {', '.join(sorted(own))}, and the job's has "
            f"{', '.join(sorted(theirs))}. To go on with other objects, read the checkpoint with "
            "muster.torch.load(), and give the replica initial_step and a new checkpoint_dir"
        )
