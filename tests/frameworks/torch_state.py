"""Checks of what `muster.torch.Replica` heals and checkpoints, which test_torch.py runs."""

import contextlib
import copy
import functools
import pickle
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import muster.torch
from muster.torch import Replica, Sampler
from threads import on_ranks

torch.manual_seed(0)
DATA = torch.randn(7, 6, 4)
FIXTURE = Path(__file__).with_name("checkpoints") / "format-1"


class Training:
    """One of everything that has a state."""

    def __init__(self, shift=0.0):
        self.model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        for index, each in enumerate(self.model.parameters()):
            each.data.copy_(torch.linspace(-1, index + shift, each.numel()).view(each.shape))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6])
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.objects = self.model, self.optimizer, self.scheduler, self.scaler

    def compute(self, step):
        for index in step.micro_batches(2):
            loss = self.model(DATA[(step.number + index) % 7]).square().mean()
            overflows = (step.number, index) == (4, 1)
            self.scaler.scale(loss * torch.inf if overflows else loss).backward()

    def finish(self, step):
        if step.commit():
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()

    def run(self, steps, **options):
        numbers = []
        with Replica(*self.objects, **options) as replica:
            for step in replica.steps(steps):
                numbers.append(step.number)
                self.compute(step)
                self.finish(step)
        return numbers

    def state(self):
        tensors = [self.model.state_dict(), self.optimizer.state_dict()["state"]]
        rest = [
            self.optimizer.param_groups[0]["lr"],
            self.scheduler.state_dict(),
            self.scaler.state_dict(),
        ]
        return repr([[each.tolist() for each in torch.utils._pytree.tree_leaves(tensors)], rest])


@pytest.mark.parametrize("backend", ["muster", "gloo"])
def test_a_restarted_member_gets_everything_and_no_pickle(backend, monkeypatch):
    for name in ("load", "loads", "dump", "dumps"):
        monkeypatch.setattr(pickle, name, None)

    def live(training, place, dies):
        with (
            contextlib.suppress(MemoryError),
            Replica(*training.objects, backend=backend, hash_interval=1, **place) as replica,
        ):
            for step in replica.steps(10**6):
                training.compute(step)
                if dies and step.number == 5:
                    raise MemoryError
                training.finish(step)
                if step.number > 8 and step.members == 3 and step.committed:
                    all_committed.wait()
                    return training.state()
        return live(Training(shift=9), place, dies=False)

    def program(rank, place):
        return live(Training(shift=rank), place, dies=rank == 1)

    all_committed = threading.Barrier(3, timeout=100)
    # The third member's share is empty while all are there.
    states = on_ranks(3, program)
    assert len(set(states)) == 1
    assert "nan" not in states[0]


def test_buffers_are_put_back_when_a_step_comes_again():
    undisturbed, vetoed = Training(), Training()
    undisturbed.run(3)
    vetoes = [1, 2]
    with Replica(*vetoed.objects) as replica:
        for step in replica.steps(3):
            vetoed.compute(step)
            if vetoes[:1] == [step.number]:
                step.veto(str(vetoes.pop(0)))
            else:
                vetoed.finish(step)
    assert vetoed.state() == undisturbed.state()
    assert vetoed.model[1].num_batches_tracked == 6


def test_a_checkpoint_resumes_to_the_same_bits_and_is_safetensors(tmp_path):
    undisturbed, resumed, first = Training(), Training(shift=1), Training()
    undisturbed.run(9)
    first.run(5, checkpoint_dir=tmp_path)
    (path,) = tmp_path.glob("*/state.safetensors")
    tensors = safetensors.torch.load_file(path)
    for name, tensor in first.model.state_dict().items():
        assert torch.equal(tensors[f"saved/model/{name}"].view(tensor.shape), tensor)
    assert resumed.run(9, checkpoint_dir=tmp_path) == [5, 6, 7, 8]
    assert resumed.state() == undisturbed.state()


@pytest.mark.parametrize(
    ("form", "make"),
    [
        ({"memory_format": torch.channels_last}, functools.partial(torch.optim.AdamW, fused=True)),
        ({"dtype": torch.bfloat16}, torch.optim.NAdam),
    ],
)
def test_layouts_types_and_what_is_frozen_come_back(tmp_path, form, make):
    first = nn.Sequential(nn.Conv2d(6, 3, 2), nn.Conv2d(3, 1, 1)).to(**form)
    first[1].requires_grad_(False)

    def train(steps, folder):
        model = copy.deepcopy(first)
        optimizer = make(model.parameters(), 0.1)
        with Replica(model, optimizer, checkpoint_dir=folder) as replica:
            for step in replica.steps(steps):
                images = DATA[step.number].view(1, 6, 2, 2).to(model[0].weight.dtype)
                model(images).square().sum().backward()
                if step.commit():
                    optimizer.step()
                    if step.number == 1:
                        model.requires_grad_(True)
        return model.state_dict(), optimizer.state_dict()["state"]

    train(3, tmp_path)
    assert_close(train(7, tmp_path), train(7, None), atol=0, rtol=0, check_stride=True)


def test_an_optimizers_tensors_stay_where_they_are(tmp_path):
    """A CUDA graph holds their addresses. These moments are strided, so they arrive as copies."""

    def train(scale):
        model = nn.Conv2d(6, 3, 2).to(memory_format=torch.channels_last)
        groups = [{"params": [each]} for each in model.parameters()]
        optimizer = torch.optim.AdamW(groups, torch.tensor(0.1), fused=True)
        model(DATA[0].view(1, 6, 2, 2) * scale).sum().backward()
        optimizer.step()

        def tensors():
            moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
            return moments + [group["lr"] for group in optimizer.param_groups]

        before = tensors()
        with Replica(model, optimizer, checkpoint_dir=tmp_path) as replica:
            for step in replica.steps(1):
                step.commit()
        assert list(map(id, tensors())) == list(map(id, before))
        return before

    assert_close(train(0.1), train(0.2), atol=0, rtol=0)


def test_the_buffers_of_a_module_that_is_not_optimized_stay_equal():
    def program(rank, place):
        student, teacher = Training().model, Training().model
        with Replica(student, teacher, hash_interval=1, **place) as replica:
            for step in replica.steps(3):
                for index in step.micro_batches(2):
                    target = teacher(DATA[index]).detach()
                    (student(DATA[index]) - target).square().mean().backward()
                assert step.commit()
        return dict(teacher.named_buffers())

    first, second = on_ranks(2, program)
    assert_close(first, second, atol=0, rtol=0)
    assert first["1.num_batches_tracked"] == 3


def test_unusual_types_and_an_optimizers_own_entries_come_back(tmp_path):
    def train(steps, fill):
        model = nn.Linear(1, 1)
        for index, dtype in enumerate([torch.float8_e4m3fn, torch.complex128, torch.complex64]):
            value = fill * 1j if dtype.is_complex else float(fill)
            model.register_buffer(f"odd{index}", torch.full((index, 3), value).to(dtype))
        model.register_buffer("byte", torch.tensor(float(fill)).to(torch.float8_e5m2))
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state["k"] = torch.tensor([fill])
        with Replica(model, optimizer, checkpoint_dir=tmp_path) as replica:
            for step in replica.steps(steps):
                step.commit()
        return [each.tolist() for each in (*model.buffers(), optimizer.state["k"])]

    assert train(1, fill=2) == train(2, fill=4)


def test_a_buffer_that_changes_its_shape_is_named():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].register_buffer("seen", torch.empty(0))
    with Replica(model) as replica, pytest.raises(muster.FailureError, match=r"'0\.seen' changed"):
        for step in replica.steps(1):
            model[0].seen = torch.ones(2)
            step.commit()


def test_a_checkpoint_of_format_1_opens(tmp_path):
    """Its files must never change: users have checkpoints like it."""
    undisturbed, resumed = Training(), Training(shift=1)
    undisturbed.run(9)
    assert resumed.run(9, checkpoint_dir=shutil.copytree(FIXTURE, tmp_path / "copy")) == [
        5,
        6,
        7,
        8,
    ]
    # The first layer's bias has a gradient of pure rounding, which depends on the processor.
    assert_close(
        resumed.model[2].state_dict(), undisturbed.model[2].state_dict(), atol=1e-3, rtol=0
    )
    assert resumed.scaler.state_dict() == undisturbed.scaler.state_dict()
    assert resumed.scheduler.state_dict() == undisturbed.scheduler.state_dict()


def test_a_checkpoint_of_format_1_loads_with_no_job_and_keeps_its_order_of_data(tmp_path):
    undisturbed, loaded = Training(), Training(shift=1)
    undisturbed.run(5)
    assert muster.torch.load(FIXTURE, *loaded.objects) == 5
    assert_close(
        loaded.optimizer.state[loaded.model[2].weight],
        undisturbed.optimizer.state[undisturbed.model[2].weight],
        atol=1e-3,
        rtol=0,
    )

    torch.manual_seed(1)
    loader = DataLoader(range(50), batch_sampler=Sampler(range(50), 4, 1))
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    for step in Replica(*loaded.objects, checkpoint_dir=folder).steps(6):
        (batch,) = step.batches(loader)
        step.commit()
    assert batch.tolist() == Sampler(range(50), 4, 1, seed=0).samples(5, 0)


def test_a_checkpoint_of_other_objects_is_refused(tmp_path):
    training = Training()
    training.run(1, checkpoint_dir=tmp_path)
    for objects, message in [
        (
            training.objects[:2],
            "has Adam, MultiStepLR, model, and the job's has Adam, GradScaler, MultiStepLR",
        ),
        (
            (training.model.append(nn.Linear(1, 1)), *training.objects[1:]),
            "only this one has '3.bias'",
        ),
    ]:
        with (
            Replica(*objects, checkpoint_dir=tmp_path) as replica,
            pytest.raises(muster.FailureError, match=message),
        ):
            next(replica.steps(2))
