"""The arrays of torch and NumPy as the extension module takes them, and back."""

import ctypes
import importlib
import sys
from typing import Any

# Muster's names for the types, and those of torch and NumPy.
_PLAIN_TYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bool": "bool",
}
# Not every library can export these, so they cross as integers of their size.
_OTHER_TYPES = {
    "bfloat16": "bf16",
    "complex64": "c64",
    "float8_e4m3fn": "f8e4m3",
    "float8_e4m3fnuz": "f8e4m3fnuz",
    "float8_e5m2": "f8e5m2",
    "float8_e5m2fnuz": "f8e5m2fnuz",
}
TYPES = _PLAIN_TYPES | {ours: theirs for theirs, ours in _OTHER_TYPES.items()}


def library_of(leaf: object) -> str | None:
    """None for what is no array."""
    for name, kind in (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic")):
        if name in sys.modules and isinstance(leaf, getattr(sys.modules[name], kind)):
            return name
    return "numpy" if hasattr(leaf, "__dlpack__") else None


def type_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def describe(array: Any) -> str:
    return f"{type_of(array)}{list(array.shape)}"


def address_of(array: Any) -> int:
    """Tells whether an array has been replaced, or a tensor given other memory."""
    return int(array.data_ptr()) if library_of(array) == "torch" else id(array)


def pinned(array: Any) -> Any:
    """What keeps the array's memory, even if a tensor's `data` is replaced."""
    return array.detach() if library_of(array) == "torch" else array


def start_of(array: Any) -> int | None:
    """Where its elements are, if they lie in host memory one after the other."""
    if library_of(array) == "torch":
        dense = array.layout == sys.modules["torch"].strided
        return int(array.data_ptr()) if dense and array.is_cpu and array.is_contiguous() else None
    is_numpy = isinstance(array, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return int(array.ctypes.data) if is_numpy and array.flags.c_contiguous else None


def on_host(array: Any) -> Any:
    """In host memory and in C order, which is the array's own memory if it is so already."""
    if library_of(array) == "torch":
        return array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return importlib.import_module("numpy").asarray(array, order="C")


def to_bytes(array: Any) -> bytes:
    host = on_host(array)
    return ctypes.string_at(start_of(host) or 0, host.nbytes)


def exported(array: Any) -> tuple[Any, str | None]:
    """A view of the array, and Muster's name for its type if the view does not tell that."""
    library = library_of(array)
    is_dense = start_of(array) is not None or (library == "torch" and array.is_cuda)
    if library is None or not is_dense or type_of(array) in _PLAIN_TYPES.values():
        return array, None
    module, name = sys.modules[library], type_of(array)
    if name.startswith("complex") and name not in _OTHER_TYPES:  # Safetensors lacks these.
        return array[..., None].view(array.real.dtype), None
    if library == "numpy" and name not in _OTHER_TYPES and array.dtype.kind not in "fV":
        return array, None  # The extension module says why it takes no strings or dates.
    return array.view(getattr(module, f"uint{8 * array.itemsize}")), _OTHER_TYPES.get(name)


def from_memory(library: str, dtype: str, shape: list[int], memory: Any) -> Any:
    """An array in `memory`. The library "scalar" stands for one of NumPy's scalars."""
    if library == "torch":
        torch = importlib.import_module("torch")
        kind = getattr(torch, dtype)
        if 0 in shape:
            return torch.empty(shape, dtype=kind, device="cpu")
        return torch.frombuffer(memory, dtype=kind).reshape(shape)
    numpy = importlib.import_module("numpy")
    if dtype not in numpy.sctypeDict and dtype.isidentifier():
        importlib.import_module("ml_dtypes")  # Which teaches NumPy the name.
    array = numpy.frombuffer(memory, dtype).reshape(shape)
    return array[()] if library == "scalar" else array
