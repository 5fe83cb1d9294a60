"""Trains a residual perceptron with AdamW, with and without Muster. jax_steps.py starts it."""

import functools
import json
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

import muster.jax
from step_rounds import Loop, time_loops

MICRO_BATCHES, BATCH_SIZE, FOREVER = 4, 32, 10**9
OPTIMIZER = optax.adamw(1e-4)


def loss(params: Any, h: Any) -> Any:
    for block in params:
        h = h + jax.nn.relu(h * block["d"] @ block["a"] + block["c"]) @ block["b"]
    return jnp.mean(h**2)


def added(total: Any, params: Any, batch: Any) -> Any:
    return jax.tree.map(jnp.add, total, jax.grad(loss)(params, batch))


def updated(state: Any, grads: Any, scale: float) -> Any:
    scaled = jax.tree.map(lambda each: each * scale, grads)
    changes, moments = OPTIMIZER.update(scaled, state[1], state[0])
    return optax.apply_updates(state[0], changes), moments


gradient = jax.jit(jax.grad(loss))
accumulate = jax.jit(added, donate_argnums=0)
update = jax.jit(updated, donate_argnums=0)


class Training:
    def __init__(self, task: dict[str, Any]) -> None:
        self._task = task
        self._dtype = jnp.bfloat16 if task["loop"] == "bfloat16" else jnp.float32
        samples = np.random.default_rng(task["seed"]).normal(size=(BATCH_SIZE, task["width"]))
        self._batch = jnp.asarray(samples.astype(self._dtype))

    def _first_state(self) -> Any:
        width, normal = self._task["width"], np.random.default_rng(self._task["seed"]).normal
        params = [
            {
                "a": normal(0, 0.01, (width, inner)),
                "b": normal(0, 0.01, (inner, width)),
                "c": np.zeros(inner),
                "d": np.ones(width),
            }
            for inner in self._task["inner"]
        ]
        params = jax.tree.map(lambda each: jnp.array(each.astype(self._dtype)), params)
        return params, jax.jit(OPTIMIZER.init)(params)

    def _total(self, params: Any, count: int) -> Any:
        total = gradient(params, self._batch)
        for _ in range(count - 1):
            total = accumulate(total, params, self._batch)
        return total

    def plain(self, count: int) -> Loop:
        state = self._first_state()
        while True:
            state = update(state, self._total(state[0], count), 1 / count)
            yield state

    def with_muster(self) -> Loop:
        replica, loop = muster.jax.Replica(self._first_state()), self._task["loop"]
        for step, state in replica.steps(FOREVER):
            if loop == "by_hand":
                count = max(1, sum(1 for _ in step.micro_batches(MICRO_BATCHES)))
                grads = step.mean(self._total(state[0], count), count)
            else:
                term = functools.partial(self._term, state[0])
                grads, count = step.mean_over(MICRO_BATCHES, term, exact=loop == "exact"), 1
            if step.commit():
                replica.state = update(state, grads, 1 / count)
                yield replica.state

    def _term(self, params: Any, index: int) -> Any:
        return gradient(params, self._batch)

    def on_gloo(self, is_flat: bool) -> Loop:
        """The whole step is one computation, with one reduction after its micro-batches."""
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
        whole, split = PartitionSpec(), PartitionSpec("data")

        def own_step(state: Any, batches: Any) -> Any:
            total = jax.grad(loss)(state[0], batches[0])
            for batch in batches[1:]:
                total = added(total, state[0], batch)
            flat, unravel = ravel_pytree(total) if is_flat else (total, lambda same: same)
            return updated(state, unravel(jax.lax.psum(flat, "data")), 1 / MICRO_BATCHES)

        def spread(spec: Any, array: Any) -> Any:
            host, sharding = np.array(array), NamedSharding(mesh, spec)
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

        specs = {"in_specs": (whole, split), "out_specs": whole, "check_vma": False}
        train = jax.jit(jax.shard_map(own_step, mesh=mesh, **specs), donate_argnums=0)
        state = jax.tree.map(functools.partial(spread, whole), self._first_state())
        batches = spread(split, [self._batch] * MICRO_BATCHES)
        while True:
            state = train(state, batches)
            yield state

    def on_nnx(self, has_muster: bool) -> Loop:
        from flax import nnx

        model = nnx.List(map(nnx.Dict, jax.tree.map(nnx.Param, self._first_state()[0])))
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

        def own_loss(model: Any, batch: Any) -> Any:
            return loss([{name: each[name][...] for name in each} for each in model], batch)

        grads_of = nnx.jit(nnx.grad(own_loss))
        apply = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
        mean = jax.jit(lambda *all: jax.tree.map(lambda *each: sum(each) / len(each), *all))
        while not has_muster:
            terms = [grads_of(model, self._batch) for _ in range(MICRO_BATCHES)]
            apply(model, optimizer, mean(*terms))
            yield model
        for step, _ in muster.jax.Replica((model, optimizer)).steps(FOREVER):
            grads = step.mean_over(MICRO_BATCHES, lambda index: grads_of(model, self._batch))
            if step.commit():
                apply(model, optimizer, grads)
                yield model


def loops_of(task: dict[str, Any], rank: int, workers: int) -> dict[str, Loop]:
    if workers > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            task["address"],
            workers,
            rank,
            coordinator_bind_address=task["address"],
            cluster_detection_method="deactivate",
        )
    training = Training(task)
    if task["loop"] == "nnx":
        return {"Muster": training.on_nnx(True), "bare loop": training.on_nnx(False)}
    loops = {"Muster": training.with_muster()}
    if workers == 1:
        name = "plain JAX" if task["loop"] == "mean_over" else "bare loop"
        return {**loops, name: training.plain(MICRO_BATCHES)}
    return {
        **loops,
        "JAX on Gloo": training.on_gloo(is_flat=False),
        "JAX on Gloo, flat": training.on_gloo(is_flat=True),
        "no communication": training.plain(MICRO_BATCHES // workers),
    }


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    place = (int(os.environ[name]) for name in ("MUSTER_RANK", "MUSTER_WORLD_SIZE"))
    steps = 50 if task["width"] < 100 else 8
    time_loops(loops_of(task, *place), task, steps, jax.block_until_ready)
