"""Turns nested values into JSON and named arrays, and back. Nothing travels as a pickle.

The JSON is the value's *outline*. A list in it is [kind, content].
"""

import importlib
import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from muster._arrays import from_memory, library_of, on_host, to_bytes, type_of
from muster._sharded import ShardedArray, local_of, with_local

# From an array's library, type, name and shape. The type is None if its buffer's is meant.
MakeArray = Callable[[str, str | None, str, list[int]], Any]


def _child(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def leaves(tree: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested dicts, lists and tuples, with its path."""
    if isinstance(tree, Mapping | list | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, _child(path, key))
    else:
        yield path, tree


def _array_outline(leaf: Any, library: str, path: str, arrays: dict[str, Any]) -> object:
    """A sharded one has the outline of the whole, so that either opens as the other."""
    array = local_of(leaf)
    if library == "torch" and array.layout != sys.modules["torch"].strided:
        entries = array.detach().to_sparse()
        parts = outline({"indices": entries._indices(), "values": entries._values()}, path, arrays)
        layout = str(array.layout).removeprefix("torch.")
        return ["sparse", [parts, list(array.shape), entries.is_coalesced(), layout]]
    name = f"saved/{path}"  # Apart from the replica's buffers, which may have the same paths.
    while name in arrays:
        name += "'"
    converted = array if library == "torch" else on_host(array)
    arrays[name] = with_local(leaf, converted)
    if library == "numpy" and isinstance(array, sys.modules["numpy"].generic):
        library = "scalar"
    return [f"{library}:{type_of(converted)}", [name, list(leaf.shape)]]


def outline(tree: Any, path: str, arrays: dict[str, Any]) -> object:
    """JSON for `tree`. Its arrays go into `arrays`."""
    if tree is None or type(tree) in (bool, int, float, str):
        return tree
    if library := library_of(local_of(tree)):
        return _array_outline(tree, library, path, arrays)
    if isinstance(tree, int | float | str):
        return tree
    if isinstance(tree, bytes):
        return ["bytes", tree.hex()]
    if isinstance(tree, Mapping):
        items = [
            [outline(key, path, arrays), outline(value, _child(path, key), arrays)]
            for key, value in tree.items()
        ]
        return ["ordered" if isinstance(tree, OrderedDict) else "dict", items]
    if isinstance(tree, list | tuple):
        children = [outline(child, _child(path, i), arrays) for i, child in enumerate(tree)]
        if hasattr(tree, "_fields"):
            return ["named", [type(tree).__name__, tree._fields, children]]
        return ["list" if isinstance(tree, list) else "tuple", children]
    raise TypeError(
        f"the {type(tree).__name__} at {path!r} cannot be saved or sent; Muster takes arrays, "
        "numbers, strings, bytes and None, in dicts, lists and tuples"
    )


def _tuple_classes(tree: object) -> Iterator[Any]:
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        yield type(tree)
    if isinstance(tree, Mapping | list | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tuple_classes(child)


def _sparse(parts: Any, shape: list[int], coalesced: bool, layout: str) -> Any:
    torch = importlib.import_module("torch")
    entries = torch.sparse_coo_tensor(
        parts["indices"], parts["values"], shape, is_coalesced=coalesced, check_invariants=True
    )
    return entries.to_sparse(layout=getattr(torch, layout))


def restore(whole: Any, array: MakeArray, like: object = None) -> Any:
    """The reverse of `outline`. A peer chooses no code: named tuples get the classes in `like`."""
    classes = {(each.__name__, *each._fields): each for each in _tuple_classes(like)}

    def value(part: Any) -> Any:
        if not isinstance(part, list):
            return part
        kind, content = part
        if kind in ("dict", "ordered"):
            items = [(value(key), value(child)) for key, child in content]
            return dict(items) if kind == "dict" else OrderedDict(items)
        if kind in ("list", "tuple"):
            children = [value(child) for child in content]
            return children if kind == "list" else tuple(children)
        if kind == "named":
            title, fields, children = content
            known = classes.get((title, *fields)) or namedtuple(title, fields)
            return known(*map(value, children))
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind == "sparse":
            return _sparse(value(content[0]), *content[1:])
        # Checkpoints may have this name, and no type for the usual arrays.
        library, _, dtype = ("numpy:bfloat16" if kind == "ml_dtypes" else kind).partition(":")
        return array(library, dtype or None, *content)

    return value(whole)


def encode(tree: object) -> bytes:
    """A line of JSON, and then the arrays' bytes."""
    arrays: dict[str, Any] = {}
    whole = outline(tree, "", arrays)
    if any(isinstance(each, ShardedArray) for each in arrays.values()):
        raise TypeError("a ShardedArray can be in a replica's state, but cannot be sent")
    head = whole, {name: each.nbytes for name, each in arrays.items()}
    return b"".join([json.dumps(head).encode(), b"\n", *map(to_bytes, arrays.values())])


def decode(data: bytes) -> Any:
    """A copy of what `encode` got, with its arrays in host memory."""
    start = data.index(b"\n") + 1
    whole, sizes = json.loads(data[:start])
    parts = {}
    for name, size in sizes.items():
        parts[name] = bytearray(memoryview(data)[start : start + size])
        start += size
    return restore(
        whole,
        lambda library, dtype, name, shape: from_memory(library, str(dtype), shape, parts[name]),
    )
