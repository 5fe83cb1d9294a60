"""Heals 1 GiB under a CUDA graph of the optimizer's step, which holds the tensors' addresses."""

import resource
import time

import torch
from torch import nn

import muster.torch
from device import BACKENDS, DEVICE
from faults import RANK, report

MIB = 1 << 20


def training(value):
    weights = nn.ParameterList(torch.full((4 * MIB,), value, device=DEVICE) for _ in range(22))
    rate = torch.tensor(value / 100, device=DEVICE)
    optimizer = torch.optim.AdamW(weights.parameters(), rate, fused=True, capturable=True)
    backward(weights)
    optimizer.step()  # A worker that has read a checkpoint has moments before it heals.
    optimizer.zero_grad()
    return weights, optimizer


def backward(weights):
    sum(each.square().sum() for each in weights).backward()


def state_of(weights, optimizer):
    moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return [*weights, *moments, optimizer.param_groups[0]["lr"]]


def host_peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


weights, optimizer = training(1.0 + RANK)
addresses = [each.data_ptr() for each in state_of(weights, optimizer)]
size = sum(each.nbytes for each in state_of(weights, optimizer))
load, graph, vetoed, gaps = optimizer.load_state_dict, None, False, {}


def load_and_measure(state):
    load(state)
    report("device MiB for the heal", extra := (torch.cuda.max_memory_allocated() - before) // MIB)
    report("seconds to heal", f"{time.monotonic() - began:.2f} for {size // MIB} MiB")
    assert extra < 128, extra


optimizer.load_state_dict = load_and_measure
job = muster.init()
replica = muster.torch.Replica(weights, optimizer, backend=BACKENDS["group"])
torch.cuda.reset_peak_memory_stats()
before, host_before = torch.cuda.memory_allocated(), host_peak()
job.barrier("ready")
began = ended = time.monotonic()
for step in replica.steps(8):
    gaps[step.number] = time.monotonic() - ended
    if step.number == 0:
        report(f"rank {RANK}'s host MiB for the heal", (host_peak() - host_before) // MIB)
    backward(weights)
    if step.number == 5 and RANK == 0 and not vetoed:
        vetoed = True
        step.veto("a new quorum must leave the gradients where they are")
    elif step.commit():
        if graph is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        graph.replay()
        torch.cuda.synchronize()
    ended = time.monotonic()

report("seconds to compare hashes", f"{gaps[4]:.2f}")
assert addresses == [each.data_ptr() for each in state_of(weights, optimizer)]
outcomes = []
for value in (1.0, 2.0):  # Either worker may have been the source.
    reference, plain = training(value)
    for _ in range(8):
        plain.zero_grad()
        backward(reference)
        plain.step()
    outcomes.append(all(map(torch.equal, weights, reference)))
assert any(outcomes)
