"""How the values that several micro-batches leave in a variable of `flax.nnx` become one."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from muster import _jax_nnx
from muster._errors import FailureError
from muster._events import logger
from muster._jax_leaves import is_key
from muster._step import Step

Rule = Literal["sum", "mean", "max", "min", "same", "flag"]

_DECLARED: tuple[Rule, ...] = ("sum", "mean", "max", "min", "same")
_HOW = "say how they merge, as in {}(value, merge='sum'), or 'max', 'min', 'mean' or 'same'"


def is_integer(leaf: Any) -> bool:
    return not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


@functools.cache
def _warn_once(kind: str, outcome: str) -> None:
    message = "the micro-batches change a variable of type %s, which %s; %s"
    logger.warning(message, kind, outcome, _HOW.format(kind))


def declared_rule(variable: Any) -> Any:
    return variable.get_metadata().get("merge")


def rule_of(variable: Any, leaf: Any, name: str, names: Sequence[str]) -> Rule:
    """For a leaf that has changed. `names` are those of all the state's leaves."""
    nnx, kind = _jax_nnx.library(), type(variable).__name__
    if is_key(leaf):
        raise FailureError(
            f"a micro-batch changed the key {name!r}, and keys have no mean; draw from an "
            "nnx.Rngs, or from step.key()"
        )
    if (declared := declared_rule(variable)) is not None:
        if declared not in _DECLARED:
            raise FailureError(f"the state's {name!r} has merge={declared!r}; {_HOW.format(kind)}")
        return _DECLARED[_DECLARED.index(declared)]
    if isinstance(variable, nnx.metrics.MetricState):
        return _rule_of_metric(name, names)
    if jnp.result_type(leaf).kind == "b":
        return "flag"
    if is_integer(leaf):
        return "same"
    if not isinstance(variable, nnx.BatchStat | nnx.Param):
        _warn_once(kind, "gets the mean of their values")
    return "mean"


def _rule_of_metric(name: str, names: Sequence[str]) -> Rule:
    # By name, because a state from nnx.split has the variables but not their metric.
    path = name.split("/")[:-1]

    def has(field: str) -> bool:
        return "/".join([*path[:-1], field, "value"]) in names

    if has("m2"):
        raise FailureError(
            f"the members share work that changed {name!r}, and a Welford metric has no sum; "
            "return the values, and update it with them afterwards"
        )
    if path[-1:] in (["total"], ["count"]) and has("total") and has("count"):
        return "sum"
    raise FailureError(
        f"the members share work that changed the metric {name!r}, and each has only its own "
        f"values; {_HOW.format('nnx.metrics.MetricState')}"
    )


def extreme(step: Step, op: Literal["max", "min"], start: Any, values: Sequence[Any]) -> Any:
    """Of all members' values. A member may have none."""
    low, high = (-(2**63), 2**63 - 1) if is_integer(start) else (-np.inf, np.inf)
    found = np.full(start.shape, low if op == "max" else high)
    for value in values:
        found[...] = (np.maximum if op == "max" else np.minimum)(found, value.astype(found.dtype))
    step.allreduce(found.reshape(-1), op)
    return found


def check_agreed(variable: Any, name: str, agreed: bool) -> None:
    kind = type(variable).__name__
    if not agreed:
        raise FailureError(
            f"the micro-batches left different values in the state's {name!r}; {_HOW.format(kind)}"
        )
    if declared_rule(variable) is None:  # A flag is right, but a count of calls looks the same.
        _warn_once(kind, "gets the value that all of them left, so a count moves once in a step")


def merged_here(rule: Rule, start: Any, values: Sequence[Any]) -> Any:
    """For values that every member has. None if the rule is "same" and they are not."""
    stack = np.array(values, np.int64 if is_integer(start) else float)
    if rule == "sum":
        return start + (stack - start.astype(stack.dtype)).sum(axis=0)
    if rule == "same":
        return stack[0] if (stack == stack[0]).all() else None
    return getattr(stack, rule)(axis=0)
