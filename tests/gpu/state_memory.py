"""Measures what a heal, a hash, a checkpoint and a resume of 1 GiB take beside the state: STEPS.

Rank 0 is a step ahead. Rank 1's optimizer has no moments yet, as after a restart.
"""

import ctypes
import re
import sys
import time
from pathlib import Path

import torch
from torch import nn

import muster.torch
from device import DEVICE
from faults import RANK, report

MIB = 1 << 20
LIMIT = 128
STEPS = int(sys.argv[1])
# There, the device's memory counts in the host's.
ON_STAND_IN = hasattr(ctypes.CDLL(None), "StandInRead")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def state_of(weights, optimizer):
    return [*weights, *(tensor for each in optimizer.state.values() for tensor in each.values())]


class Meter:
    """Of the memory that is taken from now on, apart from any new part of the state."""

    def __init__(self):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        Path("/proc/self/clear_refs").write_text("5")
        self._began, self._host = time.monotonic(), resident("VmRSS")
        self._reserved = torch.cuda.memory_reserved()
        self._others = torch.cuda.memory_allocated() - self._size()

    @staticmethod
    def _size():
        return sum(each.nbytes for each in state_of(weights, optimizer) if each.is_cuda)

    def report(self, what, limits_host=True):
        seconds = time.monotonic() - self._began
        device = (torch.cuda.max_memory_allocated() - self._others - self._size()) // MIB
        on_device = torch.cuda.max_memory_reserved() - self._reserved if ON_STAND_IN else 0
        host = max(0, resident("VmHWM") - self._host - on_device) // MIB
        report(
            f"{what}, rank {RANK}", f"{seconds:.2f} s, {device} MiB on the GPU, {host} on the host"
        )
        assert device < LIMIT and (host < LIMIT or not limits_host), (what, device, host)


def enter(step, attempt, enter=muster.Step._enter):
    """Muster's own work between two steps has ended, and the gradients have no memory yet."""
    if what := TAKEN_BEFORE.get(attempt[0]):
        meter.report(what)
    enter(step, attempt)


weights = nn.ParameterList(torch.full((4 * MIB,), 1.0 + RANK, device=DEVICE) for _ in range(22))
weights.append(weights[0])  # Tied, so that it travels twice.
optimizer = torch.optim.AdamW(weights.parameters(), 0.25, weight_decay=0, fused=True)
resumes = any(Path().glob("saved/step-*"))
if RANK == 0 and not resumes:
    for each in weights:
        each.grad = torch.ones_like(each)
    optimizer.step()
    optimizer.zero_grad()
addresses = [each.data_ptr() for each in state_of(weights, optimizer)]
TAKEN_BEFORE = {STEPS - 1: "resume"} if resumes else {1: "heal", 2: "hash"}
muster.Step._enter = enter

job = muster.init()
options = {"initial_step": int(RANK == 0), "checkpoint_dir": "saved", "checkpoint_every": 4}
replica = muster.torch.Replica(weights, optimizer, **options)
job.barrier("ready")
meter = Meter()
for step in replica.steps(STEPS):
    if step.number == 4:
        while not any(Path("saved").glob("step-*")):
            time.sleep(0.01)
        meter.report("checkpoint", limits_host=False)
    assert step.commit()
    meter = Meter()

assert addresses == [each.data_ptr() for each in state_of(weights, optimizer)][: len(addresses)]
for weight in weights:
    moments = optimizer.state[weight]
    found = torch.stack([weight.detach(), moments["exp_avg"], moments["exp_avg_sq"]]).aminmax(dim=1)
    for ends in found:
        torch.testing.assert_close(ends.cpu(), torch.tensor([0.75, 0.1, 0.001]))
