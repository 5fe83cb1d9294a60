"""Checks that each way of `muster.jax` to a sum gives the same tree. test_jax.py runs them."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import muster.jax
from jax_helpers import bits, in_one_step, on_replicas, placement, train
from muster import _jax_flat, _jax_reductions, _jax_state

VALUES = np.random.default_rng(0).normal(size=(11, 4, 6)).astype(np.float32)


def alone(body):
    """Without hashes, not even the first step's values are needed on the host."""
    found = []
    train({}, 1, lambda step, state: found.append(body(0, step)) or state, hash_interval=0)
    return found[0]


def mixed_term(index):
    mesh, own = jax.make_mesh((2,), ("x",)), VALUES[index]
    with jax.default_device(jax.devices()[2]):
        elsewhere = jnp.asarray(own + 1)
    return [
        jnp.asarray(own),
        jax.device_put(own + 2, NamedSharding(mesh, PartitionSpec("x"))),
        jnp.asarray(own + 3),
        jax.device_put(own + 4, NamedSharding(mesh, PartitionSpec(None, None))),
        jax.device_put(own[0], NamedSharding(mesh, PartitionSpec())),
        jax.device_put(own + 5, jax.devices()[1]),
        elsewhere,
        jax.device_put(own, NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")),
        jnp.asarray(own.astype(jnp.bfloat16)),
        jnp.zeros((0, 2)),
    ]


def folded(leaves):
    total = sum((np.asarray(leaf, np.float32) for leaf in leaves[1:]), np.float32(leaves[0]))
    return (total / np.float32(len(leaves))).astype(leaves[0].dtype)


@pytest.mark.parametrize(("count", "bytes_held"), [(1, 10**6), (11, 10**6), (3, 0)])
def test_one_member_adds_in_order_and_divides_with_or_without_the_host(
    count, bytes_held, monkeypatch
):
    monkeypatch.setattr(_jax_reductions, "_BYTES_HELD", bytes_held)
    terms = list(map(mixed_term, range(count)))
    expected = jax.tree.map(lambda *leaves: jnp.asarray(folded(leaves)), *terms)

    def body(rank, step):
        return step.mean_over(count, terms.__getitem__), bool(step._space._arrays)

    for (mean, used_host), watched in (alone(body), False), (in_one_step(1, body)[0], True):
        assert (bits(mean), placement(mean)) == (bits(expected), placement(terms[0]))
        assert used_host == watched


def test_sums_too_small_for_xla_are_the_same_with_or_without_the_host():
    terms = [jnp.float32(each) for each in (1.5e-38, -1.4e-38, 9e-38)]

    def body(rank, step):
        return step.mean_over(3, terms.__getitem__)

    assert bits(alone(body)) == bits(in_one_step(1, body))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_device_rounds_a_short_mean_once(dtype):
    """Just above the middle between two values, which a rounding to 16 bits would hide."""
    unit = float(jnp.finfo(dtype).eps)
    terms = [jnp.array([each], dtype) for each in (256, 128 * unit, 2**-9, 0)]
    mean = alone(lambda rank, step: step.mean_over(4, terms.__getitem__))
    assert bits(mean) == bits(jnp.array([64 + 64 * unit], dtype))


def test_members_may_have_a_leaf_in_different_places():
    def body(rank, step):
        tree = mixed_term(rank)
        if rank:
            tree = [np.asarray(leaf) if row % 2 else leaf for row, leaf in enumerate(tree)]
        with jax.set_mesh(jax.make_mesh((4,), ("y",))):
            mean = step.mean_over(2, lambda index: tree)
        assert rank or placement(mean) == placement(tree)
        return [np.asarray(leaf) for leaf in mean]

    expected = jax.tree.map(lambda *leaves: folded(leaves), mixed_term(0), mixed_term(1))
    assert bits(in_one_step(2, body)) == bits([expected] * 2)


@pytest.mark.parametrize("members", [None, 2])
def test_a_result_shares_no_memory_with_a_term_or_with_a_later_result(members):
    def body(rank, step):
        terms = [jnp.full(1024, float(value), jnp.float32) for value in range(3)]
        results = [
            step.allreduce(terms[0], "max"),
            step.mean(terms[1], 3),
            step.mean_over(1, lambda index: terms[2]),
        ]
        step.allreduce(jnp.full(1024, 9.0))
        values = [set(each.tolist()) for each in results]
        for each in results:
            each.delete()
        return values, [set(each.tolist()) for each in terms]

    for found in in_one_step(members, body) if members else [alone(body)]:
        assert found == ([{0}, {1}, {2}],) * 2


def test_an_exact_mean_is_done_with_a_term_before_the_next_call_and_starts_from_zero():
    def body(rank, step):
        terms = []

        def term(index):
            for each in terms:
                each.delete()
            terms[:] = [jnp.float32(index)]
            return terms[0]

        return [step.mean_over(count, term, exact=True) for count in (4, 4, 2)]

    assert alone(body) == [1.5, 1.5, 0.5]


@pytest.mark.parametrize("members", [2, 3])
def test_survivors_keep_a_sum_that_they_have_already_written(members, monkeypatch):
    calls, written = [], threading.Semaphore(0)
    prepare = _jax_reductions.Mean.prepare
    monkeypatch.setattr(
        _jax_reductions.Mean, "prepare", lambda *both: prepare(*both) or written.release()
    )

    def program(rank, make):
        def term(index):
            if rank == 1:
                assert all(written.acquire(timeout=100) for _ in range(members - 1))
                raise ZeroDivisionError
            calls.append(index)
            return jnp.full(3000, 2.0**index), np.float32(index)

        def update(step, state):
            return step.mean_over(8, term)

        with contextlib.suppress(ZeroDivisionError):
            first = jnp.zeros(3000), np.float32(0)
            return train(first, 2, update, make, initial_step=1, hash_interval=0)

    for mean, host in on_replicas(members, program)[::2]:
        assert (set(mean.tolist()), host, sorted(calls)) == ({255 / 8}, 3.5, list(range(8)))


def test_a_learner_gets_the_results_of_a_member_that_was_alone(caplog, monkeypatch):
    is_alone, load = threading.Event(), _jax_state.State.load

    def slow_load(state, saved):
        time.sleep(0.1)  # A state that arrives sooner would be copied again, with no replay.
        load(state, saved)

    monkeypatch.setattr(_jax_state.State, "load", slow_load)

    def program(rank, make):
        learned = 0
        assert rank == 0 or is_alone.wait(100)
        with make([jnp.zeros(6), jnp.zeros(1 << 21)], world_size=1 + rank) as replica:
            for step, (small, large) in replica.steps(10**9):
                time.sleep(0 if rank else 0.01)  # So that the learner is the quicker one.
                mean = step.mean_over(3, lambda index: jnp.asarray(VALUES[index, 0]))
                if step.commit():
                    replica.state = [small + mean, large]
                    learned += step.learner
                    if step.members == 2:
                        step.stop()
                if step.number == 10:
                    is_alone.set()
        return bits(replica.state[0]), learned > 0

    with muster.CoordinationService(node_count=1, heartbeat_timeout=600) as service:

        def make_as(rank):
            return partial(muster.jax.Replica, coordinator=service.address, rank=rank)

        with ThreadPoolExecutor(2) as pool:
            (first, _), second = pool.map(program, range(2), map(make_as, range(2)))
    np.random.set_bit_generator(np.random.MT19937())  # The threads have raced to restore it.
    assert (second, "differ" in caplog.text) == ((first, True), False)


def test_a_member_that_is_alone_is_told_that_its_state_does_not_change():
    def update(step, state):
        step.mean_over(2, lambda index: jnp.ones(4))
        return state

    with pytest.raises(muster.MusterError, match="still as it began"):
        train(jnp.zeros(4), 200, update)


def test_a_step_commits_only_once_its_terms_have_been_computed():
    @jax.jit
    def slow(value):
        turned = jax.lax.fori_loop(0, 300, lambda _, each: jnp.sin(each), jnp.full(10**5, value))
        return turned.sum()

    with muster.jax.Replica({}, hash_interval=0) as replica:
        for step, state in replica.steps(2):  # The first one compiles, which gives it time.
            term = slow(float(step.number))
            step.mean_over(1, lambda index, term=term: term)
            assert step.commit()
            assert term.is_ready()
            replica.state = state


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: {"w": jnp.ones(3)}, r"'w' is float32\[3\]"),
        (lambda: {"w": jnp.ones(2, int)}, r"'w' is int32\[2\]"),
        (lambda: {"w": [jnp.ones(2)]}, "the new state's structure"),
        (lambda: {"w": None}, "structure lacks 'w'"),
        (lambda: {"v": jnp.ones(2)}, "the new state's structure"),
        (lambda: {"w": (gone := jnp.ones(2)).delete() or gone}, "deleted array at 'w'"),
    ],
)
def test_a_state_is_still_checked_after_steps_that_were_right(last, message):
    with pytest.raises(muster.MusterError, match=message):
        train({"w": jnp.ones(2)}, 4, lambda step, state: last() if step.number == 3 else state)


@pytest.mark.parametrize("members", [1, 2])
def test_a_step_makes_no_python_call_for_each_leaf(members):
    package = str(Path(_jax_flat.__file__).parent)

    def calls_in_a_step(make, leaves):
        tree, calls = [jnp.ones(2) for _ in range(leaves)], []

        def note(frame, event, argument):
            if event in ("call", "c_call") and frame.f_code.co_filename.startswith(package):
                calls.append(event)

        with make(tree, hash_interval=0, shares_by_speed=False) as replica:
            for step, state in replica.steps(4):
                sys.setprofile(note if step.number == 2 else None)
                mean = step.mean_over(4, lambda index: tree)
                step.allreduce(step.mean(state, 1))
                assert step.commit()
                replica.state = mean
        return len(calls)

    def program(rank, make):
        return [calls_in_a_step(make, leaves) for leaves in (2, 40)]

    for few, many in on_replicas(members, program):
        assert 0 < few == many
