"""Turns a program's nested state into named arrays, and back. Nothing travels as a pickle."""

import ctypes
import importlib
import json
import sys
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from muster._errors import FailureError, InvalidArgumentError

# The buffer that holds all of a saved state but its arrays, as JSON.
_OUTLINE = "."

_DTYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
}

Received = Mapping[str, tuple[Any, str]]


def _child(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def _leaves(tree: object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(child, _child(path, key))
    else:
        yield path, tree


def flatten(tree: Mapping[str, object], what: str) -> dict[str, object]:
    """Names each array of nested dicts, lists and tuples by its path."""
    arrays: dict[str, object] = {}
    for path, leaf in _leaves(tree, ""):
        if path in arrays:
            raise InvalidArgumentError(f"{what} has two entries named {path!r}")
        arrays[path] = leaf
    return arrays


def address_of(array: Any) -> int:
    """Tells whether an array has been replaced, or a tensor given other memory."""
    return int(array.data_ptr()) if _library_of(array) == "torch" else id(array)


def pinned(array: Any) -> object:
    """What keeps the array's memory, even if a tensor's `data` is replaced."""
    return array.detach() if _library_of(array) == "torch" else array


def _library_of(leaf: object) -> str | None:
    for name, kind in (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic")):
        if name in sys.modules and isinstance(leaf, getattr(sys.modules[name], kind)):
            return name
    return "numpy" if hasattr(leaf, "__dlpack__") else None


def _travelling(leaf: Any, library: str) -> tuple[str, object]:
    """The kind of array that it is, and its elements in a type that the extension module takes."""
    if library == "torch":
        tensor = leaf.detach().cpu().contiguous()
        if not (tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() == 1)):
            return library, tensor
        as_bytes = tensor.resolve_conj().reshape(-1).view(sys.modules["torch"].uint8)
        return f"torch:{str(tensor.dtype).removeprefix('torch.')}", as_bytes
    numpy = importlib.import_module("numpy")
    array = numpy.ascontiguousarray(leaf)
    library = "scalar" if isinstance(leaf, numpy.generic) else library
    if array.dtype.name == "bfloat16":  # Which NumPy can export in no way.
        return "ml_dtypes", array.view("uint16")
    if array.dtype.kind == "c":
        return f"{library}:{array.dtype.str}", array.reshape(-1).view("uint8")
    return library, array


def _outline(tree: Any, path: str, arrays: dict[str, object]) -> object:
    """JSON for `tree`, in which a list is [kind, content]. Arrays go into `arrays`."""
    if library := _library_of(tree):
        name = f"saved/{path}"  # Apart from the replica's buffers, which may have the same paths.
        while name in arrays:
            name += "'"
        library, arrays[name] = _travelling(tree, library)
        return [library, [name, list(tree.shape)]]
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, bytes):
        return ["bytes", tree.hex()]
    if isinstance(tree, Mapping):
        items = [
            [_outline(key, path, arrays), _outline(value, _child(path, key), arrays)]
            for key, value in tree.items()
        ]
        return ["ordered" if isinstance(tree, OrderedDict) else "dict", items]
    if isinstance(tree, list | tuple):
        children = [_outline(child, _child(path, i), arrays) for i, child in enumerate(tree)]
        if hasattr(tree, "_fields"):
            return ["named", [type(tree).__name__, tree._fields, children]]
        return ["list" if isinstance(tree, list) else "tuple", children]
    raise TypeError(
        f"save() gave a {type(tree).__name__} at {path!r}; a state may hold arrays, numbers, "
        "strings, bytes and None, in dicts, lists and tuples"
    )


def _array(library: str, memory: Any, dtype: str, shape: list[int]) -> Any:
    if ":" in library:  # It came as bytes.
        library, dtype = library.split(":")
    if library == "torch":
        torch = importlib.import_module("torch")
        kind = getattr(torch, dtype)
        if 0 in shape:
            return torch.empty(shape, dtype=kind)
        return torch.frombuffer(memory, dtype=kind).reshape(shape)
    array = importlib.import_module("numpy").frombuffer(memory, dtype).reshape(shape)
    if library == "ml_dtypes":
        return array.view(importlib.import_module(library).bfloat16)
    return array[()] if library == "scalar" else array


def _tuple_classes(tree: object) -> Iterator[Any]:
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        yield type(tree)
    if isinstance(tree, Mapping | list | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tuple_classes(child)


def _restore(
    outline: Any,
    array: Callable[[str, str, list[int]], Any],
    classes: Mapping[tuple[str, ...], Any],
) -> Any:
    def restore(part: Any) -> Any:
        return _restore(part, array, classes)

    if not isinstance(outline, list):
        return outline
    kind, content = outline
    if kind in ("dict", "ordered"):
        items = [(restore(key), restore(value)) for key, value in content]
        return dict(items) if kind == "dict" else OrderedDict(items)
    if kind in ("list", "tuple"):
        children = [restore(child) for child in content]
        return children if kind == "list" else tuple(children)
    if kind == "named":
        # A peer chooses no code here: the class is one that this replica's own state has.
        title, fields, children = content
        known = classes.get((title, *fields)) or namedtuple(title, fields)
        return known(*map(restore, children))
    if kind == "bytes":
        return bytes.fromhex(content)
    return array(kind, *content)


def _describe(array: Any) -> str:
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def _is_same_kind(own: Any, theirs: Any) -> bool:
    # An empty list becomes an array of any type, and of one dimension.
    if 0 in (*own.shape, *theirs.shape):
        return True
    return (
        _describe(own).split("[")[0] == _describe(theirs).split("[")[0] and own.ndim == theirs.ndim
    )


def _check_fit(own: object, theirs: object) -> None:
    """Deeper names and all sizes may differ: an optimizer's state comes later, a history grows."""
    if isinstance(own, Mapping) and isinstance(theirs, Mapping):
        mine, others = set(own), set(theirs)
        if not (mine <= others or others <= mine):
            raise FailureError(
                f"this replica's state does not match the job's: it has "
                f"{min(map(repr, mine - others))} where the job has {min(map(repr, others - mine))}"
            )
    arrays = {path: leaf for path, leaf in _leaves(own, "") if _library_of(leaf)}
    for path, leaf in _leaves(theirs, ""):
        if path in arrays and _library_of(leaf) and not _is_same_kind(arrays[path], leaf):
            raise FailureError(
                f"this replica's state does not match the job's: its {path!r} is "
                f"{_describe(arrays[path])}, and the job's is {_describe(leaf)}"
            )


class InPlace:
    """Watches that a program's containers still hold the arrays that its replica uses."""

    def __init__(self, *trees: Mapping[str, object]) -> None:
        self._trees = trees
        self._arrays = self._list()  # Held, so that no other object can come to have their ids.
        self._addresses = [(path, address_of(array)) for path, array in self._arrays]

    def _list(self) -> list[tuple[str, object]]:
        return [leaf for tree in self._trees for leaf in _leaves(tree, "")]

    def check(self) -> None:
        addresses = [(path, address_of(array)) for path, array in self._list()]
        if addresses != self._addresses and (changed := set(addresses) ^ set(self._addresses)):
            raise FailureError(
                f"the state's {min(changed)[0]!r} was replaced, added or removed; change arrays "
                "in place, or give the state as callbacks"
            )


def _writable(array: Any) -> Any:
    """The array itself if it may be written, and else a copy."""
    return array if _library_of(array) == "torch" or array.flags.writeable else array.copy()


def _start_of(array: Any) -> int | None:
    """Where its elements are, if they lie in host memory one after the other."""
    if _library_of(array) == "torch":
        return int(array.data_ptr()) if array.is_cpu and array.is_contiguous() else None
    is_numpy = isinstance(array, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return int(array.ctypes.data) if is_numpy and array.flags.c_contiguous else None


class Callbacks:
    """A program's save and load, as the extension module calls them.

    With `in_place`, all that `save` returns may be written, and must be held until `load` returns.
    """

    def __init__(
        self, save: Callable[[], object], load: Callable[[Any], object], in_place: bool = False
    ) -> None:
        self._save = save
        self._load = load
        self.in_place = in_place
        # By address. Weak, or the host's copies of device arrays would outlast their use.
        self._lent: dict[int | None, weakref.ref[Any]] = {}

    def save(self) -> dict[str, object]:
        arrays: dict[str, object] = {}
        outline = json.dumps(_outline(self._save(), "", arrays)).encode()
        if not self.in_place:
            return {**arrays, _OUTLINE: outline}
        arrays = {name: _writable(array) for name, array in arrays.items()}
        self._lent = {_start_of(array): weakref.ref(array) for array in arrays.values()}
        return {**arrays, _OUTLINE: bytearray(outline)}

    def load(self, received: Received) -> None:
        own = self._save()
        classes = {(each.__name__, *each._fields): each for each in _tuple_classes(own)}
        homes = {
            (_start_of(leaf), _library_of(leaf), _describe(leaf)): leaf
            for _, leaf in _leaves(own, "")
            if self.in_place and _start_of(leaf)
        }

        def array(library: str, name: str, shape: list[int]) -> Any:
            memory, type_name = received[name]
            view = _array(library, memory, _DTYPES[type_name], shape)
            start = _start_of(view)
            if not start or start not in self._lent:
                return view
            if (home := homes.get((start, _library_of(view), _describe(view)))) is not None:
                return home
            return _array(library, _kept(memory, self._lent[start]()), _DTYPES[type_name], shape)

        try:
            state = _restore(json.loads(bytes(received[_OUTLINE][0])), array, classes)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise FailureError(
                "the job's state did not come from a Python save callback; every replica must "
                f"give its state in the same way ({error!r})"
            ) from error
        _check_fit(own, state)
        self._load(state)


def _kept(memory: Any, owner: object | None) -> Any:
    """Makes memory that `save` lent last for as long as the program holds on to it."""
    if owner is None:
        return bytearray(memory)
    kept: Any = (ctypes.c_ubyte * memoryview(memory).nbytes).from_buffer(memory)
    kept.owner = owner
    return kept
