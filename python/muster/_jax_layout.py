"""How a pytree is laid out in a replica's saved state, and so in a checkpoint.

A layout is a dict:

    version     2
    leaves      Each leaf by its name, in host memory. Of a key, this is its data.
    kinds       By name: "host", "device", "weak" or "key", then the type and shape, and then a
                key's implementation.
    paths       JSON: the keys that lead to each leaf. A position in a sequence is in a list.
    seed        The job's seed.
    positions   The samplers' `Positions`.
    settings    What `_jax_settings` records of the script's initial state.
    attributes  The plain values of nnx modules that the program has changed.
    replaced    For each nnx object and each other leaf, "1" if the program has ever assigned a new
                object in its place.

Version 1 has only leaves and kinds, and holds the bytes of any type but the usual ones.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from muster import _jax_nnx
from muster._errors import FailureError
from muster._jax_leaves import (
    describe,
    is_key,
    is_number,
    names_of,
    start_copies,
    to_device,
    to_device_weakly,
    to_host,
)
from muster._state import load_checkpoint

VERSION = 2

_KEY_TYPES = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def paths_of(tree: object) -> str:
    def plain(entry: Any) -> object:
        if isinstance(entry, jax.tree_util.SequenceKey):
            return [entry.idx]
        key = getattr(entry, "key", None)
        return key if type(key) is int else jax.tree_util.keystr((entry,), simple=True)

    return json.dumps([list(map(plain, path)) for path, _ in jax.tree.leaves_with_path(tree)])


def pack(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The version, the leaves and their kinds."""
    start_copies(leaves.values())
    kinds = {}
    for name, leaf in leaves.items():
        if is_key(leaf):
            kinds[name] = ["key", describe(leaf), str(jax.random.key_impl(leaf))]
        elif isinstance(leaf, jax.Array):
            kinds[name] = ["weak" if leaf.weak_type else "device", describe(leaf)]
        else:
            kinds[name] = ["host", describe(leaf)]
    values = {name: to_host(leaf) for name, leaf in leaves.items()}
    return {"version": VERSION, "leaves": values, "kinds": kinds}


def upgrade(saved: Any) -> dict[str, Any]:
    """The present layout of a state that any release has saved."""
    if not isinstance(saved, dict) or not {"leaves", "kinds"} <= set(saved):
        raise FailureError("the job's state did not come from a muster.jax.Replica")
    if saved.get("version", 1) > VERSION:
        raise FailureError(
            f"the job's state has version {saved['version']} of muster.jax's layout, and this "
            f"release reads up to {VERSION}; upgrade Muster"
        )
    if "version" in saved:
        return saved
    leaves, kinds = saved["leaves"], saved["kinds"]
    for name, (kind, description) in kinds.items():
        dtype, bracket, shape = description.partition("[")
        if kind == "key":
            kinds[name] = [kind, description, _KEY_TYPES.get(dtype)]
        elif bracket and describe(leaves[name]) != description:
            leaves[name] = leaves[name].view(jnp.dtype(dtype)).reshape(json.loads(bracket + shape))
    paths = json.dumps([name.split("/") for name in leaves])
    rest = {"seed": 0, "positions": {}, "settings": None, "attributes": {}, "replaced": None}
    return {"version": VERSION, **saved, "paths": paths, **rest}


def check_fit(own: Mapping[str, Any], saved: Mapping[str, Any], what: str, whose: str) -> None:
    """Raises unless each of the leaves `own` can take the saved one of its name."""
    values, kinds = saved["leaves"], saved["kinds"]
    for name, leaf in own.items():
        if name not in values:
            raise FailureError(f"{what} does not match {whose}: only it has {name!r}")
        if is_number(leaf) or is_number(values[name]):  # jit makes an array of a Python number.
            fits = getattr(leaf, "shape", ()) == np.shape(values[name])
        else:
            fits = describe(leaf) == kinds[name][1]
        if not fits:
            raise FailureError(
                f"{what} does not match {whose}: its {name!r} is {describe(leaf)}, and {whose} is "
                f"{kinds[name][1]}"
            )


def revive(saved: Mapping[str, Any], name: str, like: Any) -> Any:
    """A saved leaf, on the devices of `like`."""
    value, (kind, _, *implementation) = saved["leaves"][name], saved["kinds"][name]
    if kind == "key":
        if isinstance(like, jax.Array):
            like, implementation = jax.random.key_data(like), [jax.random.key_impl(like)]
        return jax.random.wrap_key_data(to_device(value, like), impl=implementation[0])
    # Without jax_enable_x64, a device would keep half of the bits.
    if kind == "host" or jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value
    return (to_device_weakly if kind == "weak" else to_device)(value, like)


def _nest(entries: list[tuple[list[Any], Any]]) -> Any:
    """Dicts and lists, from each leaf with its path."""
    if entries and not entries[0][0]:
        return entries[0][1]
    children: dict[Any, list[tuple[list[Any], Any]]] = {}
    for (key, *rest), leaf in entries:
        children.setdefault(key[0] if isinstance(key, list) else key, []).append((rest, leaf))
    nested = {key: _nest(below) for key, below in children.items()}
    if entries and isinstance(entries[0][0][0], list):
        return [nested.get(index) for index in range(max(nested) + 1)]
    return nested


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Returns the state in a checkpoint, with no job.

    Args:
        path: One checkpoint, or a job's `checkpoint_dir`, of which this takes the newest.
        like: A pytree whose structure and devices the result gets. Its leaves are matched by name,
            so it may lack parts of the state, and they may come from `jax.eval_shape`. The objects
            of `flax.nnx` in it are loaded in place. Without it, the result is in dicts and lists.
    """
    saved = upgrade(load_checkpoint(path).state)
    if like is None:
        leaves = [revive(saved, name, None) for name in saved["leaves"]]
        return _nest(list(zip(json.loads(saved["paths"]), leaves, strict=True)))
    own = dict(zip(names_of(like), jax.tree.leaves(like), strict=True))
    check_fit(own, saved, "the tree `like`", "the checkpoint's")
    leaves = [revive(saved, name, leaf) for name, leaf in own.items()]
    return jax.tree.map(
        lambda old, new: _jax_nnx.overwrite(old, new) if _jax_nnx.is_module(old) else new,
        like,
        jax.tree.unflatten(jax.tree.structure(like), leaves),
        is_leaf=_jax_nnx.is_module,
    )
