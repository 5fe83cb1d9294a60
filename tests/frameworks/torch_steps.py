"""Checks of the gradients and data of `muster.torch.Replica`, which test_torch.py runs."""

import collections
import contextlib
import copy
import datetime
import os
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import muster.torch
from muster.torch import Replica, Sampler, _process_group
from threads import on_ranks

torch.manual_seed(0)
DATA = torch.randn(7, 6, 4)
MLP = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 5), nn.Linear(5, 1))


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def expected_gradients(model, loss):
    model = copy.deepcopy(model)
    loss(model).backward()
    return gradients(model)


def one_step(members, body, model=MLP, **options):
    """Each member's gradients after `body(step, model)`."""

    def program(rank, place):
        own = copy.deepcopy(model)
        with Replica(own, **{"bucket_bytes": 16, **options}, **place) as replica:
            for step in replica.steps(1):
                body(step, own)
                step.commit()
        return gradients(own)

    return on_ranks(members, program)


def accumulate(count):
    def body(step, model):
        for index in step.micro_batches(count):
            model.zero_grad()  # As a script that has been converted may still do.
            model(DATA[index]).square().mean().backward()

    return body


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("way", ["links", "no overlap", "gloo", "exact", "quantized"])
def test_the_gradient_is_the_whole_batchs_however_unequal_the_shares(way, count):
    options = {"overlap": way != "no overlap", "backend": "gloo" if way == "gloo" else "muster"}
    results = one_step(
        3, accumulate(count), exact=way == "exact", quantized=way == "quantized", **options
    )
    expected = expected_gradients(MLP, lambda model: model(DATA[:count]).square().mean())
    assert_close(results[0], expected, **({"atol": 0.01, "rtol": 0} if way == "quantized" else {}))
    assert_close(results[1:], [results[0]] * 2, atol=0, rtol=0)


def test_exact_gradients_have_the_same_bits_with_any_members():
    results = [one_step(members, accumulate(7), exact=True)[0] for members in (1, 2, 3)]
    assert_close(results[1:], [results[0]] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_exact_mode_keeps_any_gradient_that_floats_do_and_makes_no_nan(dtype):
    rows = [[1e-11, 1e8, 0], [1e-30, -1e-30, 0], [3e38, 1, 0], [torch.inf, torch.nan, 1 / 3]]
    wanted = [torch.tensor(each, dtype=dtype) for each in rows]

    def body(step, model):
        for _ in step.micro_batches(8):
            torch.autograd.backward(list(model), wanted)

    model = nn.ParameterList(torch.zeros_like(each) for each in wanted)
    found = one_step(2, body, model, exact=True)
    assert_close(found, [wanted] * 2, atol=0, rtol=1e-12, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("members", [1, 3])
def test_the_mean_of_many_short_gradients_is_rounded_once(members, dtype):
    inputs = (1 + 0.3 * torch.randn(1024, 4)).to(dtype)

    def body(step, model):
        for index in step.micro_batches(len(inputs)):
            model(inputs[index]).sum().backward()

    ((found,), *_) = one_step(members, body, nn.Linear(4, 1, bias=False).to(dtype))
    assert_close(found[0], inputs.double().mean(0).to(dtype), atol=0, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("exact", [False, True])
def test_members_that_each_read_their_own_iterator_are_told_so(caplog, exact):
    def body(step, model):
        batches = iter(DATA)
        for _ in step.micro_batches(4):
            model(next(batches)).square().mean().backward()

    one_step(2, accumulate(4), exact=exact)
    assert "the same batches" not in caplog.text
    one_step(2, body, exact=exact)
    assert "the same batches" in caplog.text


@pytest.mark.parametrize("exact", [False, True])
def test_complex_parameters_train(exact):
    def loss(model, rows):
        return model(torch.complex(rows, rows.cos())).abs().mean()

    def body(step, model):
        for index in step.micro_batches(3):
            loss(model, DATA[index]).backward()

    model = nn.Linear(4, 2, dtype=torch.complex64)
    expected = expected_gradients(model, lambda own: loss(own, DATA[:3]))
    assert_close(one_step(2, body, model, exact=exact), [expected] * 2)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["layer", "functional", "tied", "penalized"])
def test_sparse_gradients_are_averaged_and_stay_sparse(kind, exact):
    tokens = torch.tensor([[1, 1, 4], [4, 0, 7], [2, 2, 2], [9, 1, 0], [3, 3, 1]])
    model = nn.Sequential(nn.Embedding(12, 4, sparse=kind != "functional"), nn.Linear(4, 12))
    if kind == "tied":
        model[1].weight = model[0].weight

    def loss(own, rows):
        table = own[0].weight
        penalty = table.square().sum() if kind == "penalized" else 0
        return own[1](nn.functional.embedding(rows, table, sparse=True)).square().mean() + penalty

    def body(step, own):
        for index in step.micro_batches(5):
            loss(own, tokens[index]).backward()

    expected = expected_gradients(model, lambda own: loss(own, tokens))
    results = [one_step(members, body, model, exact=exact)[-1] for members in (1, 3)]
    for found in results:
        assert [each.layout for each in found] == [each.layout for each in expected]
        assert_close([each.to_dense() for each in found], [each.to_dense() for each in expected])
    assert not exact or torch.equal(results[0][0].to_dense(), results[1][0].to_dense())


@pytest.mark.parametrize(
    "use",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda model: nn.utils.clip_grad_value_(model[2].parameters(), 1),
        lambda model: [each.grad.data.clamp_(-1, 1) for each in model[0].parameters()],
    ],
)
@pytest.mark.parametrize("loop", ["micro_batches", "share"])
def test_a_gradient_cannot_be_clipped_before_the_mean(use, loop):
    def body(step, model):
        for index in getattr(step, loop)(2):
            model.zero_grad(set_to_none=False)
            model(DATA[index]).sum().backward()
            use(model)

    with pytest.raises(muster.FailureError, match="before the members had averaged it"):
        one_step(1, body)


def test_nor_can_it_from_a_later_step_on():
    model = copy.deepcopy(MLP)
    with Replica(model) as replica, pytest.raises(muster.FailureError, match="averaged it"):
        for step in replica.steps(9):
            for index in step.micro_batches(2):
                model(DATA[index]).sum().backward()
                if step.number == 5:
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
            assert step.commit()
    assert step.number == 5


@pytest.mark.parametrize("exact", [False, True])
def test_micro_batches_count_for_their_weights(exact):
    def body(step, model):
        for index in step.micro_batches(5):
            if index:
                step.backward(model(DATA[index, :index]).square().mean(), weight=index)

    samples = torch.cat([DATA[index, :index] for index in range(5)])
    expected = expected_gradients(MLP, lambda model: model(samples).square().mean())
    assert_close(one_step(3, body, exact=exact), [expected] * 3)


@pytest.mark.parametrize("exact", [False, True])
def test_a_mean_over_nothing_counts_for_nothing(exact):
    def body(step, model):
        for index in step.micro_batches(4):
            mask = torch.full((6, 1), float(index % 3 != 0))
            step.backward((model(DATA[index]).square() * mask).sum() / mask.sum(), mask.sum())

    expected = expected_gradients(MLP, lambda model: model(DATA[1:3]).square().mean())
    assert_close(one_step(2, body, exact=exact), [expected] * 2)


@pytest.mark.parametrize("backend", ["muster", "gloo"])
def test_the_gradients_of_a_step_that_a_peer_has_left_are_zeros(backend):
    # A member that hears of the departure between two steps fails none.
    entered = threading.Event()

    def program(rank, place):
        model, norms = copy.deepcopy(MLP), []
        with Replica(model, backend=backend, **place) as replica:
            for step in replica.steps(2):
                if (rank, step.number) == (0, 1):
                    entered.set()
                if (rank, step.number) == (1, 1):
                    assert entered.wait(100)
                    break
                step.share(2)  # Or the step would go on without that peer.
                accumulate(2)(step, model)
                norm = sum(each.grad.norm().item() for each in model.parameters())
                norms.append((step.commit(), norm > 0))
        return norms

    assert set(on_ranks(2, program)[0]) == {(True, True), (False, False)}


def test_a_process_group_is_aborted_while_the_program_waits_for_its_device(monkeypatch):
    entered, aborted = threading.Event(), threading.Event()
    gloo = torch.distributed.ProcessGroupGloo

    class Group:
        def __init__(self, store, rank, size, timeout):
            self.allreduce = gloo(store, rank, size, timeout).allreduce
            self.abort = aborted.set if (rank, size) == (0, 2) else lambda: None

    def program(rank, place):
        model, outcomes = copy.deepcopy(MLP), []
        with Replica(model, backend="gloo", **place) as replica:
            for step in replica.steps(1):
                if rank == 1 and not aborted.is_set():
                    assert entered.wait(100)
                    step.veto("it fails before its reductions")
                    continue
                entered.set()
                assert aborted.wait(100)  # As a wait for a device would, until NCCL is aborted.
                accumulate(2)(step, model)
                outcomes.append(step.commit())
        return outcomes

    monkeypatch.setattr(torch.distributed, "ProcessGroupGloo", Group)
    assert on_ranks(2, program) == [[False, True], [True]]


def test_nccls_watchdog_neither_sleeps_nor_ends_the_process_after_an_error(monkeypatch):
    def settings():
        names = "ASYNC_ERROR_HANDLING", "WAIT_TIMEOUT_DUMP_MILSEC", "DUMP_ON_TIMEOUT"
        return [os.getenv(f"TORCH_NCCL_{name}") for name in names]

    class Group:
        class Options:
            config = types.SimpleNamespace()

        def __init__(self, store, rank, size, options):
            self.settings = settings()

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")
    before = settings()
    group = _process_group._nccl_backend(None, 0, 2, datetime.timedelta(1))
    assert group.settings == ["0", "0", "0"]
    assert settings() == before  # The script's own groups keep theirs.


def test_without_micro_batches_each_member_that_has_a_loss_counts_once():
    def body(step, model):
        if step.member_index < 2:
            model(DATA[step.member_index]).square().mean().backward()

    expected = expected_gradients(MLP, lambda model: model(DATA[:2]).square().mean())
    assert_close(one_step(3, body), [expected] * 3)


def test_in_a_loop_over_the_share_each_backward_pass_counts_once():
    def body(step, model):
        for index in step.share(5):
            model(DATA[index]).square().mean().backward()

    expected = expected_gradients(MLP, lambda model: model(DATA[:5]).square().mean())
    assert_close(one_step(2, body), [expected] * 2)


def test_a_reduction_starts_during_the_last_backward_pass_and_no_earlier_one():
    seen = collections.defaultdict(list)

    def body(step, model):
        started, start = [], step._step.start_allreduce
        step._step.start_allreduce = lambda *args, **more: started.append(start(*args, **more))
        model[0].bias.register_hook(lambda _: seen[step.member_index].append(bool(started)))
        accumulate(4)(step, model)

    one_step(2, body)
    assert seen == {0: [False, True], 1: [False, True]}


def test_a_parameter_has_a_gradient_just_if_some_member_used_it():
    experts = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(3))

    def body(step, model):
        for index in step.micro_batches(2):
            model[index](DATA[0]).sum().backward()

    half = DATA[0].sum(0, keepdim=True) / 2
    assert_close(one_step(2, body, experts), [[half, half, None]] * 2)


def test_two_backward_passes_in_a_micro_batch_both_count():
    def body(step, model):
        for index in step.micro_batches(2):
            for half in DATA[index].chunk(2):
                (model(half).square().mean() / 2).backward()

    expected = expected_gradients(MLP, lambda model: model(DATA[:2]).square().mean())
    assert_close(one_step(2, body), [expected] * 2)


def test_a_parameter_that_is_unfrozen_during_a_step_is_averaged():
    def body(step, model):
        model.requires_grad_(True)
        accumulate(2)(step, model)

    expected = expected_gradients(MLP, lambda model: model(DATA[:2]).square().mean())
    frozen = copy.deepcopy(MLP)
    frozen[0].requires_grad_(False)
    assert_close(one_step(2, body, frozen), [expected] * 2)


def test_gradients_keep_their_parameters_types_and_layouts():
    convolution = nn.Conv2d(6, 2, 2).to(memory_format=torch.channels_last)
    model = nn.ModuleList([convolution, nn.Linear(4, 1).bfloat16(), nn.Linear(4, 1).double()])

    def loss(own):
        images = DATA[0].view(1, 6, 2, 2)
        return (
            own[0](images).sum() + own[1](DATA[0].bfloat16()).sum() + own[2](DATA[0].double()).sum()
        )

    results = one_step(2, lambda _, own: loss(own).backward(), model, bucket_bytes=1 << 20)
    assert_close(results, [expected_gradients(model, loss)] * 2, check_stride=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_loses_and_repeats_no_sample_when_members_go(workers):
    data, steps = range(50), 15  # Which make 4.5 epochs.

    def program(rank, place):
        seen = {}
        loader = DataLoader(data, batch_sampler=Sampler(data, 3, 5), num_workers=workers)
        with Replica(copy.deepcopy(MLP), **place) as replica, contextlib.suppress(muster.Left):
            for step in replica.steps(steps):
                share, batches = step.share(5), [each.tolist() for each in step.batches(loader)]
                if (rank, step.number) == (0, 4):
                    break
                if (rank, step.number) == (2, 9):
                    replica.leave_after_step()
                if step.commit():
                    seen |= {(step.number, i): b for i, b in zip(share, batches, strict=True)}

        return seen

    parts = on_ranks(3, program)
    merged = sorted(item for part in parts for item in part.items())
    assert [key for key, _ in merged] == [(step, i) for step in range(steps) for i in range(5)]
    stream = [sample for _, batch in merged for sample in batch]
    epochs = [stream[start : start + 50] for start in range(0, 200, 50)]
    assert [sorted(epoch) for epoch in epochs] == [list(data)] * 4
    assert len({tuple(epoch) for epoch in epochs}) == 4


def step_early(step, model, optimizer):
    optimizer.step()


def step_after_a_veto(step, model, optimizer):
    step.veto("no")
    optimizer.step()


def backward_early(step, model, optimizer):
    model(DATA[0]).sum().backward()
    accumulate(1)(step, model)


def backward_late(step, model, optimizer):
    accumulate(1)(step, model)
    model(DATA[0]).sum().backward()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (step_early, "may step only once step 0's commit"),
        (step_after_a_veto, "may step only once step 0's commit"),
        (backward_late, "a backward pass came after"),
        (backward_early, "must come before any backward pass"),
        (lambda step, *_: list(step.batches(DataLoader(DATA))), "must be a muster.torch.Sampler"),
        (lambda *_: list(DataLoader(DATA, batch_sampler=Sampler(DATA, 1, 1))), "step.batches"),
        (lambda step, model, _: step.backward(model(DATA).sum(), -1), "weight is -1"),
        (lambda _, __, optimizer: Replica(nn.Linear(1, 1), optimizer), "in no module"),
        (lambda _, model, __: Replica(model, 5), "has no state_dict"),
        (lambda _, model, __: Replica(model, backend="mpi"), "backend is 'mpi'"),
        (lambda _, model, __: Replica(model, backend="nccl"), "needs a model on one GPU"),
        (lambda _, model, __: Replica(model, exact=True, quantized=True), "at most one"),
    ],
)
def test_a_mistake_is_named(body, message):
    model = copy.deepcopy(MLP)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        Replica(model, optimizer) as replica,
        pytest.raises((muster.MusterError, TypeError), match=message),
    ):
        for step in replica.steps(1):
            body(step, model, optimizer)


class Mixed(nn.Module):
    """Parameters that a bucket adds by itself, and some that it leaves to torch."""

    def __init__(self):
        super().__init__()
        kinds = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
        sizes = [1, 37, 300_001]
        self.all = nn.ParameterList(torch.ones(n, dtype=kind) for n in sizes for kind in kinds)
        self.transposed = nn.Parameter(torch.ones(3, 5).T)
        self.imaginary = nn.Parameter(torch.ones(1))
        self.sometimes = nn.Parameter(torch.ones(9))

    def forward(self, number, index):
        def ramp(p):
            return (torch.arange(p.numel()).view(p.shape) % 7 + number + index).to(p.dtype)

        terms = [(p * ramp(p)).real.float().sum() for p in [*self.all, self.transposed]]
        # Its gradient is a tensor whose negation is pending.
        terms.append((torch.complex(torch.ones(1), self.imaginary).conj() * 3j).real.sum())
        if index == number:
            terms.append(self.sometimes.sum())
        return sum(terms)


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"overlap": False}])
@pytest.mark.parametrize("weighs", [False, True])
def test_the_steps_after_the_first_have_the_same_means(options, weighs):
    def weight(index):
        return [1, 0, 5, 2][index] if weighs else 1

    def program(rank, place):
        model, means = Mixed(), []
        with Replica(model, bucket_bytes=1 << 20, **options, **place) as replica:
            for step in replica.steps(5):
                for index in step.micro_batches(4):
                    loss = model(step.number, index)
                    step.backward(loss, weight(index)) if weighs else loss.backward()
                assert step.commit()
                means.append(gradients(model))
        return means

    for means in on_ranks(2, program):
        for number, found in enumerate(means):
            expected = expected_gradients(
                Mixed(),
                lambda model, number=number: sum(
                    model(number, i) * weight(i) / sum(map(weight, range(4)))
                    for i in range(4)
                    if weight(i)
                ),
            )
            assert_close(found, expected)


def test_few_gradients_of_a_later_step_pass_through_python(monkeypatch):
    seen = []
    original = muster.torch._gradients.Gradients._on_gradient
    monkeypatch.setattr(
        muster.torch._gradients.Gradients,
        "_on_gradient",
        lambda self, parameter: (seen.append(self._step.number), original(self, parameter))[1],
    )

    def program(rank, place):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
        with Replica(model, **place) as replica:
            for step in replica.steps(3):
                model(DATA[0]).sum().backward()
                step.commit()

    on_ranks(1, program)
    assert seen.count(0) == 40
    assert seen.count(2) <= 2


@pytest.mark.parametrize("mistake", ["a second gradient", "a late backward pass"])
def test_a_later_step_notices_a_gradient_for_a_bucket_that_has_gone(mistake):
    def program(rank, place):
        model, redone = copy.deepcopy(MLP), []
        with Replica(model, bucket_bytes=16, **place) as replica:
            for step in replica.steps(3):
                for _ in step.micro_batches(2):
                    for _ in range(1 + (step.number == 2 and mistake == "a second gradient")):
                        model(DATA[0]).sum().backward()
                if step.number == 2 and mistake == "a late backward pass":
                    with pytest.raises(muster.FailureError, match="came after step 2"):
                        model[0](DATA[0]).sum().backward()
                if not step.commit():
                    redone.append(step.number)
        return redone, gradients(model)

    for redone, found in on_ranks(2, program):
        if mistake == "a second gradient":
            assert redone == [2]
            assert_close(found, expected_gradients(MLP, lambda model: 2 * model(DATA[0]).sum()))
