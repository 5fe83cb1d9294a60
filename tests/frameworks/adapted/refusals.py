"""What could not survive a death is refused at the start, by name."""

import functools
import itertools

import accelerate
import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import jobs
import programs
from jobs import Kill


def refusal(program, folder, kills=()):
    with pytest.raises(AssertionError) as failure:
        jobs.run(program, folder, 2, kills=kills, replace="never")
    return str(failure.value)


def _prepared(model=None, **settings):
    from muster.accelerate import Accelerator

    accelerator = Accelerator(cpu=True, **settings)
    model = model or nn.Linear(6, 1)
    parts = model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(programs.images(32), 4)
    return accelerator, *accelerator.prepare(*parts)


def _loop(*_, epochs=True, count=lambda each: each, passes=1, steps=True, **settings):
    accelerator, model, optimizer, loader = _prepared(**settings)
    for _ in accelerator.epochs(1) if epochs else range(1):
        for _ in count(loader):
            for _ in range(passes):
                accelerator.backward(model(torch.ones(2, 6)).sum())
            if steps:
                optimizer.step()
                optimizer.zero_grad()


def _two_loaders(*_):
    accelerator, model, _, loader = _prepared()
    other = accelerator.prepare(DataLoader(programs.images(32), 4))
    for _ in accelerator.epochs(1):
        for first, second in zip(loader, other, strict=True):
            accelerator.backward(model(first[0] + second[0]).sum())


def _own_group(*_):
    torch.distributed.init_process_group("gloo")
    _prepared()


def _second_group(*_):
    _prepared()
    torch.distributed.new_group(backend="gloo")


def _manual(folder, _):
    import muster.lightning  # noqa: F401

    module = programs.Classifier()
    module.automatic_optimization = False
    trainer = lightning.Trainer(strategy="muster", logger=False, default_root_dir=folder)
    trainer.fit(module, programs.Data("noisy"))


REFUSED = {
    "DeepSpeed": functools.partial(_loop, deepspeed_plugin=object()),
    "FSDP": functools.partial(programs.trainer, fsdp=True),
    "auto_find_batch_size": functools.partial(programs.trainer, auto_find_batch_size=True),
    "manual optimization": _manual,
    "SyncBatchNorm": functools.partial(_loop, model=nn.SyncBatchNorm(6)),
    "accelerator.epochs(count)": functools.partial(_loop, epochs=False),
    "accelerator.enumerate(loader)": functools.partial(_loop, count=enumerate),
    "islice(loader)": functools.partial(_loop, count=lambda each: itertools.islice(each, 3)),
    "zip(loader)": functools.partial(_loop, count=lambda each: zip(range(3), each, strict=False)),
    "two backward passes": functools.partial(_loop, passes=2),
    "keeps gradients": functools.partial(_loop, steps=False),
    "two loaders": _two_loaders,
    "use_stateful_dataloader": functools.partial(
        _loop, dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    ),
    "Remove init_process_group()": _own_group,
    "a process group of another backend": _second_group,
}


@pytest.mark.parametrize("name", REFUSED)
def test_by_name(name, tmp_path):
    errors = [line for line in refusal(REFUSED[name], tmp_path).splitlines() if "Error: " in line]
    assert name in errors[0]


def test_a_host_does_not_train_on_its_own_data_in_place_of_a_lost_ranks(tmp_path):
    def program(folder, _):
        import muster.lightning  # noqa: F401

        trainer = lightning.Trainer(
            strategy="muster", logger=False, default_root_dir=folder, use_distributed_sampler=False
        )
        own = Subset(programs.images(64), range(trainer.global_rank, 64, 2))
        trainer.fit(programs.Classifier(), DataLoader(own, 4))

    output = refusal(program, tmp_path, [Kill(1, 3, "before the end of a step's")])
    assert "cannot read the data of rank 1" in output
