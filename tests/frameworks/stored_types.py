"""Checks that any dense array is healed and stored as what it is, which test_arrays.py runs."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import muster
from threads import on_ranks

TYPES = [
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.bfloat16, torch.complex64, torch.bool, torch.uint16),
]


def tensors(seed, strided):
    values = torch.rand(2, 3, generator=torch.Generator().manual_seed(seed)) * 4
    state = {str(each): values.to(each) for each in TYPES}
    state["unaligned"] = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1).view(2, 3)
    state["unaligned"].copy_(values)
    state |= {"scalar": values.sum(), "empty": values[:0].to(torch.bfloat16)}
    state["complex128"] = torch.complex(values, values + 1).to(torch.complex128)
    if strided:
        state |= {"transposed": values.clone().T, "sliced": state["complex128"].clone()[:, ::2]}
    return state


def as_bits(state):
    return {k: v.view(torch.uint8) if v.itemsize == 1 else v for k, v in state.items()}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("callbacks", [False, True])
def test_a_tensor_is_healed_and_stored_under_its_type_and_shape(tmp_path, callbacks, strided):
    def train(rank, place):
        state = tensors(rank, strided)

        def load(theirs):
            for name, tensor in state.items():
                tensor.copy_(theirs[name])

        given = (lambda: state, load) if callbacks else state
        with muster.Replica(given, checkpoint_dir=tmp_path, in_place=callbacks, **place) as replica:
            for step in replica.steps(1):
                step.commit()
        return as_bits(state)

    expected = tensors(0, strided)
    assert_close(on_ranks(2, train), [as_bits(expected)] * 2, atol=0, rtol=0)
    if callbacks:
        assert_close(as_bits(muster.load_checkpoint(tmp_path).state), as_bits(expected))

    stored = safetensors.torch.load_file(next(tmp_path.glob("step-*/state.safetensors")))
    for name, tensor in expected.items():
        found = stored[f"saved/{name}" if callbacks else name]
        tensor = torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape), name
        assert_close(as_bits({name: found}), as_bits({name: tensor}))


@pytest.mark.parametrize("callbacks", [False, True])
def test_numpys_arrays_are_too(tmp_path, callbacks):
    def arrays(fill):
        kinds = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64]
        state = {np.dtype(each).name: np.full((2, 3), fill).astype(each) for each in kinds}
        return state | {"fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3) * fill)}

    for fill in (2, 3):
        state = arrays(fill)
        given = ((lambda state=state: state), state.update) if callbacks else state
        with muster.Replica(given, checkpoint_dir=tmp_path) as replica:
            for step in replica.steps(fill):
                step.commit()
    stored = safetensors.torch.load_file(max(tmp_path.glob("step-*/state.safetensors")))
    read = muster.load_checkpoint(tmp_path)
    assert read.step == 3
    for name, expected in arrays(2).items():
        for found in (state[name], read.state[name]):
            np.testing.assert_array_equal(found, expected, strict=True)
        assert str(stored["saved/" * callbacks + name].dtype) == f"torch.{expected.dtype.name}"
