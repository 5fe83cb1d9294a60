"""Checks of LocalSGD and DiLoCo, which test_torch.py runs. Threads stand for replicas."""

import contextlib
import copy
import functools
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.data import DataLoader

import muster
from muster.torch import DiLoCo, LocalSGD, Sampler
from threads import on_ranks

torch.manual_seed(0)
DATA = torch.randn(64, 3, 5, 4)  # By step and micro-batch.
MODEL = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
OUTER = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


class Member:
    def __init__(self, model=MODEL):
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.rates = {}

    def train(self, step):
        for index in step.micro_batches(3):
            self.model(DATA[step.number % 64, index]).square().mean().backward()
        self.rates[step.number] = self.scheduler.get_last_lr()[0]
        self.optimizer.step()
        self.scheduler.step()


def by_hand(steps, round_steps, fragments, outer, delay=0, alpha=0.0):
    """Two members with shares of two and one, in one process and without Muster."""
    shared, members = copy.deepcopy(MODEL), [Member(), Member()]
    shares, optimizer = [slice(0, 2), slice(2, 3)], outer(shared.parameters())
    for number in range(steps):
        for member, share in zip(members, shares, strict=True):
            member.model.zero_grad()
            member.model(DATA[number, share]).square().mean().backward()
            member.optimizer.step()
            member.scheduler.step()
        last = number + 1 == steps
        layers = fragments if last else [fragments[number // round_steps % len(fragments)]]
        ours, first, second = (
            [p for layer in layers for p in each[layer].parameters()]
            for each in (shared, *(m.model for m in members))
        )
        with torch.no_grad():
            if last or (number + 1 + delay) % round_steps == 0:
                for own, a, b in zip(ours, first, second, strict=True):
                    own.grad = own - (2 * a + b) / 3
            if (number + 1) % round_steps == 0:
                optimizer.step()
                optimizer.zero_grad()
                for own, local in zip(ours * 2, first + second, strict=True):
                    local.copy_(own.lerp(local, alpha))
    return shared.state_dict()


def run(make, steps):
    def program(rank, place):
        member = Member()
        with make(member.model, scheduler=member.scheduler, **place) as replica:
            for step in replica.steps(steps):
                member.train(step)
        return member.model.state_dict()

    first, second = on_ranks(2, program)
    assert_close(first, second, atol=0, rtol=0)
    return first


def test_local_sgd_takes_the_weighted_mean():
    plain = functools.partial(torch.optim.SGD, lr=1)
    assert_close(
        run(functools.partial(LocalSGD, sync_every=4), 12), by_hand(12, 4, [slice(3)], plain)
    )


def test_diloco_steps_the_outer_optimizer():
    make = functools.partial(DiLoCo, outer_optimizer=OUTER, sync_every=4)
    assert_close(run(make, 12), by_hand(12, 4, [slice(3)], OUTER))


@pytest.mark.parametrize(("delay", "alpha"), [(0, 0.0), (2, 0.0), (1, 0.5)])
def test_streaming_averages_the_fragments_in_turn(delay, alpha):
    def make(model, **more):
        streaming = {"fragments": [model[0], model[2].parameters()], "delay": delay, "alpha": alpha}
        return DiLoCo(model, OUTER, sync_every=6, **streaming, **more)

    assert_close(run(make, 15), by_hand(15, 3, [0, 2], OUTER, delay, alpha))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_a_round_changes_nothing_as_the_survivor_makes_up_for_it(victim):
    # A member that hears of the death before the round's first step takes the whole batch.
    began = threading.Event()

    def program(rank, place):
        member = Member()
        with DiLoCo(member.model, OUTER, sync_every=4, **place) as replica:
            for step in replica.steps(8):
                if (rank, step.number) == (1 - victim, 4):
                    began.set()
                if (rank, step.number) == (victim, 6):
                    assert began.wait(100)
                    break
                member.train(step)
        return member.model.state_dict()

    assert_close(on_ranks(2, program)[1 - victim], by_hand(8, 4, [slice(3)], OUTER))


def test_a_death_between_rounds_loses_no_micro_batch():
    def program(rank, place):
        member, seen = Member(), []
        with LocalSGD(member.model, sync_every=4, **place) as replica:
            if rank == 1:
                replica._run = lambda round_, *rest, run=replica._run: (
                    run(round_, *rest) if round_.number == 0 else sys.exit()
                )
            with contextlib.suppress(SystemExit):
                for step in replica.steps(8):
                    seen += [(step.number, index) for index in step.micro_batches(2)]
        return seen

    first, second = on_ranks(2, program)
    assert sorted(first + second) == [(number, index) for number in range(8) for index in (0, 1)]


def test_buffers_are_not_quantized_and_keep_their_infinities():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def buffers(quantized):
        def program(rank, place):
            member = Member(model)
            with LocalSGD(member.model, sync_every=40, quantized=quantized, **place) as replica:
                for step in replica.steps(40):
                    member.train(step)
            return dict(member.model.named_buffers())

        return on_ranks(2, program)[0]

    assert_close(found := buffers(True), buffers(False), atol=0, rtol=0)
    assert_close(found["mask"], model.mask)


def test_a_wrapper_that_renames_what_it_saves_changes_nothing():
    plain = nn.Sequential(nn.Sequential(nn.Linear(4, 3)), nn.Linear(3, 1))
    plain[0].register_buffer("count", torch.zeros(()))

    def trained(wrap):
        def program(rank, place):
            member = Member(plain)
            inner = member.model[0]
            member.model[0] = wrap(inner)
            with LocalSGD(member.model, sync_every=4, hash_interval=1, **place) as replica:
                for step in replica.steps(8):
                    member.train(step)
                    inner.count += rank
            return member.model.state_dict()

        return on_ranks(2, program)

    assert_close(trained(checkpoint_wrapper), trained(lambda module: module), atol=0, rtol=0)


def test_a_parameter_that_is_unfrozen_is_named():
    model = copy.deepcopy(MODEL)
    model[0].requires_grad_(False)
    with (
        LocalSGD(model, sync_every=2) as replica,
        pytest.raises(muster.FailureError, match=r"0\.weight was frozen"),
    ):
        for _ in replica.steps(2):
            model.requires_grad_(True)


def test_a_checkpoint_of_rounds_of_another_length_is_refused(tmp_path):
    with LocalSGD(copy.deepcopy(MODEL), sync_every=4, checkpoint_dir=tmp_path) as replica:
        assert len(list(replica.steps(8))) == 8
    with (
        LocalSGD(copy.deepcopy(MODEL), sync_every=8, checkpoint_dir=tmp_path) as replica,
        pytest.raises(muster.FailureError, match="every 8 steps, and the job every 4"),
    ):
        next(replica.steps(32))


def test_a_resumed_member_has_the_global_model_its_buffers_and_its_place_in_the_schedule(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[0].requires_grad_(False)
    undisturbed, first, resumed = Member(model), Member(model), Member(model)
    for each in resumed.model.parameters():
        each.data += 1
    for member, steps, folder in (
        (undisturbed, 14, None),
        (first, 8, tmp_path),
        (resumed, 14, tmp_path),
    ):
        options = {"sync_every": 4, "scheduler": member.scheduler, "checkpoint_dir": folder}
        with DiLoCo(member.model, OUTER, **options) as replica:
            for step in replica.steps(steps):
                member.train(step)
    assert first.rates | resumed.rates == undisturbed.rates
    assert min(resumed.rates) == 8
    assert_close(resumed.model.state_dict(), undisturbed.model.state_dict(), atol=0, rtol=0)
    assert resumed.model[1].num_batches_tracked == 3 * 14


@pytest.mark.parametrize("streaming", [False, True])
def test_each_member_resumes_with_its_own_optimizer_and_its_scheduler_is_found(tmp_path, streaming):
    class StopError(Exception):
        pass

    def train(folder, stop=None):
        def program(rank, place):
            member = Member()
            member.optimizer = torch.optim.AdamW(member.model.parameters(), 0.05)
            member.scheduler = torch.optim.lr_scheduler.ExponentialLR(member.optimizer, 0.9)
            fragments = [member.model[0], member.model[2]] if streaming else None
            options = {"sync_every": 4, "checkpoint_dir": folder, "checkpoint_every": 12, **place}
            with (
                contextlib.suppress(StopError, muster.FailureError),
                DiLoCo(member.model, OUTER, fragments=fragments, **options) as replica,
            ):
                for step in replica.steps(24):
                    if step.number == stop:
                        all_there.wait()
                        raise StopError
                    member.train(step)
            return min(member.rates), member.model.state_dict()

        all_there = threading.Barrier(2, timeout=100)
        return on_ranks(2, program)[0]

    train(tmp_path, stop=13)
    first, resumed = train(tmp_path)
    assert first == 12
    assert_close(resumed, train(None)[1], atol=0, rtol=0)


def test_members_match_their_parameters_by_name():
    def program(rank, place):
        names = ["a", "b"][:: 1 - 2 * rank]
        model = nn.ParameterDict([(name, nn.Parameter(torch.zeros(1))) for name in names])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with LocalSGD(model, sync_every=1, **place) as replica:
            for _ in replica.steps(2):
                (model["a"] - 3 * model["b"]).backward()
                optimizer.step()
        return model["a"].item(), model["b"].item()

    assert on_ranks(2, program) == [(-2, 6)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda model: {"fragments": [model[0]]}, "no fragment has 2.weight"),
        (lambda model: {"fragments": [model, model[0]]}, "fragment 1 has no trained parameter"),
        (lambda model: {"fragments": [model[0], model[2]], "sync_every": 3}, "no multiple of 2"),
        (lambda model: {"delay": 4}, "delay is 4"),
        (lambda model: {"alpha": 2}, "alpha is 2"),
        (lambda model: {"outer_optimizer": OUTER(model.parameters())}, "must make an optimizer"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises((muster.InvalidArgumentError, TypeError), match=message):
        DiLoCo(MODEL, **{"outer_optimizer": OUTER, "sync_every": 4, **options(MODEL)})


def stored(folder, steps):
    """The fixtures are of 8 steps."""
    model = nn.Sequential(nn.Embedding(64, 2), nn.Linear(2, 1))
    for each in model.parameters():
        each.data.copy_(torch.linspace(-1, 1, each.numel()).view(each.shape))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(range(64), batch_sampler=Sampler(range(64), 2, 2))
    seen = []
    with DiLoCo(model, OUTER, sync_every=4, seed=0, checkpoint_dir=folder) as replica:
        for step in replica.steps(steps):
            for rows in step.batches(loader):
                seen += rows.tolist()
                model(rows).square().mean().backward()
            optimizer.step()
    return seen, model.state_dict()


@pytest.mark.parametrize("name", ["diloco-1", "diloco-2"])
def test_a_checkpoint_of_each_format_opens(tmp_path, name):
    """Their files must never change. The first has no moments of the member's optimizer."""
    folder = shutil.copytree(Path(__file__).with_name("checkpoints") / name, tmp_path / "copy")
    plain = nn.Sequential(nn.Embedding(64, 2), nn.Linear(2, 1))
    assert muster.torch.load(folder, plain) == 2
    assert_close(plain.state_dict(), stored(None, 8)[1])
    (seen, weights), (all_seen, expected) = stored(folder, 16), stored(None, 16)
    assert seen == all_seen[32:]
    assert_close(weights, expected, atol=0.1 if name == "diloco-1" else 1e-5, rtol=0)
