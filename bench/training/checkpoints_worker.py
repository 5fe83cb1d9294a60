"""One worker of checkpoints.py: SYSTEM FOLDER MIB TENSORS STEP_SECONDS."""

import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import muster.torch

# Muster also compares states after 1, 2, 4 and so on steps, which the medians leave out.
EVERY, CHECKPOINTS = 7, 7
STEPS = EVERY * (CHECKPOINTS + 1)

system, folder = sys.argv[1:3]
mib, tensors, step_seconds = int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
weights = (torch.rand((mib << 18) // tensors) for _ in range(tensors))
# With no gradients, so that the checkpoints' cost stands alone.
model = torch.nn.ParameterList(torch.nn.Parameter(each, requires_grad=False) for each in weights)


def update() -> None:
    for each in model:
        each.add_(1)


def muster_steps() -> Iterator[None]:
    replica = muster.torch.Replica(model, checkpoint_dir=folder, checkpoint_every=EVERY)
    for step in replica.steps(STEPS):
        time.sleep(step_seconds)
        if step.commit():
            update()
            yield


def torch_steps() -> Iterator[None]:
    dist.init_process_group("gloo")
    group, saving = dist.new_group(), None
    for number in range(STEPS):
        if number and number % EVERY == 0:
            if saving is not None:
                saving.result()
            place = Path(folder, str(number))
            saving = dcp.async_save(model.state_dict(), checkpoint_id=place, process_group=group)
        time.sleep(step_seconds)
        dist.barrier()  # As the gradients' allreduce would.
        update()
        yield
    assert saving is not None
    saving.result()
    dist.destroy_process_group()


def written_bytes() -> int:
    found = re.search(r"^write_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


steps = muster_steps() if system == "muster" else torch_steps()
ends, written = zip(*[(time.monotonic(), written_bytes()) for _ in steps], strict=True)
marks = range(EVERY - 1, STEPS, EVERY)
usual = statistics.median(ends[end] - ends[end - 1] for end in marks)  # Just before a checkpoint.
stalls = [ends[b] - ends[a] - EVERY * usual for a, b in itertools.pairwise(marks)]
each_time = (written[-1] - written[0]) / CHECKPOINTS
print(json.dumps({"stall": statistics.median(stalls), "written": each_time}), flush=True)
