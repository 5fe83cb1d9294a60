"""Reads a checkpoint into a model, with no job."""

import os
from typing import Any

from torch import nn
from torch.optim import Optimizer

from muster._errors import FailureError
from muster._state import load_checkpoint
from muster.torch._discovery import check_model, check_others
from muster.torch._names import Stateful, by_class, object_names
from muster.torch._objects import Objects
from muster.torch._state import RECORD, check_format


def load(path: str | os.PathLike[str], model: nn.Module, *others: Stateful) -> int:
    """Loads a checkpoint into a model, and returns the number of steps that it holds.

    Args:
        path: As in `muster.load_checkpoint`.
        model: A model with the same names and shapes.
        *others: Any of the replica's other objects, such as its optimizer. They get the
            checkpoint's settings, as from `load_state_dict`.
    """
    check_model(model)
    check_others(others)
    step, state = load_checkpoint(path)
    if not isinstance(state, dict) or "model" not in state:
        raise FailureError(
            f"{path} is not from muster.torch; read it with muster.load_checkpoint()"
        )
    objects = Objects(object_names(model, list(others)))
    if RECORD in state:
        check_format(state)
    else:
        state = objects.from_format_1(state, by_class(list(others), {"model": model}))
    for name, each in objects.objects.items():
        if name not in state:
            there = ", ".join(sorted(set(state) - {RECORD, "Trainable"}))
            raise FailureError(f"the checkpoint has no {name}; it has {there}")
        if isinstance(each, Optimizer):
            state[name] = _entry_for(objects, name, state)
    for name in (*objects.modules, *objects.optimizers, *objects.others):
        objects.load(name, state[name])
    return step


def _entry_for(objects: Objects, name: str, state: dict[str, Any]) -> object:
    """The replica may have had several optimizers of its class."""
    if name not in objects.optimizers:
        return state[name]
    kind = name.rstrip("'")
    wanted = [group["params"] for group in objects.optimizers[name].first_groups]
    for key, entry in state.items():
        groups = entry["param_groups"] if key.rstrip("'") == kind else []
        if [group["params"] for group in groups][: len(wanted)] == wanted:
            return entry
    raise FailureError(f"the checkpoint has no {kind} with the same parameter groups")
