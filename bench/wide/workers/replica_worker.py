"""As replica.cc, with --way=Python or torch."""

import argparse
import itertools
import statistics
import sys
import time
from typing import Any

import numpy as np

import muster
from timing import emit, resident_bytes

parser = argparse.ArgumentParser()
parser.add_argument("--way")
for name in ("--arrays", "--count", "--holders", "--steps", "--hash-interval"):
    parser.add_argument(name, type=int)
args = parser.parse_args()

job = muster.init()
holds = job.rank < args.holders
right = np.resize(np.arange(1, 252, dtype=np.float32), args.count)
arrays = [right * (1 if holds else -1) for _ in range(args.arrays)]
make: Any = muster.Replica
state: Any = {str(number): each for number, each in enumerate(arrays)}
if args.way == "torch":
    import torch
    import torch._dynamo  # Every optimizer imports it.

    import muster.torch

    make = muster.torch.Replica
    state = torch.nn.ParameterList(torch.nn.Parameter(torch.from_numpy(x), False) for x in arrays)
    arrays = [each.numpy() for each in state]

before, times, gradient = resident_bytes("VmRSS"), [], np.zeros(4, np.float32)
job.barrier("ready", timeout=60)
began = time.perf_counter()
with make(
    state, initial_step=int(holds), hash_interval=args.hash_interval, heal_in_background=False
) as replica:
    for step in replica.steps(args.steps):
        times.append(time.perf_counter())
        step.allreduce(gradient)
        if not step.commit():
            sys.exit("a step did not commit")
last, extra = time.perf_counter() - times[-1], resident_bytes("VmHWM") - before

if not all(np.array_equal(each, right) for each in arrays):
    sys.exit("the state is wrong")
usual = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
emit(rank=job.rank, first=times[0] - began, step=usual, last=last, extra=extra)
