"""Checks of `muster.jax.Replica`, which test_jax.py runs."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import muster.jax
from jax_helpers import bits, every_kind, in_one_step, on_replicas, placement, train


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
        assert bits(initial) == bits(every_kind(rank))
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


def test_an_exact_mean_has_a_scale_for_each_leaf_and_is_not_finite_only_where_a_term_is():
    values = np.random.default_rng(0).normal(size=(5, 20))

    def term(index):
        scaled = [jnp.asarray(values[index] * scale, jnp.float32) for scale in (1e-18, 1, 3e37)]
        return scaled, values[index], jnp.array([1, jnp.inf if index == 4 else 1])

    def body(rank, step):
        return step.mean_over(5, term, exact=True)

    (scaled, wide, infinite), *others = in_one_step(1, body) + in_one_step(3, body)
    for mean, scale in zip(scaled, (1e-18, 1, 3e37), strict=True):
        np.testing.assert_allclose(np.float64(mean) / scale, values.mean(axis=0), atol=2e-7)
    np.testing.assert_allclose(wide, values.mean(axis=0), atol=1e-13, rtol=0)
    assert infinite.tolist() == [1, np.inf]
    assert all(bits(each) == bits((scaled, wide, infinite)) for each in others)


@pytest.mark.parametrize("exact", [False, True])
def test_a_mean_of_short_or_complex_floats_is_rounded_once_with_any_members(exact):
    types = (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.complex64)
    values = np.random.default_rng(0).integers(-99, 99, (24, 2, 500)) / 8
    terms = [
        (values[:, 0] + 1j * values[:, 1] if each == jnp.complex64 else values[:, 0]).astype(each)
        for each in types
    ]
    wide = [np.complex128 if each == jnp.complex64 else np.float64 for each in types]
    means = [each.astype(kind).mean(axis=0) for each, kind in zip(terms, wide, strict=True)]
    expected = [jnp.asarray(mean.astype(each)) for mean, each in zip(means, types, strict=True)]

    def body(rank, step):
        return step.mean_over(24, lambda i: [jnp.asarray(each[i]) for each in terms], exact=exact)

    for mean in in_one_step(1, body) + in_one_step(3, body):
        assert bits(mean) == bits(expected)


def test_rare_types_have_sums_too():
    def tree(scale):
        kinds = (jnp.float8_e5m2, jnp.int4, jnp.complex64)
        return [*(jnp.full(3, scale, each) for each in kinds), np.complex128(scale * 1j)]

    def body(rank, step):
        of_integer = jax.grad(lambda count: 1.0, allow_int=True)(1)
        assert step.mean_over(4, lambda index: of_integer).dtype == jax.dtypes.float0
        return step.allreduce(tree(rank + 1)), step.mean(jnp.complex64(rank * 1j), 1 + 2 * rank)

    assert bits(in_one_step(2, body)) == bits([(tree(3), jnp.complex64(0.75j))] * 2)


def test_terms_may_lie_on_any_devices_and_are_neither_changed_nor_deleted():
    split = NamedSharding(jax.make_mesh((2, 2), ("x", "y")), PartitionSpec("y"))
    held, reused = jax.device_put(np.arange(4.0), split), np.zeros(2)

    def term(index):
        reused[:] = index
        return held, jax.device_put(np.float32(index), jax.devices()[index]), reused

    ((same, moving, host),) = in_one_step(1, lambda rank, step: step.mean_over(4, term))
    assert (bits(same), same.sharding) == (bits(held), split)
    assert (moving, host.tolist()) == (1.5, [1.5, 1.5])


def test_adding_a_term_is_one_computation_however_many_leaves_it_has(caplog):
    """With one for each leaf, XLA's collectives between a CPU's devices deadlock."""
    term = [jnp.ones(size) for size in range(101, 121)]
    with jax.log_compiles():
        train({}, 1, lambda step, state: step.mean_over(4, lambda index: term) and state)
    assert 0 < caplog.text.count("Compiling") <= 2


@pytest.mark.parametrize("ambient", [False, True])
def test_weak_types_and_keys_resume_on_a_mesh_with_explicit_axes(tmp_path, ambient):
    mesh = jax.make_mesh((4,), ("x",))

    def state(value):
        leaves = jnp.full(4, value), jnp.full(4, 1j * value), jax.random.split(jax.random.key(1), 4)
        return jax.device_put(leaves, NamedSharding(mesh, PartitionSpec("x"))), jnp.asarray(value)

    with jax.set_mesh(mesh if ambient else None):
        train(state(0.5), 1, lambda *_: state(2.5), checkpoint_dir=tmp_path)
        resumed = train(state(0.5), 2, checkpoint_dir=tmp_path)
        assert (bits(resumed), placement(resumed)) == (bits(state(2.5)), placement(state(2.5)))


def test_a_resume_frees_the_arrays_that_the_program_does_not_hold(tmp_path):
    train([jnp.ones(3), jnp.ones(3)], 1, checkpoint_dir=tmp_path)
    state = [jnp.zeros(3), jnp.zeros(3)]
    replica, held, dropped = muster.jax.Replica(state, checkpoint_dir=tmp_path), *state
    state, dropped = None, weakref.ref(dropped)
    with replica:
        assert not list(replica.steps(1))
    gc.collect()
    assert (held.tolist(), dropped()) == ([0, 0, 0], None)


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
        (lambda _, step, state: step.allreduce(jnp.complex64(1), "max"), "complex numbers take"),
        (lambda _, step, state: step.mean_over(1, lambda i: 1e39, exact=True), "range of float32"),
        (lambda _, step, state: step.mean_over(0, float), "needs a micro-batch"),
        (lambda _, step, state: jax.jit(step.key)(), "would never change"),
        (lambda *_: muster.jax.Sampler({"x": [], "y": []}, 1, 1), "does not count samples"),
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


def test_a_change_to_a_numpy_leaf_is_undone_or_refused_until_the_commit(tmp_path):
    def run(total):
        large = np.zeros(10_000)
        first, attempts = {"small": np.zeros(2), "a view": large[:], "large": large}, 0
        with muster.jax.Replica(first, checkpoint_dir=tmp_path) as replica:
            for step, state in replica.steps(total):
                state["small"] += 1
                with pytest.raises(ValueError, match="read-only"):
                    state["large"] += 1
                attempts += 1
                if attempts == 1:
                    step.veto("once")
                elif step.commit():
                    state["large"] += 1
                    replica.state = state
        return replica.state["small"][0], replica.state["large"][0]

    assert [run(2), run(4)] == [(2, 2), (4, 4)]


def test_a_save_during_an_attempt_has_the_numpy_leaves_of_the_last_commit():
    with muster.jax.Replica({"count": np.zeros(1)}) as replica:
        for step, state in replica.steps(1):
            before = replica._state.save()
            state["count"] += 1
            assert [each["leaves"]["count"] for each in (before, replica._state.save())] == [0, 0]
            step.skip()
