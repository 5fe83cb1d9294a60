"""Checks of the rest of a loop: randomness, evaluation and several optimizers."""

import contextlib
import copy
import gc
import math
import os
import random
import re
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import muster.torch
from muster.torch import Replica, Sampler
from processes import on_processes

torch.manual_seed(0)
DATA = torch.randn(64, 4)
MODEL = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1))


def draws():
    return [torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()]


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor(draws(), dtype=torch.float64)


class Values:
    def __init__(self, **values):
        self.load_state_dict(values)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.forks
def test_every_draw_is_new_and_depends_on_no_worker_and_no_death():
    def run(members, workers, kills):
        def program(rank, place, die):
            torch.manual_seed(rank)
            log = Values(draws=[])
            sampler = Sampler(Augmented(), 2, 3)
            loader = DataLoader(Augmented(), batch_sampler=sampler, num_workers=workers)
            with Replica(nn.Linear(1, 1), log, hash_interval=1, **place) as replica:
                for step in replica.steps(6):
                    before, own = draws(), []
                    for batch in step.batches(loader):
                        own += [*batch.flatten().tolist(), *draws()]
                        die(step.number, (rank, step.number) in kills)
                    parts = step.allgather_bytes(np.array(own).tobytes())
                    if step.commit():
                        log.draws += np.frombuffer(b"".join(parts)).tolist() + draws()
                        log.draws += before if step.number else []
            return log.draws

        return on_processes(members, program, deaths=len(kills))[0]

    alone = run(1, 0, [])
    assert len(set(alone)) == len(alone) == 6 * 30 + 15
    assert run(3, 2, [(0, 2), (1, 4)]) == alone


def test_exact_mode_refuses_a_loader_that_it_cannot_seed():
    class Unseeded(Augmented):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    loader = DataLoader(Unseeded(), batch_sampler=Sampler(Unseeded(), 2, 2))
    with (
        Replica(nn.Linear(1, 1), exact=True) as replica,
        pytest.raises(muster.FailureError, match="the same whenever it is loaded"),
    ):
        for step in replica.steps(1):
            list(step.batches(loader))


def test_exact_mode_refuses_buffers_that_change_outside_a_loop():
    model = copy.deepcopy(MODEL)
    with (
        Replica(model, exact=True) as replica,
        pytest.raises(muster.FailureError, match=r"'1\.running_mean' changes"),
    ):
        for step in replica.steps(1):
            model(DATA).sum().backward()
            step.commit()


@pytest.mark.forks
def test_exact_mode_computes_on_one_thread_unless_the_environment_asks_for_more(monkeypatch):
    def program(rank, place, die):
        torch.set_num_threads(2)
        for step in Replica(nn.Linear(1, 1), exact=True).steps(1):
            inside = torch.get_num_threads()
            step.commit()
        return inside, torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert on_processes(1, program) == [(1, 2)]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert on_processes(1, program) == [(2, 2)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.forks
def test_evaluation_early_stopping_and_saving_are_those_of_an_undisturbed_run(tmp_path, workers):
    def run(members, kills, name):
        def log(line):
            with (tmp_path / name).open("a") as file:
                print(line, file=file)

        def program(rank, place, die):
            def at(moment):
                die(moment, kills.get(moment) == (rank, step.number))

            def loss_of(rows):
                at("evaluation")
                assert not (model.training or torch.is_grad_enabled())
                return model(rows).square().sum()

            def save():
                at("save")
                log(f"saved {model[0].weight.sum()}")

            model, best = copy.deepcopy(MODEL), Values(loss=math.inf, misses=0)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            loader = DataLoader(DATA, batch_sampler=Sampler(DATA, 4, 4))
            validation = DataLoader(DATA[:23], 4, shuffle=True, num_workers=workers)
            options = {"exact": True, "seed": 1, "hash_interval": 1, **place}
            with Replica(model, optimizer, plateau, best, **options) as replica:
                for step in replica.steps(1000):
                    if step.starts_epoch:
                        loss = sum(step.evaluate(loss_of, validation)).item() + 9 * (step.epoch > 2)
                        plateau.step(loss)
                        best.misses = 0 if loss < best.loss else best.misses + 1
                        best.loss = min(best.loss, loss)
                        step.once(log, f"epoch {step.epoch} at {step.number}: {loss}")
                        if best.misses == 0:
                            step.once(save)
                        if best.misses == 3:
                            break
                    assert model.training
                    for rows in step.batches(loader):
                        at("training")
                        model(rows).square().mean().backward()
                    if step.commit():
                        optimizer.step()
            return vars(best), optimizer.param_groups[0]["lr"], model[0].weight.tolist()

        results = on_processes(members, program, len(kills))
        return results[-1], (tmp_path / name).read_text()

    calm = run(1, {}, "calm")
    assert re.findall(r"epoch (\d) at (\d+)", calm[1]) == [(f"{n}", f"{4 * n}") for n in range(6)]
    assert run(3, {"evaluation": (1, 4), "save": (0, 8), "training": (2, 12)}, "killed") == calm


@pytest.mark.forks
def test_a_validation_loader_that_is_split_by_rank_is_refused():
    def program(rank, place, die):
        loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, rank))
        with (
            Replica(nn.Linear(1, 1), **place) as replica,
            pytest.raises(muster.FailureError) as error,
        ):
            for step in replica.steps(1):
                step.evaluate(len, loader)
        return "no DistributedSampler" in str(error.value)

    assert all(on_processes(2, program))


class Gan:
    def __init__(self):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.nets = nn.ModuleDict({"g": nn.Linear(4, 4), "d": critic})
        self.optimizers = {k: torch.optim.Adam(v.parameters(), 0.01) for k, v in self.nets.items()}
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["d"], 0.9)

    def step(self, batches, scale, toggles, commit=lambda: True):
        nets = self.nets
        for phase in "ddg":
            nets.d.requires_grad_(phase == "d" or not toggles)
            nets[phase].zero_grad()
            for real in batches():
                fake = nets.g(real.cos())
                if phase == "d":
                    loss = softplus(-nets.d(real)) + softplus(nets.d(fake.detach()))
                else:
                    loss = softplus(-nets.d(fake))
                (loss.mean() * scale).backward()
            if phase == "d":
                self.optimizers["d"].step()
                self.scheduler.step()
                nets.d[0].weight.data.clamp_(-0.4, 0.4)
        if commit():
            self.optimizers["g"].step()


@pytest.mark.parametrize("toggles", [False, True])
@pytest.mark.forks
def test_a_gan_trains_as_in_a_plain_loop_although_members_die_between_its_updates(toggles):
    sampler, plain = Sampler(DATA, 4, 3, seed=0), Gan()
    for number in range(8):
        plain.step(lambda n=number: (DATA[sampler.samples(n, i)] for i in range(3)), 1 / 3, toggles)

    def program(rank, place, die):
        gan, loader = Gan(), DataLoader(DATA, batch_sampler=sampler)

        def batches():
            loops.append(None)
            die(step.number, (rank, step.number, len(loops)) in [(0, 0, 3), (1, 4, 2)])
            return step.batches(loader)

        with Replica(gan.nets, hash_interval=1, **place) as replica:
            for step in replica.steps(8):
                loops = []
                gan.step(batches, 1, toggles, step.commit)
        return gan.nets.state_dict()

    results = on_processes(2, program, deaths=2)
    assert_close(results, [plain.nets.state_dict()] * 2)


def test_gradients_that_no_optimizer_has_used_add_up_over_a_steps_loops():
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizers = [torch.optim.SGD([each], 1) for each in model]
    for step in Replica(model, *optimizers).steps(1):
        for factor in (1, 10):
            for _ in step.micro_batches(2):
                (factor * (model[0] + model[1])).backward()
            optimizers[0].step()
        if step.commit():
            optimizers[1].step()
    assert [each.item() for each in model] == [-11, -11]


def test_a_checkpoint_in_the_middle_of_a_step_has_none_of_its_updates(tmp_path):
    gan, undisturbed, loaded = Gan(), Gan(), Gan()
    for each, folder, total in ((undisturbed, None, 1), (gan, tmp_path, 2)):
        with Replica(each.nets, checkpoint_dir=folder) as replica:
            for step in replica.steps(total):
                commit = (lambda r=replica: r.leave() and False) if step.number else step.commit
                each.step(lambda s=step: (DATA for _ in s.micro_batches(1)), 1, False, commit)
    assert muster.torch.load(tmp_path, loaded.nets, loaded.optimizers["d"]) == 1
    assert_close(loaded.nets.state_dict(), undisturbed.nets.state_dict(), atol=0, rtol=0)
    assert_close(*(each.optimizers["d"].state_dict()["state"] for each in (loaded, undisturbed)))


def test_a_scaler_may_unscale_in_a_step_that_is_redone():
    model, scaler, vetoes = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu"), ["once"]
    optimizer = torch.optim.SGD(model.parameters())
    for step in Replica(model, optimizer, scaler).steps(1):
        scaler.scale(model.weight.sum()).backward()
        step.reduce()
        scaler.unscale_(optimizer)
        if vetoes:
            step.veto(vetoes.pop())
        else:
            step.commit()
    assert model.weight.grad.item() == 1


def test_two_loaders_may_be_zipped():
    loaders = [
        DataLoader(range(n), batch_sampler=Sampler(range(n), 2, 2, shuffle=False)) for n in (8, 6)
    ]
    seen = []
    for step in Replica(nn.Linear(1, 1)).steps(2):
        seen += [
            (a.tolist(), b.tolist()) for a, b in zip(*map(step.batches, loaders), strict=False)
        ]
        step.commit()
    assert seen == [([0, 1], [0, 1]), ([2, 3], [2, 3]), ([4, 5], [4, 5]), ([6, 7], [0, 1])]


@pytest.mark.forks
@pytest.mark.parametrize("fault", ["kill", "signal", "error"])
def test_a_moving_average_that_is_swapped_in_for_an_evaluation_is_never_the_state(tmp_path, fault):
    def run(members, fault, folder):
        def program(rank, place, die):
            def loss_of(rows):
                if (rank, step.number, fault) == (0, 3, "signal"):
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(1)  # Long enough for a save in the middle of the step.
                if (step.number, fault) == (3, "error"):
                    raise MemoryError
                die("evaluation", (rank, step.number, fault) == (1, 3, "kill"))
                return model(rows).sum().item()

            def swap():
                for a, b in zip(model.parameters(), average.module.parameters(), strict=True):
                    a.data, b.data = b.data.clone(), a.data.clone()

            model, log = copy.deepcopy(MODEL), Values(losses=[])
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            average = torch.optim.swa_utils.AveragedModel(model)
            options = {"exact": True, "seed": 1, "checkpoint_dir": folder, "checkpoint_every": 2}
            with (
                contextlib.suppress(MemoryError),
                Replica(model, optimizer, average, log, **options, **place) as replica,
            ):
                for step in replica.steps(5):
                    swap()
                    log.losses = [*log.losses, step.evaluate(loss_of, DATA.split(32))]
                    swap()
                    for index in step.micro_batches(2):
                        model(DATA[index::2]).square().mean().backward()
                    if step.commit():
                        optimizer.step()
                        average.update_parameters(model)
            return log.losses, model[0].weight.tolist()

        return on_processes(members, program, deaths=int(fault == "kill"))[0]

    result = run(1 + (fault == "kill"), fault, tmp_path)
    assert (result if fault == "kill" else run(1, None, tmp_path)) == run(1, None, None)


@pytest.mark.forks
def test_modes_rates_and_schedulers_that_a_loop_changes_survive_a_death():
    def run(members, kills):
        def program(rank, place, die):
            model = copy.deepcopy(MODEL)
            model.register_buffer("scale", torch.ones(()), persistent=False)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            with Replica(model, optimizer, scheduler, exact=True, seed=1, **place) as replica:
                for step in replica.steps(7):
                    optimizer.param_groups[0]["lr"] *= 0.8
                    for index in step.micro_batches(2):
                        (model(DATA[index::2]) * model.scale).square().mean().backward()
                        die(step.number, (rank, step.number) in kills)
                    if step.commit():
                        optimizer.step()
                        model.scale *= 0.9
                        if step.number == 1:
                            model[1].eval()
                            model[2].p = 0.5
                    scheduler.step()
            return model.state_dict()

        return on_processes(members, program, deaths=len(kills))[0]

    assert_close(run(2, [(1, 3), (0, 5)]), run(1, []), atol=0, rtol=0)


def test_new_workers_see_what_the_script_sets_in_its_data_set_for_each_epoch():
    data, seen = [0] * 4, []
    loader = DataLoader(data, batch_sampler=Sampler(data, 2, 1), num_workers=1)
    for step in Replica(nn.Linear(1, 1)).steps(6):
        data[:] = [step.epoch] * 4
        seen += [each[0].item() for each in step.batches(loader)]
        step.commit()
    assert seen == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("given", [False, True])
def test_a_module_that_a_step_changes_outside_the_replica_is_named(caplog, given):
    gc.collect()
    model, teacher = nn.Linear(4, 1), nn.ParameterList(torch.zeros(7) for _ in range(500))
    for step in Replica(model, *[teacher] * given).steps(1):
        if step.commit():
            for each in teacher:
                each.data += 1
    assert ("a parameter of shape [7] that is not part" in caplog.text) != given


OTHER = nn.Linear(1, 1)
STRAY = torch.optim.SGD(OTHER.parameters())


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda model, _: torch.optim.Adam(model.parameters()).step(), "Adam steps that is not"),
        (lambda *_: STRAY.step(), "SGD steps that is not"),
        (
            lambda _, o: (s := torch.amp.GradScaler("cpu"), s.scale(torch.ones(())), s.step(o)),
            "GradScaler is in use",
        ),
        (
            lambda _, o: (o.step(), s := torch.optim.lr_scheduler.StepLR(o, 1), o.step(), s),
            "StepLR is in use",
        ),
        (lambda *_: torch.optim.SGD([nn.Parameter(torch.ones(1))]).step(), None),
    ],
)
def test_what_steps_but_cannot_be_healed_is_refused(update, message):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    error = None
    with Replica(model, optimizer) as replica:
        for step in replica.steps(1):
            model(DATA).sum().backward()
            step.commit()
            try:
                update(model, optimizer)
            except muster.FailureError as raised:
                error = str(raised)
    assert message in error if message else error is None


@pytest.mark.parametrize("training", [False, True])
def test_a_sync_batch_norm_is_refused_if_it_takes_statistics(training):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(MODEL)).train(training)
    with Replica(model) as replica:
        step = next(steps := replica.steps(1))
        model(DATA).sum().backward()
        if training:
            with pytest.raises(muster.FailureError, match="'1' is a SyncBatchNorm"):
                step.commit()
        else:
            assert step.commit() and not list(steps._by_hand)


@pytest.mark.forks
def test_a_process_group_or_a_wrapper_that_is_left_over_is_refused(tmp_path):
    def program(rank, place, die):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        wrapped = nn.Sequential(nn.parallel.DistributedDataParallel(nn.Linear(1, 1)))
        with pytest.raises(muster.InvalidArgumentError, match="takes the place of DDP"):
            Replica(wrapped, **place)
        with pytest.raises(muster.FailureError, match=r"Remove init_process_group\(\)"):
            Replica(nn.Linear(1, 1), **place)
        os.environ["MUSTER_RESTARTS"] = "all"
        return all(step.commit() for step in Replica(nn.Linear(1, 1), **place).steps(2))

    assert all(on_processes(2, program))


def test_a_loaders_length_is_the_steps_of_an_epoch(monkeypatch):
    loader = StatefulDataLoader(range(50), batch_sampler=Sampler(range(50), 4, 3), num_workers=1)
    epochs = []
    for step in Replica(nn.Linear(1, 1)).steps(2 * len(loader) + 1):
        epochs.append((step.epoch, step.starts_epoch))
        list(step.batches(loader))
        step.commit()
    assert [epoch for epoch, _ in epochs] == [0] * 5 + [1] * 4 + [2] * 2
    assert [number for number, (_, starts) in enumerate(epochs) if starts] == [0, 5, 9]
    monkeypatch.setenv("MUSTER_RANKS_PER_REPLICA", "2")
    assert (len(loader), len(Sampler(range(50), 4, 3))) == (5, 3)  # The first knows its ranks.
