"""What the tests that run on the stand-in rely on."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stand_in

pytestmark = pytest.mark.usefixtures("idle_stand_in")


def test_a_stream_runs_later_and_only_a_wait_orders_two():
    value, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    with stand_in.held(side):
        with torch.cuda.stream(side):
            value += 1
        unordered = (value * 2).item()
        torch.cuda.current_stream().wait_stream(side)
        ordered = value * 2
        assert not torch.cuda.current_stream().query()
    assert (unordered, ordered.item()) == (0, 2)


def test_a_copy_reads_pinned_memory_only_when_it_runs():
    pinned, pageable = torch.zeros(1, pin_memory=True), torch.zeros(1)
    with stand_in.held():
        copies = [each.to("cuda", non_blocking=True) for each in (pinned, pageable)]
        pinned += 1
        pageable += 1
    assert [each.item() for each in copies] == [1, 0]


def test_operators_give_the_same_results_at_once_and_later():
    def gradient(latency):
        stand_in.set_latency(operators=latency)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Tanh()).cuda()
        model(torch.randn(5, 4, device="cuda")).square().sum().backward()
        return model[0].weight.grad.cpu()

    assert (now := gradient(0)).any()
    assert torch.equal(now, gradient(1e-4))


def test_copies_waits_and_memory_are_counted():
    torch.cuda.empty_cache()
    stand_in.reset()
    before, size = stand_in.counters(), 32 << 20
    value = torch.zeros(size, dtype=torch.uint8, device="cuda")
    value[:8].cpu()
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    value.copy_(pinned, non_blocking=True)
    with stand_in.held():
        event = torch.cuda.current_stream().record_event()
        assert not any(event.query() for _ in range(10))
    del value
    torch.cuda.empty_cache()
    after = stand_in.counters()
    assert after.copies == [
        stand_in.Copy("to_host", 8, pinned=False, stream=0),
        stand_in.Copy("to_device", size, pinned=True, stream=0),
    ]
    assert after.host_waits == 2
    assert after.peak_device_bytes - size == after.device_bytes == before.device_bytes
    assert after.pinned_bytes - before.pinned_bytes == size


def test_the_host_cannot_read_a_device_nor_mix_it_with_its_own_tensors():
    value = torch.zeros(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        value + torch.zeros(2)
    with pytest.raises(OSError, match="Bad address"), open(os.pipe()[1], "wb", 0) as pipe:
        pipe.write((ctypes.c_char * 8).from_address(value.data_ptr()))


def test_a_graph_replays_what_it_has_captured():
    value = torch.ones(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value += value * 2
    assert value.item() == 1
    graph.replay()
    graph.replay()
    assert value.item() == 9


def test_collectives_give_their_results_and_stay_pending_for_an_absent_rank():
    store = dist.HashStore()

    def run(rank):
        torch.cuda.set_device(rank)
        group = dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())
        own = torch.tensor([1.0, 2.0], device="cuda", dtype=torch.bfloat16) * (1 + 9 * rank)
        gathered, part, first = own.new_empty(4), own.new_empty(1), own.clone()
        group._allgather_base(gathered, own).wait()
        group._reduce_scatter_base(part, own).wait()
        group.broadcast([first]).wait()
        group.allreduce([own]).wait()
        return group, [each.tolist() for each in (gathered, part, first, own)]

    with ThreadPoolExecutor(2) as pool:
        groups, results = zip(*pool.map(run, range(2)), strict=True)
    assert list(results) == [[[1, 2, 10, 20], [each], [1, 2], [11, 22]] for each in (11, 22)]
    groups[1].abort()
    groups[0].allreduce([value := torch.ones(1, device="cuda")]).wait()
    assert not torch.cuda.current_stream().query()
    groups[0].abort()
    assert value.isnan().item()
