"""Gets the DLPack capsule of an array that has no buffer protocol."""

import sys
from typing import Any

from muster._errors import InvalidArgumentError


def export(array: Any, what: str, writable: bool) -> object:
    """NumPy can export the bfloat16 of ml_dtypes in no way, so that comes as a view of uint16."""
    # Its capsule does not always say so.
    if writable and isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        raise InvalidArgumentError(f"{what} is read-only, and Muster writes it in place")
    try:
        torch = sys.modules.get("torch")
        if torch is not None and type(array) in (torch.Tensor, torch.nn.Parameter):
            if array.is_neg():
                raise ValueError("its negation is pending; call resolve_neg()")
            # Unlike __dlpack__, this takes a tensor that needs a gradient, and is much quicker.
            return torch.utils.dlpack.to_dlpack(array)
        types = sys.modules.get("ml_dtypes")
        if (
            types
            and isinstance(array, sys.modules["numpy"].ndarray)
            and array.dtype == types.bfloat16
        ):
            return memoryview(array.view("uint16"))
        if hasattr(array, "__dlpack__"):
            try:
                return array.__dlpack__(max_version=(1, 0), copy=False)
            except TypeError:  # A library from before DLPack 1.0.
                return array.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{what} cannot be used in place: {error}") from error
    raise TypeError(
        f"{what} is of type {type(array).__name__}; give an array with the buffer protocol or "
        "DLPack, such as NumPy's or torch's"
    )
