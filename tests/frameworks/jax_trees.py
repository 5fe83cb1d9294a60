"""Checks of `muster.jax.Replica`, which test_jax.py runs. Threads stand for replicas."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import muster.jax
from threads import on_ranks

jax.config.update("jax_num_cpu_devices", 4)


def on_replicas(count, program):
    """The results of `program(rank, make_replica)`."""
    return on_ranks(count, lambda rank, place: program(rank, partial(muster.jax.Replica, **place)))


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


def test_healing_gives_the_sources_leaves_in_the_own_structure_and_on_the_own_devices():
    def program(rank, make):
        initial = every_kind(rank)
        on_devices = ("split", "weak", "keys", "moments", "rare")
        before = placement([initial[name] for name in on_devices])
        with make(initial, initial_step=1 - rank, hash_interval=1) as replica:
            for step, state in replica.steps(2):
                assert step.commit()
                replica.state = state
        assert jax.tree.structure(state) == jax.tree.structure(initial)
        assert placement([state[name] for name in on_devices]) == before
        if rank:
            with pytest.raises(RuntimeError, match="deleted"):
                initial["split"] + 1
        return bits(state)

    assert on_replicas(2, program) == [bits(every_kind(0))] * 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: {"w": jnp.ones(2), "v": 1}, "only it has 'v'"),
        (dict, "only the job's has 'w'"),
        (lambda: {"w": jnp.ones(3)}, r"float32\[3\], and the job's is float32\[2\]"),
        (lambda: {"w": 1.0}, r"is float, and the job's is float32\[2\]"),
    ],
)
def test_a_state_of_another_structure_is_refused_and_kept(other, message):
    def program(rank, make):
        with make(other() if rank else {"w": jnp.ones(2)}, initial_step=1 - rank) as replica:
            if rank:
                with pytest.raises(muster.FailureError, match=message):
                    next(replica.steps(2))
                assert bits(replica.state) == bits(other())
                return
            for step, state in replica.steps(2):
                if step.commit():
                    replica.state = state

    on_replicas(2, program)


def test_allreduce_returns_the_tree_after_one_call_for_each_type():
    def tree(scale):
        floats = [jnp.full((2, 2), 1.5 * scale, jnp.float32) for _ in range(20)]
        split = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
        return {
            "floats": [*floats, jax.device_put(np.arange(4, dtype="f") * scale, split)],
            "short": jnp.full(3, scale, jnp.bfloat16),
            "host": (np.arange(2) * scale, np.float32(scale), scale, scale / 2, None),
        }

    def body(rank, step):
        calls, reduce = [], step._step.allreduce
        step._step.allreduce = lambda *args, **more: calls.append(reduce(*args, **more))
        return step.allreduce(tree(rank + 1)), len(calls), step.allreduce(rank, "max")

    for total, calls, most in in_one_step(3, body):
        assert (bits(total), calls, most) == (bits(tree(6)), 4, 2)
        assert placement(total["floats"]) == placement(tree(6)["floats"])


def test_a_mean_weighs_the_members_and_ignores_an_empty_shares_nan():
    values = np.random.default_rng(0).normal(size=(4, 300)).astype(np.float32)

    def body(rank, step):
        own = jnp.asarray(np.split(values, [0, 1])[rank])
        tree = {"mean": own.mean(axis=0), "rank": rank, "short": jnp.bfloat16(rank)}
        lossy = step.mean(tree, len(own), quantized=True)
        return step.mean(tree, len(own)), lossy["mean"], step.mean(jnp.nan, 0)

    for mean, lossy, nothing in in_one_step(3, body):
        np.testing.assert_allclose(mean["mean"], values.mean(axis=0), atol=1e-6)
        assert 1e-4 < np.abs(lossy - mean["mean"]).max() < 0.05
        assert bits([mean["rank"], mean["short"], nothing]) == bits([1.75, jnp.bfloat16(1.75), 0.0])


@pytest.mark.parametrize("count", [2, 7])
def test_a_mean_over_micro_batches_is_right_for_any_shares_and_can_be_exact(count):
    values = np.random.default_rng(0).normal(size=(count, 100)).astype(np.float32)

    def term(index):
        return jnp.asarray(values[index]), jnp.bfloat16(index), index == 0

    def body(rank, step):
        return [step.mean_over(count, term, exact=exact) for exact in (False, True)]

    results = in_one_step(3, body) + in_one_step(1, body)
    for mean, short, first in (each for both in results for each in both):
        np.testing.assert_allclose(mean, values.mean(axis=0), atol=1e-6)
        assert bits(short) == bits(jnp.bfloat16((count - 1) / 2))
        assert first == pytest.approx(1 / count)
    assert all(bits(exact) == bits(results[0][1]) for _, exact in results)


def test_an_exact_mean_is_nan_everywhere_if_one_member_has_a_value_that_does_not_fit():
    def body(rank, step):
        return step.mean_over(2, lambda index: jnp.array([1, [1, jnp.inf][index]]), exact=True)

    assert np.isnan(in_one_step(2, body)).all()


def forget_to_assign(replica, step, state):
    step.commit()


def assign_early(replica, step, state):
    replica.state = state


def leave_before_assigning(replica, step, state):
    step.commit()
    replica.leave()


def donate_early(replica, step, state):
    jax.jit(lambda each: each * 2, donate_argnums=0)(state["w"])
    step.commit()


def assign(new):
    def body(replica, step, state):
        step.commit()
        replica.state = new()

    return body


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (forget_to_assign, "step 0 was committed, but nothing was assigned"),
        (leave_before_assigning, "step 0 was committed, but nothing was assigned"),
        (assign_early, "only once after each commit"),
        (donate_early, "deleted array at 'w'"),
        (assign(lambda: [jnp.ones(2)]), "the new state's structure"),
        (assign(lambda: {"w": jnp.ones(2, jnp.bfloat16)}), r"'w' is bfloat16\[2\]"),
        (assign(lambda: {"w": "text"}), "has a str at 'w'"),
        (lambda _, step, state: jax.jit(step.allreduce)(state), "outside jit"),
        (lambda _, step, state: step.allreduce([jax.random.key(0)]), "has no sum"),
        (lambda _, step, state: step.mean(state, -1), "not negative"),
        (lambda _, step, state: step.mean_over(2, lambda i: jnp.ones(i + 1)), "differ in"),
    ],
)
def test_a_mistake_in_the_loop_is_named(body, message):
    with (
        muster.jax.Replica({"w": jnp.ones(2)}) as replica,
        pytest.raises((muster.MusterError, TypeError), match=message),
    ):
        for step, state in replica.steps(2):
            body(replica, step, state)


def test_a_change_to_the_containers_is_undone_when_the_step_comes_again():
    seen = []
    with muster.jax.Replica({"count": 0}) as replica:
        for step, state in replica.steps(2):
            state["count"] += 1
            seen.append(state["count"])
            if len(seen) == 1:
                step.veto("once")
            elif step.commit():
                replica.state = state
    assert (seen, replica.state) == ([1, 1, 2], {"count": 2})


def test_every_kind_of_leaf_comes_back_from_a_checkpoint(tmp_path):
    numbers = []
    for rank, total in ((0, 2), (1, 3)):
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
        with muster.jax.Replica(every_kind(rank), **options) as replica:
            for step, state in replica.steps(total):
                numbers.append(step.number)
                if step.commit():
                    replica.state = state
    assert (numbers, bits(replica.state)) == ([0, 1, 2], bits(every_kind(0)))
