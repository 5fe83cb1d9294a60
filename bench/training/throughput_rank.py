"""One rank of throughput.py: RANK RANKS ROUNDS SECONDS MODEL..."""

import contextlib
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torchft.coordination

import muster
import muster.torch
from systems import Attempt, with_ddp, with_muster, with_torchft
from workloads import Workload

WARM_UP_STEPS = 5


def from_rank_0(value: object) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def contenders(stack: contextlib.ExitStack, name: str, ours: Any) -> dict[str, Iterator[Attempt]]:
    rank, size = dist.get_rank(), dist.get_world_size()

    def replica(transport: str) -> Iterator[Attempt]:
        service = None if rank else stack.enter_context(muster.CoordinationService(node_count=size))
        place = {"coordinator": from_rank_0(service and service.address), "rank": rank}
        return with_muster(Workload(name), size, world_size=size, transport=transport, **place)

    def theirs(wrapper: bool) -> Iterator[Attempt]:
        server = None if rank else torchft.coordination.LighthouseServer("127.0.0.1:0", size)
        if server:
            stack.callback(server.shutdown)
        return with_torchft(
            Workload(name), rank, from_rank_0(server and server.address()), wrapper=wrapper
        )

    return {
        "Muster": replica("shm"),
        "Muster, TCP": replica("tcp"),
        "DDP on Muster": with_ddp(Workload(name), ours),
        "DDP on Gloo": with_ddp(Workload(name), None),
        "DDP on Gloo/bucket views": with_ddp(Workload(name), None, gradient_as_bucket_view=True),
        "torchft": theirs(wrapper=True),
        "torchft/one allreduce": theirs(wrapper=False),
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
    rank, size, rounds = map(int, sys.argv[1:4])
    seconds, order = float(sys.argv[4]), random.Random(0)
    os.environ["MUSTER_RESTARTS"] = "none"  # So the replicas may stand beside process groups.
    dist.init_process_group("gloo", "tcp://localhost:29500", rank=rank, world_size=size)
    ours = dist.new_group(backend="muster")
    for name in sys.argv[5:]:
        with contextlib.ExitStack() as stack:
            field = contenders(stack, name, ours)
            for attempts in field.values():
                stack.callback(attempts.close)  # type: ignore[attr-defined]
                seconds_for(attempts, WARM_UP_STEPS)
            step = seconds_for(field["DDP on Gloo"], WARM_UP_STEPS) / WARM_UP_STEPS
            steps = max(3, round(seconds / step))
            for _ in range(rounds):
                names = order.sample(list(field), len(field))
                rates = {each: steps / seconds_for(field[each], steps) for each in names}
                if rank == 0:
                    count = sum(each.numel() for each in Workload(name).model.parameters())
                    print(
                        json.dumps({"model": name, "parameters": count, "rates": rates}), flush=True
                    )
            stack.callback(dist.barrier)
    os._exit(0)  # torchft's threads would hold the exit up.


if __name__ == "__main__":
    main()
