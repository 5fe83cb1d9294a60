"""Checks of a resumed job whose script has changed, which test_torch.py runs."""

import copy
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader

import muster.torch
from muster.torch import Replica, Sampler, Stream
from processes import on_processes

torch.manual_seed(0)
DATA = torch.randn(40, 4)
MODEL = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
FIXTURES = Path(__file__).with_name("checkpoints")


def train(model, optimizer, *others, steps, after=lambda step: None, **options):
    """Returns the first group's rate in each step."""
    rates = {}
    with Replica(model, optimizer, *others, **options) as replica:
        for step in replica.steps(steps):
            for index in step.micro_batches(2):
                model(DATA[(2 * step.number + index) % 40]).square().sum().backward()
            if step.commit():
                rates[step.number] = optimizer.param_groups[0]["lr"]
                optimizer.step()
                after(step)
    return rates


SCHEDULES = {
    "none": lambda optimizer, total: None,
    "warm-up": lambda o, total: lr_scheduler.LambdaLR(o, lambda n: min(n / 3, 1 - n / total)),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "milestones": lambda o, total: lr_scheduler.MultiStepLR(o, [8] if total == 20 else [2, 7]),
    "one cycle": lambda o, total: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total),
    "sequence": lambda o, total: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, total)], [2]
    ),
    "chain": lambda o, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.StepLR(o, total // 5)]
    ),
}


@pytest.mark.parametrize(("rate", "total", "given"), [(0.01, 20, True), (0.1, 30, False)])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_rates_are_those_of_the_script_as_it_is_now(tmp_path, caplog, kind, rate, total, given):
    def run(rate, total, steps, folder):
        model = copy.deepcopy(MODEL)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
        scheduler = SCHEDULES[kind](optimizer, total)
        others = [scheduler] if scheduler and given else []
        options = {"after": lambda _: scheduler and scheduler.step(), "checkpoint_dir": folder}
        return train(model, optimizer, *others, steps=steps, **options)

    run(0.1, 20, 6, tmp_path)
    resumed = run(rate, total, 9, tmp_path)
    assert ("lr is now" in caplog.text) == (rate != 0.1)
    caplog.clear()
    resumed |= run(rate, total, 12, tmp_path)
    assert "is now" not in caplog.text
    expected = run(rate, total, 12, None)
    assert resumed == pytest.approx({number: expected[number] for number in range(6, 12)})


def test_what_the_loop_has_changed_stays_beside_what_the_script_has(tmp_path, caplog):
    class Average:
        def __init__(self, decay):
            self.decay = decay

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    def run(steps, decay, patience):
        model = copy.deepcopy(MODEL)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=decay)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)
        options = {"after": lambda _: plateau.step(1), "checkpoint_dir": tmp_path}
        rates = train(model, optimizer, plateau, Average(decay), steps=steps, **options)
        return list(rates.values()), optimizer.param_groups[0]["weight_decay"]

    assert run(3, 0.0, patience=0) == (pytest.approx([0.1, 0.1, 0.01]), 0.0)
    assert run(6, 0.5, patience=9) == (pytest.approx([0.001] * 3), 0.5)
    for words in ("weight_decay is now 0.5", "patience is now 9", "Average's decay stays 0.0"):
        assert words in caplog.text


@pytest.mark.parametrize("only_trainable", [False, True])
@pytest.mark.parametrize("frozen_first", [False, True])
def test_layers_are_frozen_as_the_script_says(tmp_path, caplog, frozen_first, only_trainable):
    def run(steps, frozen):
        model = copy.deepcopy(MODEL)
        model[0].requires_grad_(not frozen)
        trained = [each for each in model.parameters() if each.requires_grad or not only_trainable]
        optimizer = torch.optim.AdamW(trained, 0.1)
        train(model, optimizer, steps=steps, checkpoint_dir=tmp_path)
        return model[0].weight, optimizer.state[model[2].weight]["step"]

    before, _ = run(3, frozen_first)
    after, steps = run(6, not frozen_first)
    assert (torch.equal(before, after), steps) == (not frozen_first, 6)
    assert f"now {'trained' if frozen_first else 'frozen'}: '0.bias' and 1 more" in caplog.text


def test_a_group_that_the_loop_has_added_comes_back(tmp_path):
    def run(steps, folder):
        model = copy.deepcopy(MODEL)
        optimizer = torch.optim.Adam(model[2].named_parameters(), 0.1)

        def after(step):
            if step.number == 1:
                optimizer.add_param_group({"params": model[0].named_parameters(), "lr": 0.01})

        train(model, optimizer, steps=steps, after=after, checkpoint_dir=folder)
        return model.state_dict()

    run(4, tmp_path)
    assert_close(run(8, tmp_path), run(8, None), atol=0, rtol=0)


def layers(order):
    model = nn.ModuleDict(
        {name: nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)) for name in order}
    )
    for name, layer in model.items():
        nn.init.constant_(layer[0].weight, ord(name))
        nn.init.constant_(layer[0].bias, ord(name))
    return model


@pytest.mark.forks
def test_members_and_runs_that_make_things_in_other_orders_match_them_by_name(tmp_path):
    def run(orders, steps, folder):
        def program(rank, place, die):
            model = layers(orders[rank])
            rates = {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}
            groups = [{"params": model[n].parameters(), "lr": rates[n]} for n in model if n < "c"]
            optimizers = [torch.optim.Adam(groups)]
            optimizers += [
                torch.optim.Adam(model[n].parameters(), rates[n]) for n in model if n > "b"
            ]
            schedulers = [lr_scheduler.LambdaLR(each, lambda n: 0.9**n) for each in optimizers]
            options = {"exact": True, "hash_interval": 1, "checkpoint_dir": folder, **place}
            with Replica(model, *optimizers, *schedulers, **options) as replica:
                for step in replica.steps(steps):
                    for index in step.micro_batches(2):
                        rows = DATA[index, :, None]
                        sum((model[n](rows) - ord(n)).square().sum() for n in "abcd").backward()
                    if step.commit():
                        for each in optimizers + schedulers:
                            each.step()
            return model.state_dict()

        return on_processes(len(orders), program)

    run(["abcd", "dcba"], 3, tmp_path)
    assert_close(run(["badc", "abcd"], 6, tmp_path), run(["abcd"], 6, None) * 2, atol=0, rtol=0)


@pytest.mark.forks
def test_a_worker_whose_script_was_edited_joins_the_running_job_as_that_is(caplog):
    def program(rank, place, die):
        model = copy.deepcopy(MODEL)
        optimizer = torch.optim.SGD(model.parameters(), 0.1 + rank)
        rates = train(model, optimizer, steps=2, hash_interval=1, **place)
        return set(rates.values()), "script differs from the running job's" in caplog.text

    assert on_processes(2, program) == [({0.1}, False), ({0.1}, True)]


def read(data, steps, folder, batch_size=3, **options):
    seen = []
    loader = DataLoader(data, batch_sampler=Sampler(data, batch_size, 2))
    with Replica(nn.Linear(1, 1), checkpoint_dir=folder, **options) as replica:
        for step in replica.steps(steps):
            batches = [each.tolist() for each in step.batches(loader)]
            if step.number == 4:
                step.skip()
            else:
                step.commit()
            seen += [(step.epoch, sample) for batch in batches for sample in batch]
    return seen


def test_a_new_batch_size_goes_on_at_the_next_sample_even_if_that_step_is_skipped(tmp_path, caplog):
    whole = read(range(48), 16, None)
    parts = [read(range(48), steps, tmp_path, size) for steps, size in [(4, 3), (10, 2), (14, 6)]]
    assert [each for part in parts for each in part] == whole
    assert "from step 4 on, a step now has 4 samples, and had 6" in caplog.text


def test_a_new_data_set_begins_the_epoch_again(tmp_path, caplog):
    read(range(12), 3, tmp_path)
    read(range(18), 3, tmp_path)
    assert "no step is left for the script's data, of 18 samples" in caplog.text
    assert sorted(read(range(18), 6, tmp_path)) == [(1, sample) for sample in range(18)]
    assert "new to it, from its start, as epoch 1: 18 samples" in caplog.text


def test_the_seed_is_the_programs_and_stays_with_the_job(tmp_path, caplog):
    def run(own, steps, folder=None, **options):
        torch.manual_seed(own)
        seen = [sample for _, sample in read(range(60), steps, folder, **options)]
        assert torch.initial_seed() == own
        return seen

    assert run(1, 8) == run(1, 8) != run(2, 8)
    assert run(1, 2, tmp_path) + run(2, 5, tmp_path) + run(1, 8, tmp_path, seed=7) == run(1, 8)
    assert "after step 2, the seed is 2, and was 1" in caplog.text
    assert "after step 5, the seed is 7, and was 2" in caplog.text


@pytest.mark.forks
def test_values_that_differ_by_rank_before_the_loop_do_not_part_a_resumed_job(tmp_path):
    class Started:
        def __init__(self):
            self.values = {"pid": os.getpid()}

        def state_dict(self):
            return self.values

        def load_state_dict(self, state):
            self.values = state

    def run(steps):
        def program(rank, place, die):
            model, started = copy.deepcopy(MODEL), Started()
            options = {"seed": rank, "hash_interval": 1, "checkpoint_dir": tmp_path, **place}
            train(model, torch.optim.SGD(model.parameters()), started, steps=steps, **options)
            return started.values

        return on_processes(2, program)

    assert run(2) == run(4)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_call_loads_a_checkpoint_into_a_plain_model(tmp_path, compiled):
    model = copy.deepcopy(MODEL)
    optimizers = [torch.optim.Adam(model[index].parameters(), 0.1) for index in (0, 2)]
    given = torch.compile(model, backend="eager") if compiled else model
    train(
        given, *optimizers, steps=3, after=lambda _: optimizers[1].step(), checkpoint_dir=tmp_path
    )

    plain = copy.deepcopy(MODEL)
    optimizer = torch.optim.Adam(plain[2].parameters())
    assert muster.torch.load(tmp_path, plain, optimizer) == 3
    assert_close(plain.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(optimizer.state_dict()["state"], optimizers[1].state_dict()["state"])
    with pytest.raises(muster.FailureError, match="has no SGD; it has Adam, Adam', model"):
        muster.torch.load(tmp_path, plain, torch.optim.SGD(plain.parameters()))
    with pytest.raises(muster.FailureError, match=r"size mismatch for 0\.weight"):
        muster.torch.load(tmp_path, nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)))


@pytest.mark.parametrize("kind", ["unaligned", "read-only", "shared", "expanded"])
@pytest.mark.forks
def test_weights_that_are_not_torchs_own_memory_are_healed(tmp_path, kind):
    file = tmp_path / "weights"
    file.write_bytes(bytes(49))

    def program(rank, place, die):
        model = copy.deepcopy(MODEL)
        model[0].weight.requires_grad_(kind in ("unaligned", "shared"))
        if rank == 1 and kind == "expanded":
            model[0].weight.data = torch.zeros(1).expand(3, 4)
        elif rank == 1:
            mode = {"unaligned": "c", "read-only": "r", "shared": "r+"}[kind]
            mapped = np.memmap(file, "f4", mode, offset=int(kind == "unaligned"), shape=(3, 4))
            model[0].weight.data = torch.from_numpy(mapped)
        train(model, torch.optim.Adam(model.parameters()), steps=2, hash_interval=1, **place)
        return model[0].weight.tolist()

    first, second = on_processes(2, program)
    assert (first, file.read_bytes()) == (second, bytes(49))


def everything(folder, steps):
    """One of all that the record of format 2 has."""
    torch.manual_seed(3)
    model = nn.Sequential(nn.Embedding(60, 2, sparse=True), nn.Linear(2, 1))
    for each in model.parameters():
        each.data.copy_(torch.linspace(-1, 1, each.numel()).view(each.shape))
    model[1].bias.requires_grad_(False)
    model.register_buffer("scale", torch.ones(2).to(torch.float8_e4m3fn))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    loader = DataLoader(range(60), batch_sampler=Sampler(range(60), 2, 2))
    stream = Stream(
        lambda shard, shards: list(torch.arange(60)[shard::shards].split(2)), 2, shuffle=4
    )
    seen = []
    with Replica(model, optimizer, scheduler, checkpoint_dir=folder) as replica:
        for step in replica.steps(steps):
            for rows in step.batches(stream if step.number % 2 else loader):
                step.data_state["sum"] = step.data_state.get("sum", 0) + rows.sum()
                seen.append((rows.tolist(), int(step.data_state["sum"]), torch.rand(1).item()))
                model(rows).square().mean().backward()
            if step.commit():
                optimizer.step()
                scheduler.step()
    return seen, dict(model.named_parameters())


def test_a_checkpoint_of_format_2_opens(tmp_path):
    """Its files must never change: users have checkpoints like it."""
    seen, weights = everything(shutil.copytree(FIXTURES / "format-2", tmp_path / "copy"), 9)
    all_seen, expected = everything(None, 9)
    assert seen == all_seen[10:]
    assert_close(weights, expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_samplers_of_equal_length_each_have_their_own_position_and_order(tmp_path, shuffle):
    def run(steps):
        sets = [list(range(16)), list(range(100, 116))]
        loaders = [DataLoader(s, batch_sampler=Sampler(s, 2, 2, shuffle=shuffle)) for s in sets]
        seen = []
        with Replica(nn.Linear(1, 1), checkpoint_dir=tmp_path) as replica:
            for step in replica.steps(steps):
                seen += torch.cat(list(step.batches(loaders[step.number % 2]))).tolist()
                step.commit()
        return seen

    seen = run(3) + run(8)
    first, second = [each for each in seen if each < 100], [e - 100 for e in seen if e >= 100]
    assert sorted(first) == sorted(second) == list(range(16))
    assert (first != second) == shuffle
