"""One rank of the suite torch_steps: RANK RANKS PLAN"""

import contextlib
import functools
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torchft.coordination

import muster
import muster.torch
from systems import Attempt, alone, with_ddp, with_muster, with_torchft
from workloads import Workload

WARM_UP_STEPS = 5
TURN_SECONDS = 0.15


def from_rank_0(value: object) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def contenders(
    stack: contextlib.ExitStack, work: Callable[[], Workload]
) -> dict[str, Callable[[], Iterator[Attempt]]]:
    rank, size = dist.get_rank(), dist.get_world_size()

    def replica(**options: Any) -> Iterator[Attempt]:
        service = None if rank else stack.enter_context(muster.CoordinationService(node_count=size))
        place = {"coordinator": from_rank_0(service and service.address), "rank": rank}
        return with_muster(work(), size, world_size=size, **place, **options)

    def theirs(wrapper: bool) -> Iterator[Attempt]:
        server = None if rank else torchft.coordination.LighthouseServer("127.0.0.1:0", size)
        if server:
            stack.callback(server.shutdown)
        return with_torchft(work(), rank, from_rank_0(server and server.address()), wrapper=wrapper)

    return {
        "Muster": replica,
        "Muster, TCP": lambda: replica(transport="tcp"),
        "Muster, exact": lambda: replica(exact=True),
        "DDP on Muster": lambda: with_ddp(
            work(), dist.new_group(backend="muster"), gradient_as_bucket_view=True
        ),
        "DDP on Gloo": lambda: with_ddp(work(), None),
        "DDP on Gloo, bucket views": lambda: with_ddp(work(), None, gradient_as_bucket_view=True),
        "torchft": lambda: theirs(wrapper=True),
        "torchft, one allreduce": lambda: theirs(wrapper=False),
        "no communication": lambda: alone(work()),
    }


def seconds_for(attempts: Iterator[Attempt], steps: int) -> float:
    """On the slowest rank."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        if not next(attempts).committed:
            sys.exit("a step did not commit")
    taken = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken)


def main() -> None:
    rank, size = map(int, sys.argv[1:3])
    plan, order = json.loads(sys.argv[3]), random.Random(0)
    os.environ["MUSTER_RESTARTS"] = "none"  # So the replicas may stand beside process groups.
    dist.init_process_group("gloo", "tcp://localhost:29500", rank=rank, world_size=size)
    work = functools.partial(Workload, **plan["workload"], fused=True)
    with contextlib.ExitStack() as stack:
        makers = contenders(stack, work)
        field = {name: makers[name]() for name in plan["names"]}
        for attempts in field.values():
            stack.callback(attempts.close)  # type: ignore[attr-defined]
            seconds_for(attempts, WARM_UP_STEPS)
        step = seconds_for(field["DDP on Gloo"], WARM_UP_STEPS) / WARM_UP_STEPS
        steps = max(3, round(TURN_SECONDS / step))
        seconds: dict[str, list[float]] = {name: [] for name in field}
        for _ in range(plan["rounds"]):
            for name in order.sample(list(field), len(field)):
                seconds_for(field[name], 1)  # The caches hold the last contender's model.
                seconds[name].append(seconds_for(field[name], steps) / steps)
        if rank == 0:
            count = sum(each.numel() for each in work().model.parameters())
            print(json.dumps({"parameters": count, "seconds": seconds}), flush=True)
        stack.callback(dist.barrier)
    os._exit(0)  # torchft's threads would hold the exit up.


if __name__ == "__main__":
    main()
