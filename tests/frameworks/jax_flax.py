"""Checks of `muster.jax.Replica` with the objects of `flax.nnx`, which test_jax.py runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import muster.jax
from jax_helpers import bits, on_replicas

DATA = np.random.default_rng(0).normal(size=(9, 8, 4)).astype(np.float32)


class Model(nnx.Module):
    def __init__(self, seed=0, rate=0.5):
        rngs = nnx.Rngs(seed)
        self.first = self.tied = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.calls = nnx.Variable(jnp.int32(0), merge="sum")
        self.table = nnx.Variable(jnp.linspace(0.1, 0.7, 4))

    def __call__(self, batch):
        self.calls[...] += 1
        return self.tied(self.dropout(self.norm(self.first(batch * self.table[...]))))


SGD = optax.sgd(0.1, momentum=0.9)
loss_and_gradient = nnx.jit(nnx.value_and_grad(lambda model, batch: jnp.mean(model(batch) ** 2)))
update = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))


def objects(seed=0, rate=0.5):
    model = Model(seed, rate)
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param), nnx.metrics.Average()


def gradient_of(model, metric, step, index):
    loss, grads = loss_and_gradient(model, DATA[(3 * step.number + index) % 9])
    metric.update(values=loss)
    return grads


def train(make, total=3, seed=0, rate=0.5, exact=False, veto=False, **options):
    """The usual loop, which neither takes its objects from Muster nor gives them back."""
    model, optimizer, metric = state = objects(seed, rate)
    with make(state, hash_interval=1, **options) as replica:
        for step, _ in replica.steps(total):
            term = lambda index: gradient_of(model, metric, step, index)  # noqa: B023, E731
            update(model, optimizer, step.mean_over(3, term, exact=exact))
            if veto and step.number == 1:
                veto = False
                step.veto("once")
            else:
                step.commit()
    assert model.first is model.tied
    return state


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)


def test_a_step_is_that_of_a_plain_loop_that_averages_the_statistics():
    model, optimizer, _ = objects(rate=0)
    losses = []
    for number in range(3):
        clones = [nnx.clone(model) for _ in range(3)]
        results = list(map(loss_and_gradient, clones, DATA[3 * number :]))
        statistics = [nnx.state(clone, nnx.BatchStat) for clone in clones]
        nnx.update(model, jax.tree.map(lambda *each: sum(each) / 3, *statistics))
        update(model, optimizer, jax.tree.map(lambda *each: sum(each) / 3, *results)[1])
        losses += [loss for loss, _ in results]

    learned = nnx.Any(nnx.Param, nnx.BatchStat)
    # One of the four has no share, and all but one start from other weights.
    for ours, moments, metric in on_replicas(4, lambda rank, make: train(make, seed=rank, rate=0)):
        assert_close((nnx.state(ours, learned), moments), (nnx.state(model, learned), optimizer))
        assert (ours.calls[...], metric.count[...], bits(ours.table)) == (9, 9, bits(model.table))
        assert metric.compute() == pytest.approx(np.mean(losses))


def test_exact_training_has_the_same_bits_with_any_members_a_retry_and_a_resume(tmp_path):
    expected = bits(train(muster.jax.Replica, exact=True))
    assert (
        on_replicas(2, lambda _, make: bits(train(make, exact=True, veto=True))) == [expected] * 2
    )
    train(muster.jax.Replica, 1, exact=True, checkpoint_dir=tmp_path)
    assert bits(train(muster.jax.Replica, seed=1, exact=True, checkpoint_dir=tmp_path)) == expected
    model = Model(2)
    muster.jax.load(tmp_path, [model])
    assert bits(model) == expected[: len(bits(model))]


@pytest.mark.parametrize("split", [False, True])
def test_each_micro_batch_and_each_layer_of_a_stack_has_a_mask_of_its_own(split):
    stack = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))
    apply = nnx.vmap(lambda layer: layer(jnp.ones(64)))

    def program(rank, make):
        layers, masks = stack(jax.random.split(jax.random.key(0), 2)), {}
        graph, variables = nnx.split(layers)
        functional = jax.jit(lambda state: apply(nnx.merge(graph, state)))
        with make(variables if split else layers) as replica:
            for step, state in replica.steps(2):
                for index in step.micro_batches(2):
                    for row, mask in enumerate(functional(state) if split else apply(state)):
                        masks[step.number, index, row] = mask.tobytes()
                assert step.commit()
                replica.state = state
        return masks

    (alone,), (first, second) = on_replicas(1, program), on_replicas(2, program)
    assert (first | second, len(set(alone.values()))) == (alone, 8)


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
def test_a_layer_that_normalizes_its_weights_in_the_forward_pass_does_as_it_does_alone(wrapper):
    def layer():
        return wrapper(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    def program(rank, make):
        with make(model := layer()) as replica:
            for step, _ in replica.steps(1):
                step.mean_over(3, lambda index: model(DATA[index]))
                assert step.commit()
        return model

    expected = layer()
    expected(DATA[0])
    assert bits(expected) != bits(layer())
    assert_close(on_replicas(2, program), [expected] * 2)


def test_a_variable_of_no_known_kind_gets_the_mean_with_one_warning(caplog):
    class Level(nnx.Variable):
        pass

    level = Level(jnp.zeros(()))
    replica = muster.jax.Replica(level)
    for step, _ in replica.steps(2):
        for index in step.micro_batches(3):
            level[...] += index
        step.commit()
        replica.state = level
    assert (level[...], caplog.text.count("a variable of type Level")) == (2, 1)


def test_each_variable_merges_by_its_rule_and_an_agreed_value_is_kept(caplog):
    class Phase(nnx.Variable):
        pass

    def program(rank, make):
        rules = ("sum", "mean", "max", "min")
        state = {rule: nnx.metrics.MetricState(jnp.float32(-9), merge=rule) for rule in rules}
        state["most"] = nnx.Variable(jnp.int32(-9), merge="max")
        others = {"phase": Phase(jnp.int32(0)), "flag": nnx.Variable(jnp.array(False))}

        def term(index):
            for variable in state.values():
                variable[...] = jnp.asarray([-3, -1, -5][index], variable.dtype)
            others["phase"][...] = jnp.int32(1)
            others["flag"][...] |= index == 1
            return 0.0

        with make(state | others) as replica:
            for step, tree in replica.steps(1):
                step.mean_over(3, term)
                assert step.commit()
                replica.state = tree
        return {name: variable[...].item() for name, variable in (state | others).items()}

    expected = {"sum": 9, "mean": -3, "max": -1, "min": -5, "most": -1, "phase": 1, "flag": True}
    assert on_replicas(1, program) + on_replicas(4, program) == [expected] * 5
    assert "type Phase, which gets the value that all of them left" in caplog.text


def test_an_evaluation_updates_the_states_metrics_as_a_plain_loop_does_on_a_retry_too():
    def make_metrics():
        metrics = nnx.MultiMetric(loss=nnx.metrics.Average(), right=nnx.metrics.Accuracy())
        metrics.peak = nnx.metrics.MetricState(jnp.float32(0), merge="max")
        return metrics

    @nnx.jit
    def evaluate(metrics, batch):
        metrics.update(values=batch, logits=batch, labels=jnp.zeros(8, int))
        metrics.peak[...] = jnp.maximum(metrics.peak[...], batch.max())
        return batch[0, 0]

    def program(rank, make):
        attempts = 0
        with make(metrics := make_metrics(), hash_interval=1) as replica:
            for step, _ in replica.steps(2):
                results = step.map(lambda batch: evaluate(metrics, batch), list(DATA))
                assert results == list(DATA[:, 0, 0])
                attempts += 1
                step.veto("once") if attempts == 2 else step.commit()
        return metrics

    expected = make_metrics()
    for batch in [*DATA, *DATA]:
        evaluate(expected, batch)
    (alone,) = on_replicas(1, program)
    assert bits(on_replicas(2, program)) == bits([alone] * 2)
    for ours, theirs in zip(jax.tree.leaves(alone), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("state", [dict, Model])
@pytest.mark.parametrize(("call", "number"), [("mean_over", 0), ("map", 2)])
def test_a_metric_that_is_not_in_the_state_is_refused_when_it_is_first_shared(state, call, number):
    with (
        muster.jax.Replica(state()) as replica,
        pytest.raises(muster.FailureError, match="nnx metric that is not in the state"),
    ):
        for step, tree in replica.steps(number + 1):
            step.map(lambda item: item, [1])
            metric = nnx.metrics.Average()
            if step.number == number:
                term = lambda value: metric.update(values=1.0)  # noqa: B023, E731
                step.map(term, [1]) if call == "map" else step.mean_over(2, term)
            assert step.commit()
            replica.state = tree


def test_objects_that_the_program_replaces_are_not_healed_in_place(tmp_path):
    def run(total):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        reference = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
        state = model, nnx.state(model), reference  # The first two share their variables.
        with muster.jax.Replica(state, checkpoint_dir=tmp_path / str(total % 2)) as replica:
            for step, (_, average, other) in replica.steps(total):
                assert step.commit()
                model.bias[...] += 1
                replica.state = model, *jax.tree.map(lambda x: x + 10, (average, other))
        return [each.bias[0] for each in (*replica.state, reference)]

    assert run(1) == [1, 11, 10, 0]
    assert run(3) == [3, 31, 30, 0]


def test_a_modules_mode_and_a_changed_rate_outlast_a_resume(tmp_path):
    def run(total, rate):
        model = Model()
        optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate), wrt=nnx.Param)
        with muster.jax.Replica((model, optimizer), checkpoint_dir=tmp_path) as replica:
            for step, _ in replica.steps(total):
                if step.commit() and step.number == 0:
                    model.norm.eval()
        rate = optimizer.opt_state.hyperparams["learning_rate"][...]
        return model.norm.use_running_average, model.dropout.deterministic, rate

    assert [run(1, 0.5), run(2, 0.25)] == [(True, False, 0.5), (True, False, 0.25)]


def test_an_evaluation_and_a_break_leave_no_trace():
    def program(rank, make):
        model = nnx.Sequential(Model().norm, Model().dropout)
        before = bits(model), jax.tree.structure(model)

        def sample(batch):
            model.layers[0].eval()
            return model(batch)

        with make(model) as replica:
            for step, _ in replica.steps(2):
                if step.number == 0:
                    samples = step.map(sample, [DATA[0]] * 3)
                    step.once(sample, DATA[0])
                    assert step.commit()
                else:
                    model(DATA[0])
                    break
        assert (bits(model), jax.tree.structure(model)) == before
        return [each.tobytes() for each in samples]

    (alone,) = on_replicas(1, program)
    assert (on_replicas(2, program), len(set(alone))) == ([alone] * 2, 3)


def update_in_a_micro_batch(step, model, optimizer, others):
    step.mean_over(2, lambda i: update(model, optimizer, loss_and_gradient(model, DATA[i])[1]))


def share_by_hand(step, model, optimizer, others):
    for index in step.share(2):
        model(DATA[index])


def leave_the_micro_batches(step, model, optimizer, others):
    for _ in step.micro_batches(2):
        break


def use_another_stream(step, model, optimizer, others):
    step.mean_over(2, lambda index: others["rngs"].normal(()))


def use_another_optimizer(step, model, optimizer, others):
    others["optimizer"].update(model, nnx.state(model, nnx.Param))


def evaluate_in_training_mode(step, model, optimizer, others):
    step.map(model, DATA[:1])


def add_a_variable(step, model, optimizer, others):
    step.mean_over(1, lambda index: setattr(model, "seen", nnx.Intermediate(jnp.ones(1))))


def resize(step, model, optimizer, others):
    step.mean_over(1, lambda index: model.table.set_value(jnp.ones(5)))


def use_welford(step, model, optimizer, others):
    step.mean_over(2, lambda index: model.spread.update(values=float(index)))


def evaluate_with_welford(step, model, optimizer, others):
    step.map(lambda value: model.spread.update(values=value), [1.0, 2.0])


def use_an_unknown_metric(step, model, optimizer, others):
    step.mean_over(2, lambda index: model.peak.set_value(jnp.float32(1)))


def disagree_on_an_integer(step, model, optimizer, others):
    step.mean_over(2, lambda index: model.longest.set_value(jnp.int32(index)))


def misname_a_rule(step, model, optimizer, others):
    step.mean_over(2, lambda index: model.odd.set_value(jnp.int32(1)))


def change_a_function(step, model, optimizer, others):
    model.first.dot_general = jnp.dot


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (update_in_a_micro_batch, r"changed the state's '0/first/bias/value'.* after step.commit"),
        (share_by_hand, r"outside a micro-batch.* step.micro_batches\(\)"),
        (leave_the_micro_batches, "run it to its end"),
        (use_another_stream, "nnx.Rngs .* not in the state"),
        (use_another_optimizer, "nnx.Optimizer has made a step but is not in the state"),
        (evaluate_in_training_mode, r"step.map\(\) changed the state's .* model.eval\(\)"),
        (add_a_variable, "'0/seen/value' came or went"),
        (resize, r"'0/table/value' float32\[5\], and it was float32\[4\]"),
        (use_welford, "Welford metric has no sum"),
        (evaluate_with_welford, "Welford metric has no sum"),
        (use_an_unknown_metric, r"metric '0/peak/value'.*MetricState\(value, merge='sum'\)"),
        (disagree_on_an_integer, "different values in the state's '0/longest/value'.*merge="),
        (misname_a_rule, "has merge='add'"),
        (change_a_function, "the new state's structure"),
    ],
)
def test_what_would_train_differently_is_refused_in_the_first_step(body, message):
    model, optimizer, _ = objects()
    model.spread, model.peak = nnx.metrics.Welford(), nnx.metrics.MetricState(jnp.float32(0))
    model.longest, model.odd = nnx.Variable(jnp.int32(0)), nnx.Variable(jnp.int32(0), merge="add")
    others = {"rngs": nnx.Rngs(0), "optimizer": nnx.Optimizer(model, SGD, wrt=nnx.Param)}
    with (
        muster.jax.Replica((model, optimizer)) as replica,
        pytest.raises(muster.MusterError, match=message),
    ):
        for step, _ in replica.steps(1):
            body(step, model, optimizer, others)
            step.commit()


def test_a_state_that_is_copied_to_and_from_the_objects_trains_as_they_do(tmp_path):
    """On two devices, with the batch sharded."""
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    batches = [jax.device_put(each, jax.NamedSharding(mesh, jax.P("data"))) for each in DATA]

    def run(total, copies, **options):
        model, optimizer = both = objects()[:2]
        nnx.update(both, jax.device_put(nnx.state(both), jax.NamedSharding(mesh, jax.P())))
        with muster.jax.Replica(nnx.state(both) if copies else both, seed=0, **options) as replica:
            for step, state in replica.steps(total):
                if copies:
                    nnx.update(both, state)
                grads = step.mean_over(3, lambda i: loss_and_gradient(model, batches[i])[1])
                assert step.commit()
                update(model, optimizer, grads)
                replica.state = nnx.state(both) if copies else both
        assert model.norm.mean[...].sharding.mesh == mesh
        return bits(both)

    run(1, True, checkpoint_dir=tmp_path)
    assert run(3, True, checkpoint_dir=tmp_path) == run(3, False)
