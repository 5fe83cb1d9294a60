"""Run by test_arrays.py, in the environment that has torch and JAX."""

import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import muster


def test_a_tensor_that_is_given_other_memory_is_noticed():
    weights = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(RuntimeError, match="'w' was replaced"):
        for step in muster.Replica({"w": weights}, buffers=["w"]).steps(1):
            weights.data = weights.data + 1
            step.commit()


def test_a_tensor_whose_memory_has_the_other_sign_is_refused():
    with pytest.raises(ValueError, match="resolve_neg"):
        muster.Replica({"w": torch.tensor([1 + 2j]).conj().imag})


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_jax_array_is_never_written(dtype):
    with pytest.raises(ValueError, match="read-only"):
        muster.Replica({"w": jnp.zeros(4, dtype)})


@pytest.mark.parametrize("callbacks", [False, True])
def test_a_models_own_state_dict_and_buffers_are_enough(at_once, callbacks):
    def train(rank):
        model = torch.nn.BatchNorm1d(2)
        torch.nn.init.constant_(model.weight, 5 + rank)
        state = (model.state_dict, model.load_state_dict) if callbacks else model.state_dict()
        place = {"coordinator": service.address, "rank": rank, "world_size": 2}
        for step in muster.Replica(state, buffers=dict(model.named_buffers()), **place).steps(1):
            model(torch.full((2, 2), 10.0 + rank))
            assert step.commit()
        return model.weight.tolist(), model.running_mean.tolist()

    with muster.CoordinationService(node_count=2) as service:
        assert at_once(train, range(2)) == [([5, 5], [1, 1])] * 2


def test_callbacks_carry_jax_arrays_of_bfloat16(at_once):
    def train(rank):
        state = {"w": jnp.full(2, 1.5 + rank, jnp.bfloat16)}
        place = {"coordinator": service.address, "rank": rank, "world_size": 2}
        for step in muster.Replica((state.copy, state.update), **place).steps(1):
            assert step.commit()
        return state["w"].dtype.name, state["w"].tolist()

    with muster.CoordinationService(node_count=2) as service:
        assert at_once(train, range(2)) == [("bfloat16", [1.5, 1.5])] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: np.array(values, ml_dtypes.bfloat16),
    ],
    ids=["torch", "ml_dtypes"],
)
def test_bfloat16_is_summed_in_float32_and_rounded_once(world, at_once, make):
    def check(own):
        total, gathered = make([1 if own.rank else 256]), make([0] * 3)
        own.start.allreduce(total)
        own.allgather(jnp.full(1, own.rank, jnp.bfloat16), gathered)
        with pytest.raises(ValueError, match="contiguous"):
            own.allreduce(gathered[::2])
        return total.tolist(), gathered.tolist()

    assert at_once(check, world(3)) == [([258], [0, 1, 2])] * 3


def test_a_work_keeps_the_memory_of_a_tensor_that_is_given_other_memory(world):
    first, second = world(2)
    memory = np.ones(4)
    tensor, alive = torch.from_numpy(memory), weakref.ref(memory)
    work = first.start.allreduce(tensor)
    tensor.data = torch.zeros(1, dtype=tensor.dtype)
    del memory
    assert alive() is not None
    second.allreduce(np.ones(4))
    assert work.wait() and alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_shared_array_of_one_of_torchs_types_is_a_tensor(world, at_once, dtype):
    def reduce(own):
        tensor = muster.shared_array((100, 30), dtype)
        own.allreduce(tensor.add_(own.rank + 1))
        return tensor, own.recent_calls()[-1].algorithm

    for tensor, algorithm in at_once(reduce, world(2)):
        assert torch.equal(tensor, torch.full((100, 30), 3, dtype=dtype))
        assert (tensor.dtype, algorithm) == (dtype, "shared")
