"""Steps that do nothing, with a state of many small arrays. jax_steps.py starts it."""

import json
import sys
from typing import Any

import numpy as np

import muster
from step_rounds import Loop, time_loops

FOREVER = 10**9


def plain_steps(state: dict[str, Any]) -> Loop:
    for step in muster.Replica(state).steps(FOREVER):
        yield step.commit()


def jax_loops(arrays: dict[str, Any]) -> dict[str, Loop]:
    import jax

    import muster.jax

    tree = jax.device_put(arrays)

    def ours() -> Loop:
        replica = muster.jax.Replica(tree)
        for step, state in replica.steps(FOREVER):
            if step.commit():
                replica.state = state
                yield

    def bare() -> Loop:
        """What any jitted update does to its argument and its result."""
        while True:
            leaves, structure = jax.tree.flatten(tree)
            yield structure.unflatten(leaves)

    return {"Muster": ours(), "bare loop": bare()}


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    arrays = {f"layer{index}": np.zeros(8) for index in range(task["count"])}
    is_jax = task["interface"] == "JAX"
    time_loops(jax_loops(arrays) if is_jax else {"Muster": plain_steps(arrays)}, task, steps=20)
