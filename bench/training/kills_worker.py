"""One worker of a `jobs.Job`. It adds a line to FOLDER/attempts for each attempt at a step."""

import argparse
import json
import os
import re
import time
import zlib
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


def resident_mib(kind: str) -> float:
    found = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else 0


def digest(work: Workload) -> int:
    return zlib.crc32(torch.nn.utils.parameters_to_vector(work.model.parameters()).detach().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["muster", "torchft", "torchrun"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--micro-batches", type=int, help="in a step; one for each worker")
    parser.add_argument("--pace", type=float, default=0)
    parser.add_argument("--last-pace", type=float, help="the last rank's")
    parser.add_argument("--extra-mib", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={}, help="Muster's, as JSON")
    parser.add_argument("--details", action="store_true", help="record memory and the weights' CRC")
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--lighthouse")
    parser.add_argument("--timeout", type=float)
    args = parser.parse_args()
    rank = int(os.environ.get("MUSTER_RANK") or os.environ["RANK"])
    pace = args.last_pace if args.last_pace and rank == args.workers - 1 else args.pace
    work = Workload(args.model, pace, args.extra_mib)
    count = args.micro_batches or args.workers
    if args.system == "muster":
        saving = {
            "checkpoint_dir": args.folder / "saved",
            "checkpoint_every": args.checkpoint_every,
        }
        attempts = with_muster(work, count, **saving, **args.options)
    elif args.system == "torchft":
        each = count // args.workers
        attempts = with_torchft(
            work, rank, args.lighthouse, wrapper=False, timeout=args.timeout, each=each
        )
    else:
        attempts = restarted_by_torchrun(work, args.folder / "saved.pt", args.checkpoint_every)
    process = {"rank": rank, "pid": os.getpid(), "ready": time.monotonic()}
    with (args.folder / "attempts").open("ab", buffering=0) as record:
        for attempt in attempts:
            line = {"time": time.monotonic(), **process, **attempt._asdict()}
            line["computed"] = work.micro_batches
            if args.details:
                line["peak_mib"] = resident_mib("VmHWM")
                line["digest"] = digest(work) if args.options.get("exact") else 0
            record.write(json.dumps(line).encode() + b"\n")


if __name__ == "__main__":
    main()
