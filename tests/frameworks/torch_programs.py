"""Draws programs and failures from seeds, and compares each job with a plain loop.

PROGRAM_SEEDS names other seeds, as in "100-500".
"""

import dataclasses
import functools
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from muster.torch import Replica, Sampler, Stream
from processes import on_processes

SEEDS = range(*map(int, os.environ.get("PROGRAM_SEEDS", "0-12").split("-")))
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.003, eps=1e-3, centered=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.03, eps=1e-3),
}
SCHEDULERS = {
    "none": None,
    "cosine": functools.partial(lr_scheduler.CosineAnnealingLR, T_max=30),
    "warm-up": functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: min(1, (n + 1) / 5)),
}
LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "frozen": lambda: nn.Linear(6, 6).requires_grad_(False),
    "tanh": nn.Tanh,
    "layer norm": lambda: nn.LayerNorm(6, eps=0.1),
    "batch norm": lambda: nn.BatchNorm1d(6, eps=0.1),
    "dropout": lambda: nn.Dropout(0.2),
}


@dataclasses.dataclass
class Program:
    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.layers = draw.choices(list(LAYERS), k=draw.randint(1, 4))
        self.sparse, self.tied, self.augments, self.clips = (draw.random() < 0.3 for _ in range(4))
        self.dtype = draw.choice([torch.float32, torch.float32, torch.float64])
        self.optimizer, self.scheduler = (
            draw.choice(list(OPTIMIZERS)),
            draw.choice(list(SCHEDULERS)),
        )
        self.gives_all, self.exact, self.weighs = (draw.random() < 0.5 for _ in range(3))
        self.loader = draw.choice(["sampler", "stream", "shards"])
        self.loader_workers = draw.choice([0, 0, 1])
        self.batch_size, self.micro_batches = draw.randint(2, 4), draw.randint(1, 5)
        self.epoch_steps, self.epochs = draw.randint(3, 6), draw.randint(1, 3)
        self.size = self.epoch_steps * self.micro_batches * self.batch_size
        self.total = self.epoch_steps * self.epochs
        # The job stops at some step, and resumes with another number of workers.
        self.runs = [
            (draw.randint(1, 4), draw.randrange(1, self.total)),
            (draw.randint(1, 4), self.total),
        ]
        moments = ["start", "backward", "mean", "commit", "update"]
        self.kills = {
            (draw.randrange(workers), number, draw.choice(moments))
            for (workers, end), first in zip(self.runs, [0, self.runs[0][1]], strict=True)
            for number in draw.sample(range(first, end), min(end - first, 2) * (workers > 1))
        }

    def build(self, reverse=False):
        torch.manual_seed(self.seed)
        parts = {"table": nn.Embedding(self.size, 6, sparse=self.sparse)}
        parts |= {f"layer{i}": LAYERS[name]() for i, name in enumerate(self.layers)}
        parts |= {"head": nn.Linear(6, 6), "again": nn.Linear(6, 6), "rare": nn.Linear(6, 6)}
        if self.tied:
            parts["again"].weight = parts["head"].weight
        model = nn.ModuleDict(list(parts.items())[:: -1 if reverse else 1]).to(self.dtype)
        dense = [p for name, p in model.named_parameters() if not (self.sparse and "table" in name)]
        optimizers = [OPTIMIZERS[self.optimizer](dense)]
        if self.sparse:
            optimizers.append(torch.optim.SparseAdam(model.table.parameters(), 0.01, eps=1e-3))
        make = SCHEDULERS[self.scheduler]
        return model, optimizers + ([make(optimizers[0])] if make else [])

    def loss(self, model, batch):
        ids, noise = batch
        values = model.table(ids) + noise[:, None].to(self.dtype)
        for index in range(len(self.layers)):
            values = model[f"layer{index}"](values)
        if ids[0] % 4 == 0:
            values = model.rare(values)
        loss = (model.again(model.head(values).tanh()) - ids[:, None].cos()).square().mean()
        return loss, 1 + int(ids[0]) % 3 * self.weighs

    def update(self, model, steppers):
        if self.clips:
            nn.utils.clip_grad_value_(model.head.parameters(), 0.01)
        for each in steppers:
            each.step()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, self.augments * (torch.rand(1).item() + np.random.rand() + random.random())

    def source(self):
        def loader(shard=0, shards=1):
            samples = Samples(self, range(shard, self.size, shards))
            return DataLoader(samples, self.batch_size, num_workers=self.loader_workers)

        if self.loader == "sampler":
            sampler = Sampler(self, self.batch_size, self.micro_batches)
            return DataLoader(self, batch_sampler=sampler, num_workers=self.loader_workers)
        return Stream(loader if self.loader == "shards" else loader(), self.micro_batches)

    def plain_batches(self, number):
        count, size, within = self.micro_batches, self.batch_size, number % self.epoch_steps
        for index in range(count):
            if self.loader == "sampler":
                ids = Sampler(self, size, count, seed=self.seed).samples(number, index)
            elif self.loader == "shards":
                ids = range(index, self.size, count)[within * size :][:size]
            else:
                ids = range(self.size)[(within * count + index) * size :][:size]
            yield torch.tensor(ids), torch.zeros(size)

    def plain(self):
        model, steppers = self.build()
        for number in range(self.total):
            model.zero_grad()
            terms = [self.loss(model, batch) for batch in self.plain_batches(number)]
            (sum(loss * weight for loss, weight in terms) / sum(w for _, w in terms)).backward()
            self.update(model, steppers)
        return dict(model.named_parameters(remove_duplicate=False))

    def job(self, workers, total, kills, folder):
        def worker(rank, place, die):
            def at(moment):
                die(step.number, (step.member_index, step.number, moment) in kills)

            model, steppers = self.build(reverse=rank % 2)
            seen, source = Seen(self.epochs, self.size), self.source()
            options = {"exact": self.exact, "checkpoint_dir": folder, "hash_interval": 1, **place}
            with Replica(model, seen, *steppers * self.gives_all, **options) as replica:
                for step in replica.steps(total):
                    at("start")
                    counts = torch.zeros(self.size, dtype=torch.int64)
                    for batch in step.batches(source):
                        step.backward(*self.loss(model, batch))
                        counts += batch[0].bincount(minlength=self.size)
                        at("backward")
                    at("backward")  # Its share may be empty.
                    at("mean")
                    step.allreduce(counts)
                    committed = step.commit()
                    at("commit")
                    if committed:
                        seen.counts[step.epoch] += counts
                        self.update(model, steppers)
                    at("update")
            return model.state_dict(), seen.counts

        fewest = workers if self.seed % 2 else min(workers, 2)
        return on_processes(workers, worker, deaths=None, fewest=fewest)


class Samples(IterableDataset):
    def __init__(self, data, indices):
        self.data, self.indices = data, indices

    def __iter__(self):
        return (self.data[index] for index in self.indices)


class Seen:
    def __init__(self, epochs, size):
        self.counts = torch.zeros(epochs, size, dtype=torch.int64)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.forks
def test_a_job_ends_as_a_plain_loop_does_and_sees_each_sample_once(seed, tmp_path):
    program = Program(seed)
    print(vars(program))
    ((undisturbed, _),) = program.job(1, program.total, set(), None)
    for workers, total in program.runs:
        results = program.job(workers, total, program.kills, tmp_path)

    assert_close(results, [results[0]] * len(results), atol=0, rtol=0)
    state, counts = results[0]
    assert counts.eq(1).all()
    if program.exact:
        assert_close(state, undisturbed, atol=0, rtol=0)
    plain = program.plain()
    # A plain loop would draw other random numbers.
    expected = undisturbed if program.augments or "dropout" in program.layers else plain
    assert_close(*({k: each[k] for k in plain} for each in (state, expected)), atol=2e-5, rtol=1e-4)
