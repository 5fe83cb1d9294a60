"""Checks of `muster.jax`'s checkpoints, samples and seeds, which test_jax.py runs."""

import itertools
import json
import random
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muster.jax
from jax_helpers import bits, every_kind, in_one_step, on_replicas, placement, train
from muster.jax import Sampler

FIXTURES = Path(__file__).with_name("checkpoints")


def read(sampler, seen):
    """An update that notes each committed step's samples."""

    def update(step, state):
        seen.setdefault(step.number, []).extend(np.ravel(list(step.micro_batches(sampler))))
        return state

    return update


def in_order(seen):
    return [int(sample) for _, samples in sorted(seen.items()) for sample in samples]


@pytest.mark.parametrize("layout", ["jax-1", "jax-2"])
def test_a_stored_layout_resumes_and_loads(tmp_path, layout):
    shutil.copytree(FIXTURES / layout, tmp_path, dirs_exist_ok=True)
    expected = bits(every_kind(0))
    assert bits(muster.jax.load(tmp_path, every_kind(1))) == expected
    plain = muster.jax.load(tmp_path)
    assert bits([plain["rare"], plain["keys"]]) == bits(
        [every_kind(0)[k] for k in ("rare", "keys")]
    )
    seen, sampler = {}, Sampler(range(20), 3, 1)
    for total in (3, 4):  # The second reads what the first has written.
        assert (
            bits(train(every_kind(0), total, read(sampler, seen), checkpoint_dir=tmp_path))
            == expected
        )
    assert list(seen) == [2, 3]
    if layout == "jax-2":  # Its steps had four samples, and its seed was 5.
        assert in_order(seen) == [11, 13, 0, 19, 2, 16]


def test_every_kind_of_leaf_is_stored_under_its_type_and_shape(tmp_path):
    train(every_kind(0), 1, checkpoint_dir=tmp_path)
    raw = next(tmp_path.glob("step-*/state.safetensors")).read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    entries = [header[f"saved/leaves/{name}"] for name in ("trainer/params/w", "rare/0", "rare/1")]
    found = [(each["dtype"], each["shape"]) for each in entries]
    assert found == [("BF16", [2, 3]), ("F8_E4M3", [3]), ("C64", [])]


def test_types_that_safetensors_lacks_resume_too(tmp_path):
    def state(value):
        kinds = (jnp.int4, jnp.float4_e2m1fn, jnp.float8_e4m3b11fnuz)
        return [jnp.full((2, 3), value, each) for each in kinds], np.full(2, value + 1j)

    train(state(3), 1, checkpoint_dir=tmp_path)
    assert bits(train(state(1), 2, checkpoint_dir=tmp_path)) == bits(state(3))


def test_load_gives_plain_containers_or_a_part_in_the_programs_structure(tmp_path):
    params = {"a/b": [jnp.ones(2), None, jnp.arange(3)], "layers": {7: jnp.bfloat16(2)}}
    train({"params": params, "key": jax.random.key(3), "count": 4}, 1, checkpoint_dir=tmp_path)
    plain = muster.jax.load(tmp_path)
    assert jax.tree.structure(plain["params"]) == jax.tree.structure(params)
    assert bits(plain) == bits([4, jax.random.key(3), params])

    def part():
        return {"params": params, "key": jax.random.key(3)}

    assert bits(muster.jax.load(tmp_path, jax.eval_shape(part))) == bits(part())
    elsewhere = jax.device_put(part(), jax.devices()[2])
    assert placement(muster.jax.load(tmp_path, elsewhere)) == placement(elsewhere)
    with pytest.raises(muster.FailureError, match="only it has 'a/b/0'"):
        muster.jax.load(tmp_path, params)
    with pytest.raises(muster.FailureError, match=r"is float32\[2\], and the checkpoint's is int"):
        muster.jax.load(tmp_path, {"count": jnp.ones(2)})


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"weights": 1}, "did not come from a muster.jax.Replica"),
        ({"version": 3, "leaves": {}, "kinds": {}}, "version 3 .* upgrade Muster"),
    ],
)
def test_a_foreign_or_newer_checkpoint_is_refused(tmp_path, saved, message):
    with muster.Replica((lambda: saved, saved.update), checkpoint_dir=tmp_path) as replica:
        for step in replica.steps(1):
            step.commit()
    with pytest.raises(muster.FailureError, match=message):
        muster.jax.load(tmp_path)
    with pytest.raises(muster.MusterError, match=message):
        train({}, 2, checkpoint_dir=tmp_path)


def test_each_epoch_has_each_sample_once_with_any_members_and_a_new_batch_size(tmp_path, caplog):
    whole, parts, epochs = {}, {}, {}
    train(jnp.ones(2), 10, read(Sampler(range(30), 3, 2), whole))
    first, second = np.split(np.array(in_order(whole)), 2)
    assert sorted(first) == sorted(second) == list(range(30)) != list(first) != list(second)

    def program(rank, make):
        sampler = Sampler(30, 4, 2)

        def update(step, state):
            epochs[step.number] = step.epoch
            counts = step.mean_over(sampler, lambda batch: np.bincount(batch, minlength=30))
            parts[step.number] = np.repeat(np.arange(30), np.int32(counts * 2))
            return state

        train(jnp.ones(2), 6, update, make, checkpoint_dir=tmp_path)

    train(jnp.ones(2), 2, read(Sampler(range(30), 3, 1), {}), checkpoint_dir=tmp_path)
    on_replicas(3, program)
    assert in_order(parts) == list(np.sort(np.reshape(in_order(whole)[6:38], (4, 8))).flat)
    assert epochs == {2: 0, 3: 0, 4: 0, 5: 1}
    assert "a step now has 8 samples, and had 3" in caplog.text


def draws(state, total=2, **options):
    """By step, loop and micro-batch: what its key, NumPy and `random` give."""
    found = {}

    def update(step, state):
        for loop in range(2):
            for index in step.micro_batches(2):
                assert bits(step.key()) == bits(step.key(index))
                values = float(jax.random.uniform(step.key())), np.random.rand(), random.random()
                found[step.number, loop, index] = values
        return state

    train(state, total, update, **options)
    return found


def test_micro_batches_have_numbers_of_their_own_and_leave_the_programs_generators_alone():
    before = random.getstate(), str(np.random.get_state())
    found = draws(jnp.ones(2))
    assert len({value for values in found.values() for value in values}) == 2 * 2 * 2 * 3
    assert (random.getstate(), str(np.random.get_state())) == before


def test_the_seed_is_the_programs_own_and_a_resume_keeps_it(tmp_path, caplog):
    def state(seed, rate=0.1):
        return jax.random.normal(jax.random.key(seed), (3,)), rate

    first = draws(state(1))
    assert draws(state(2)) != first == draws(state(1, rate=0.2))
    assert draws(state(1), seed=7) == draws(state(2), seed=7) != first
    draws(state(1), 1, checkpoint_dir=tmp_path)
    assert draws(state(2), checkpoint_dir=tmp_path).items() < first.items()
    changed = draws(state(1), 3, checkpoint_dir=tmp_path, seed=7)
    assert changed.items() < draws(state(1), 3, seed=7).items()
    assert "the seed is now 7" in caplog.text

    generator = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937())
    seeded = [np.random.seed(seed) or draws(state(1)) for seed in (1, 1, 2)]
    np.random.set_bit_generator(generator)
    assert seeded[0] == seeded[1] != seeded[2]


def test_replicas_whose_seeds_differ_resume_with_the_checkpoints(tmp_path):
    def run(total):
        def program(rank, make):
            with make({}, seed=rank + 1, checkpoint_dir=tmp_path) as replica:
                seeds = {}
                for step, state in replica.steps(total):
                    if step.commit():
                        replica.state, seeds[step.number] = state, replica.seed
            return set(seeds.values())

        return on_replicas(2, program)

    first = run(1)
    assert run(3) == first == [first[0]] * 2


def splitting(seed):
    key = jax.random.key(seed)
    while True:
        key, own = jax.random.split(key)
        yield jax.random.normal(own, (3,))


def drawing(seed):
    generator = np.random.default_rng(seed)
    return (generator.normal(size=3) for _ in itertools.count())


def cycling(seed):
    return itertools.cycle(np.eye(4) + seed)


@pytest.mark.parametrize(("stream", "count"), [(splitting, 2), (drawing, 3), (cycling, 7)])
def test_a_stream_of_which_each_worker_has_a_copy_is_refused_in_the_first_step(stream, count):
    def body(rank, step):
        batches = stream(0)
        with pytest.raises(muster.FailureError, match=r"same micro-batches; .*step.key\(\)"):
            step.mean_over(count, lambda _: next(batches) * jax.random.uniform(step.key()))

    in_one_step(3, body)


def test_a_stream_that_differs_between_workers_gets_one_warning(caplog):
    def body(rank, step):
        batches = drawing(rank)
        step.mean_over(4, lambda _: next(batches))

    in_one_step(2, body)
    assert caplog.text.count("would lose or repeat its data") == 1


def test_equal_micro_batches_rounding_times_and_data_for_one_call_pass_the_check(caplog):
    def body(rank, step):
        calls, rounding = itertools.count(), itertools.cycle([1, 1 + 2**-7])
        own = {index: jnp.float32(index) for index in step.share(4)}
        terms = [
            lambda index: jnp.ones(2),
            lambda index: jnp.float32(index % 2),
            lambda index: jnp.bfloat16(next(rounding)),
            lambda index: (jnp.ones(2), float(next(calls))),
            own.pop,
        ]
        return [step.mean_over(4, term) for term in terms][-1]

    assert (in_one_step(2, body), "called again" in caplog.text) == ([1.5, 1.5], False)


def test_only_step_zero_has_a_further_call_and_only_with_several_members():
    def program(rank, make):
        calls = []
        term = lambda index: calls.append(index)  # noqa: E731
        train({}, 2, lambda step, state: step.mean_over(4, term) or state, make)
        return calls

    assert on_replicas(1, program) == [[0, 1, 2, 3] * 2]
    assert on_replicas(2, program) == [[0, 0, 1, 0, 1], [0, 2, 3, 2, 3]]


def test_a_second_loop_has_the_same_samples_and_new_keys_unless_they_were_kept():
    def body(rank, step):
        sampler, keys = Sampler(20, 2, 2), [step.key(index) for index in range(2)]
        loops = [
            [(batch.tolist(), bits(step.key())) for batch in step.micro_batches(sampler)]
            for _ in range(2)
        ]
        (samples, first), (again, second) = (zip(*each, strict=True) for each in loops)
        assert (samples, list(first)) == (again, list(map(bits, keys))) and first != second

    in_one_step(1, body)


def test_shared_work_has_the_same_keys_and_results_with_any_members():
    def program(rank, make):
        def update(step, state):
            values = step.map(lambda size: jax.random.normal(step.key(), (size,)), [2, 2, 2])
            return jnp.asarray(np.ravel(values)) + step.once(jnp.add, 1, 2)

        return train(jnp.zeros(6), 1, update, make).tolist()

    (alone,) = on_replicas(1, program)
    assert (on_replicas(2, program), len(set(alone))) == ([alone] * 2, 6)


def descend(folder, total, rate, halve_at=None):
    """Each step subtracts the rate."""
    optimizer = optax.inject_hyperparams(optax.sgd)(rate)

    def update(step, state):
        changes, moments = optimizer.update(jnp.ones(2), state[1])
        if step.number == halve_at:
            moments.hyperparams["learning_rate"] /= 2
        return state[0] + changes, moments

    state = jnp.zeros(2), optimizer.init(jnp.zeros(2))
    return -train(state, total, update, checkpoint_dir=folder)[0][0]


def test_a_changed_hyperparameter_takes_effect_once_and_an_unchanged_one_is_left(tmp_path, caplog):
    assert descend(tmp_path, 2, 8.0, halve_at=0) == 8 + 4
    assert descend(tmp_path, 3, 8.0) == 12 + 4
    assert "script" not in caplog.text
    assert descend(tmp_path, 4, 2.0, halve_at=3) == 16 + 2
    assert descend(tmp_path, 5, 2.0) == 18 + 1
    assert caplog.text.count("script") == 1
    assert "'1/hyperparams/learning_rate' from 8.0 to 2.0, which replaces the 4.0" in caplog.text


def test_a_worker_with_another_hyperparameter_is_told_that_the_jobs_stays(caplog):
    def program(rank, make):
        state = optax.inject_hyperparams(optax.sgd)(1.0 + rank).init(jnp.zeros(2))
        return train(state, 2, make=make, initial_step=1 - rank).hyperparams["learning_rate"]

    assert on_replicas(2, program) == [1, 1]
    assert caplog.text.count("learning_rate' as 2.0, but the running job's value stays") == 1


def test_a_changed_constant_takes_effect_and_any_other_change_is_named(tmp_path, caplog):
    def state(value):
        constants = {"rate": value / 2, "on": jnp.bool_(value > 1), "seed": value}
        weights = {"params": {"frozen": jnp.float32(value)}, "bias": jnp.full(2, value)}
        return {**constants, **weights, "table": np.full(2, value), "decayed": float(value)}

    def update(step, state):
        return {**state, "decayed": state["decayed"] / 2, "bias": state["bias"] + 1}

    train(state(1), 1, update, checkpoint_dir=tmp_path)
    resumed = train(state(3), 2, update, checkpoint_dir=tmp_path)
    expected = update(None, update(None, state(1))) | {"rate": 1.5, "on": jnp.bool_(True)}
    assert bits(resumed) == bits(expected)
    named = {line.split("'")[1]: "stays" in line for line in caplog.messages if "script" in line}
    assert named == {"rate": False, "on": False, "seed": True, "table": True, "decayed": True}


def test_replicas_whose_constants_differ_resume_as_one(tmp_path):
    def run(total):
        def program(rank, make):
            state = {"w": jnp.zeros(2), "started": rank + 10.0 * total}
            options = {"checkpoint_dir": tmp_path, "hash_interval": 1}
            return train(state, total, lambda _, old: {**old, "w": old["w"] + 1}, make, **options)

        return on_replicas(2, program)

    run(1)
    first, second = run(3)
    assert (bits(first), first["w"][0]) == (bits(second), 3)


def test_a_program_that_ignores_the_loops_state_is_refused_when_it_resumes(tmp_path):
    def run(total):
        params = {"w": jnp.zeros(5)}
        with muster.jax.Replica(params, checkpoint_dir=tmp_path) as replica:
            for step, _ in replica.steps(total):
                if step.commit():
                    params = replica.state = {"w": params["w"] + jnp.arange(5)}

    run(10)
    with pytest.raises(muster.FailureError, match="'w' seems to follow from the program's first"):
        run(20)
    assert muster.jax.load(tmp_path)["w"][1] == 10
