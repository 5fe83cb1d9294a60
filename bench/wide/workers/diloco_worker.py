"""One rank of diloco.py: METHOD ROUNDS SYNC_EVERY WIDTH... It prints the seconds of each turn."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torchft
import torchft.coordination
import torchft.local_sgd
from torch import nn

import muster
import muster.torch
from timing import emit, median_seconds

method = sys.argv[1]
rounds, sync_every, *widths = map(int, sys.argv[2:])
outer = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True, fused=True)


class Training:
    def __init__(self) -> None:
        torch.manual_seed(0)
        layers = [(nn.Linear(*pair), nn.LayerNorm(pair[1])) for pair in itertools.pairwise(widths)]
        self.model = nn.Sequential(*itertools.chain(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        torch.manual_seed(dist.get_rank())
        self._inputs, self._targets = torch.randn(8, widths[0]), torch.randn(8, widths[-1])

    def step(self) -> None:
        nn.functional.mse_loss(self.model(self._inputs), self._targets).backward()
        self.optimizer.step()

    def alone(self) -> Iterator[None]:
        while True:
            self.model.zero_grad()
            self.step()
            yield


def from_rank_0(value: object) -> Any:
    dist.broadcast_object_list(box := [value])
    return box[0]


def with_muster(stack: contextlib.ExitStack) -> Iterator[None]:
    work, rank = Training(), dist.get_rank()
    service = None if rank else stack.enter_context(muster.CoordinationService(node_count=2))
    options = {"coordinator": from_rank_0(service and service.address), "sync_every": sync_every}
    if method == "DiLoCo":
        replica = muster.torch.DiLoCo(work.model, outer, rank=rank, world_size=2, **options)
    else:
        replica = muster.torch.LocalSGD(work.model, rank=rank, world_size=2, **options)
    for step in replica.steps(10**15):
        if step.members != 2:
            sys.exit("a member is missing")
        work.step()
        yield


def with_torchft(stack: contextlib.ExitStack, **options: bool) -> Iterator[None]:
    work, rank = Training(), dist.get_rank()
    server = None if rank else torchft.coordination.LighthouseServer("127.0.0.1:0", 2)
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        min_replica_size=2,
        use_async_quorum=False,
        state_dict=work.model.state_dict,
        load_state_dict=work.model.load_state_dict,
        replica_id=f"replica{rank}",
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=from_rank_0(server and server.address()),
        rank=0,
        world_size=1,
    )
    if method == "DiLoCo":
        optimizers = work.optimizer, outer(work.model.parameters())
        hooks = torchft.local_sgd.DiLoCo(manager, [work.model], *optimizers, sync_every, **options)
    else:
        hooks = torchft.local_sgd.LocalSGD(manager, work.model, work.optimizer, sync_every)
    stack.enter_context(hooks)
    for number, _ in enumerate(work.alone(), 1):
        if manager.current_step() != number // sync_every:
            sys.exit("a round did not commit")
        yield


def slowest(seconds: float) -> float:
    dist.all_reduce(box := torch.tensor(seconds), dist.ReduceOp.MAX)
    return float(box)


def main() -> None:
    torch.set_flush_denormal(True)  # Adam's moments would make later steps slower.
    os.environ["MUSTER_RESTARTS"] = "none"  # So the replica may stand beside a process group.
    dist.init_process_group("gloo")
    stack = contextlib.ExitStack()
    field = {"Muster": with_muster(stack), "torchft": with_torchft(stack)}
    if method == "DiLoCo":
        field["torchft, buckets"] = with_torchft(stack, use_bucketization=True)
    field["bare loop"] = Training().alone()
    names = list(field)
    for number in range(-1, rounds):  # The first warms up.
        names = names[1:] + names[:1]
        for name in names:
            seconds = median_seconds([field[name].__next__] * sync_every, slowest)
            if number >= 0 and dist.get_rank() == 0:
                emit(name=name, seconds=seconds)
    dist.barrier()
    os._exit(0)  # torchft's threads would hold the exit up.


main()
