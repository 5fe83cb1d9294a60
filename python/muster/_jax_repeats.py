"""Notices a function of `mean_over` that draws from a key, generator or iterator of its own.

Each worker has its own copy of that, so all would make the same micro-batches. In the job's first
step every member begins with micro-batch 0, and the one that owns it then runs it again. Such a
function agrees with the other members but not with itself. A function whose micro-batches are all
the same agrees with both, and rounding that varies from run to run disturbs both alike.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from muster._errors import FailureError
from muster._events import logger
from muster._jax_leaves import is_key
from muster._shared_work import exchange
from muster._step import Step

_SUMS = 16  # For each leaf.
_ROUNDING = 0.01  # Just over the last bit of a bfloat16.
_NOISE = 0.1  # More than a kernel's order of additions explains.
_NEARER = 100

_CAUSE = (
    "the function of step.mean_over() gave another result when it was called again for the same "
    "micro-batch, so it uses something that each call moves on, such as a key that it splits, a "
    "generator, an iterator or a state that it replaces"
)
_REMEDY = (
    "take the samples from a muster.jax.Sampler or by step.number and the index, take random "
    "numbers from step.key() or numpy.random's functions, and return what the call changes"
)


def _sketch(tree: object) -> Any:
    """Sums, because most of a gradient may be zeros. A Python number may be a time."""
    sums: list[Any] = [np.zeros(0)]
    for leaf in jax.tree.leaves(tree):
        if hasattr(leaf, "dtype") and not is_key(leaf) and jnp.issubdtype(leaf.dtype, jnp.number):
            parts = np.array_split(np.ravel(np.asarray(leaf)).real, _SUMS)
            sums.append(np.array([part.astype(float).sum() for part in parts]))
    return np.concatenate(sums)


class RepeatCheck:
    def __init__(self) -> None:
        self._sketches: list[Any] = []

    def add(self, term: object) -> None:
        """`term` is a result for micro-batch 0."""
        with np.errstate(all="ignore"):
            self._sketches.append(_sketch(term))

    def judge(self, step: Step) -> None:
        members = exchange(step, "step.mean_over()", self._sketches) or []
        twice = next((each for each in members if len(each) == 2), None)
        if twice is None or len({np.shape(sketch) for each in members for sketch in each}) > 1:
            return
        first, again = np.nan_to_num(twice, posinf=0, neginf=0)
        change, size = np.linalg.norm(again - first), np.linalg.norm(first[first != again])
        others = [np.nan_to_num(each[0], posinf=0, neginf=0) for each in members if len(each) == 1]
        is_shared = any(np.linalg.norm(other - first) * _NEARER < change for other in others)
        if is_shared and change > _ROUNDING * size:
            raise FailureError(
                f"{_CAUSE}. Each worker has a copy of that, so they would train on the same "
                f"micro-batches; {_REMEDY}"
            )
        if change > _NOISE * size and step.member_index == 0:
            logger.warning("%s. A failure would lose or repeat its data; %s", _CAUSE, _REMEDY)
