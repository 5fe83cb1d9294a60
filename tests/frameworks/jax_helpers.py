"""What the checks of `muster.jax.Replica` share. Threads stand for replicas."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import muster.jax
from threads import on_ranks

jax.config.update("jax_num_cpu_devices", 4)


def on_replicas(count, program):
    """The results of `program(rank, make_replica)`."""
    found = on_ranks(count, lambda rank, place: program(rank, partial(muster.jax.Replica, **place)))
    np.random.set_bit_generator(np.random.MT19937())  # The threads have raced to restore it.
    return found


def in_one_step(count, body):
    def program(rank, make):
        with make({}) as replica:
            for step, state in replica.steps(1):
                result = body(rank, step)
                assert step.commit()
                replica.state = state
        return result

    return on_replicas(count, program)


def bits(tree):
    def of(leaf):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return str(leaf.dtype), of(jax.random.key_data(leaf))
        if type(leaf) is int:
            return leaf
        array = np.asarray(leaf)
        weak = getattr(leaf, "weak_type", None)
        return type(leaf), array.dtype, array.shape, weak, array.tobytes()

    return [of(leaf) for leaf in jax.tree.leaves(tree)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Trainer:
    params: dict
    count: int
    apply: object = dataclasses.field(metadata={"static": True})


def every_kind(rank):
    """Each rank's has other values, and lies on other devices."""
    devices = jax.devices()[2 * rank : 2 * rank + 2]
    split = NamedSharding(Mesh(devices, ("x",)), PartitionSpec("x"))
    params = {"w": jnp.full((2, 3), rank + 0.5, jnp.bfloat16), "b": np.float32(rank) + jnp.ones(3)}
    shared = jnp.arange(3) + rank
    return {
        # One rank has an array where the other still has the number that it started with.
        "trainer": Trainer(params, 0 if rank else jnp.int32(7), apply=lambda: rank),
        "moments": optax.chain(optax.clip(1), optax.adam(1e-3)).init(params),
        "split": jax.device_put(np.arange(8.0) + rank, split),
        "weak": [jnp.asarray(rank + 0.25), jax.device_put(jnp.full(4, rank + 1), split)],
        "keys": (
            jax.device_put(jax.random.split(jax.random.key(rank), 2), split),
            jax.random.key(rank, impl="rbg"),
            jax.random.PRNGKey(rank),
        ),
        "rare": (jnp.full(3, rank + 1, jnp.float8_e4m3fn), jnp.complex64(rank + 1j), jnp.ones(0)),
        "host": (np.arange(3.0) + rank, np.int16(rank), rank + 0.1, 2**70 + rank, rank > 0, None),
        "twice": (shared, shared),
        "a/b": jnp.array(rank > 0),
        "a": {"b": jnp.uint8(rank)},
    }


def placement(tree):
    return [(leaf.sharding, leaf.committed) for leaf in jax.tree.leaves(tree)]


def train(state, total, update=lambda step, state: state, make=muster.jax.Replica, **options):
    """The final state. `update(step, state)` gives the next one, before the commit."""
    with make(state, **options) as replica:
        for step, state in replica.steps(total):
            state = update(step, state)
            if step.commit():
                replica.state = state
    return replica.state
