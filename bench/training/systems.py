"""The same training under each system, as an endless series of attempts at a step."""

import itertools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from workloads import BATCH, Workload


class Attempt(NamedTuple):
    committed: bool
    steps: int  # In the state, after this attempt.
    samples: int  # The same.
    members: int


def alone(work: Workload) -> Iterator[Attempt]:
    for step in itertools.count():
        work.optimizer.zero_grad()
        work.backward(work.model, step)
        work.update()
        yield Attempt(True, step + 1, (step + 1) * BATCH, 1)


def with_muster(work: Workload, micro_batches: int, **options: Any) -> Iterator[Attempt]:
    import muster.torch

    others = [work.extra] if len(work.extra) else []
    with muster.torch.Replica(work.model, work.optimizer, *others, **options) as replica:
        for step in replica.steps(10**15):
            for index in step.micro_batches(micro_batches):
                work.backward(work.model, step.number * micro_batches + index)
            if committed := step.commit():
                work.update()
            if step.learner:
                continue
            steps = step.number + committed
            yield Attempt(committed, steps, steps * micro_batches * BATCH, step.members)


def with_ddp(work: Workload, group: Any, first: int = 0, **options: bool) -> Iterator[Attempt]:
    model = torch.nn.parallel.DistributedDataParallel(work.model, process_group=group, **options)
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for step in itertools.count(first):
        work.optimizer.zero_grad()
        work.backward(model, step * size + rank)
        work.update()
        yield Attempt(True, step + 1, (step + 1) * size * BATCH, size)


def with_torchft(
    work: Workload,
    rank: int,
    lighthouse: str,
    *,
    wrapper: bool,
    timeout: float | None = None,
    each: int = 1,
) -> Iterator[Attempt]:
    """Its DDP `wrapper` raises when a peer dies. Without it, the gradients go in one allreduce.

    A worker computes `each` micro-batches, however many workers there are.
    """
    import torchft

    limits = {} if timeout is None else {"timeout": timedelta(seconds=timeout)}
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(**limits),
        min_replica_size=1,
        state_dict=work.state,
        load_state_dict=work.load,
        replica_id=f"replica{rank}",
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        rank=0,
        world_size=1,
    )
    model = torchft.DistributedDataParallel(manager, work.model) if wrapper else work.model
    parameters = list(work.model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes))
    try:
        while True:
            manager.start_quorum()
            if wrapper:
                work.optimizer.zero_grad()
            else:
                for parameter, part in zip(parameters, flat.zero_().split(sizes), strict=True):
                    parameter.grad = part.view_as(parameter)
            for index in range(each):
                work.backward(model, (manager.batches_committed() + rank) * each + index)
            if not wrapper:
                manager.allreduce(flat).wait()
            if committed := manager.should_commit():
                work.update()
            samples = manager.batches_committed() * each * BATCH
            yield Attempt(committed, manager.current_step(), samples, manager.num_participants())
    finally:
        manager.shutdown(wait=False)
