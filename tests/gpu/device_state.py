"""How a state on a GPU is hashed, healed and saved. It runs on the stand-in."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import muster
import muster.torch
import stand_in
from members import await_true, on_gpus

MIB = 1 << 20
SLOW = 0.03  # Seconds, in which the host gets far ahead of a stream.


def tensors(value, device):
    types = torch.float32, torch.bfloat16, torch.complex128, torch.bool, torch.float8_e5m2
    counts = torch.arange(24.0).reshape(1, 2, 3, 4) * value
    state = {str(each): counts.to(each) for each in types}
    state["channels last"] = counts.to(memory_format=torch.channels_last)
    state |= {"scalar": torch.tensor(value), "empty": torch.empty(0, 2)}
    state["several blocks"] = torch.arange(MIB // 3) * value
    return {name: each.to(device) for name, each in state.items()}


def assert_same(found, expected):
    def widened(state):
        return {name: each.cpu().to(torch.complex128) for name, each in state.items()}

    assert_close(widened(found), widened(expected), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["dict", "in place", "copies"])
def test_every_kind_of_tensor_is_healed_and_saved(tmp_path, form):
    def program(rank, options):
        state = tensors(1 - rank, "cuda")

        def load(theirs):
            for name, each in theirs.items():
                state[name].copy_(each)

        given = state if form == "dict" else (lambda: state, load)
        options |= {"initial_step": 1 - rank, "in_place": form == "in place", "hash_interval": 1}
        for step in muster.Replica(given, checkpoint_dir=tmp_path, **options).steps(2):
            step.commit()
        assert_same(state, tensors(1, "cpu"))

    stand_in.set_latency(to_host=0.001, to_device=0.001)
    on_gpus(2, program)
    assert muster.load_checkpoint(tmp_path).step == 2
    program(1, {})  # It resumes.


@pytest.mark.parametrize("form", ["dict", "module"])
def test_a_checkpoint_has_the_update_that_was_still_queued(tmp_path, form):
    model = nn.ParameterList([torch.zeros(4, device="cuda")]).requires_grad_(False)
    kind, given = (
        (muster.Replica, {"0": model[0]}) if form == "dict" else (muster.torch.Replica, model)
    )
    for step in kind(given, checkpoint_dir=tmp_path).steps(1):
        if step.commit():
            stand_in.delay(10 * SLOW)
            model[0].add_(1)
    state = muster.load_checkpoint(tmp_path).state
    assert state.get("model", state)["0"].tolist() == [1] * 4


def test_new_moments_arrive_after_the_device_has_finished_with_their_memory():
    def program(rank, options):
        model = nn.ParameterList([torch.ones(MIB // 4, device="cuda")])
        optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
        if rank == 0:
            model[0].grad = torch.full_like(model[0], 3.0)
            optimizer.step()
        options |= {"initial_step": 1 - rank, "backend": "muster"}
        for step in muster.torch.Replica(model, optimizer, **options).steps(2):
            step.commit()
        return optimizer.state[model[0]]["momentum_buffer"].cpu().unique().tolist()

    # torch then fills all new memory with NaN, on the program's stream.
    torch.use_deterministic_algorithms(True)
    stand_in.set_latency(operators=SLOW)
    try:
        assert on_gpus(2, program) == [[3.0]] * 2
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_checkpoint_is_copied_while_the_next_step_runs_and_holds_none_of_that(tmp_path):
    model = nn.ParameterList([torch.zeros(2 * MIB, device="cuda")]).requires_grad_(False)
    model.register_buffer("seen", torch.zeros(MIB // 4, device="cuda"))

    def copied():
        return [each for each in stand_in.counters().copies_to_host if each.bytes == MIB // 4]

    for step in muster.torch.Replica(model, checkpoint_dir=tmp_path, checkpoint_every=2).steps(3):
        for _ in step.micro_batches(1):
            model.seen[-1] += 1
            if step.number == 2:
                assert len(copied()) < 32
                stand_in.set_latency()
                await_true(lambda: any(tmp_path.glob("step-*")))
        if step.commit():
            model[0].add_(1)
            if step.number == 1:
                stand_in.reset()
                stand_in.set_latency(to_host=0.1)
    assert all(each.pinned and each.stream != 0 for each in copied())
    saved = muster.load_checkpoint(min(tmp_path.glob("step-*"))).state["model"]
    assert (saved["0"].unique().tolist(), saved["seen"][-1].item()) == ([2], 2)
