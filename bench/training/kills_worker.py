"""One worker of kills.py. It adds a line to FOLDER/attempts for each attempt at a step."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from systems import Attempt, with_ddp, with_muster, with_torchft
from workloads import Workload


def restarted_by_torchrun(work: Workload, saved: Path, every: int) -> Iterator[Attempt]:
    store, rank, size = next(dist.rendezvous("env://"))
    # Without the prefix, restarted workers dial the addresses of dead ones.
    own = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(
        "gloo", store=own, rank=rank, world_size=size, timeout=timedelta(seconds=20)
    )
    first = 0
    if saved.exists():
        first, state = torch.load(saved)
        work.load(state)
    for attempt in with_ddp(work, None, first):
        if rank == 0 and attempt.steps % every == 0:
            torch.save((attempt.steps, work.state()), saved.with_suffix(".new"))
            saved.with_suffix(".new").rename(saved)
        yield attempt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["muster", "torchft", "torchrun"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--lighthouse")
    parser.add_argument("--timeout", type=float)
    args = parser.parse_args()
    rank = int(os.environ.get("MUSTER_RANK") or os.environ["RANK"])
    work = Workload(args.model)
    if args.system == "muster":
        saving = {
            "checkpoint_dir": args.folder / "saved",
            "checkpoint_every": args.checkpoint_every,
        }
        attempts = with_muster(work, args.workers, **saving)
    elif args.system == "torchft":
        attempts = with_torchft(work, rank, args.lighthouse, wrapper=False, timeout=args.timeout)
    else:
        attempts = restarted_by_torchrun(work, args.folder / "saved.pt", args.checkpoint_every)
    with (args.folder / "attempts").open("ab", buffering=0) as record:
        for attempt in attempts:
            line = {"time": time.monotonic(), "rank": rank, "pid": os.getpid(), **attempt._asdict()}
            record.write(json.dumps(line).encode() + b"\n")


if __name__ == "__main__":
    main()
