"""Moves the leaves of pytrees to the host and back. A tree's structure never travels."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from muster._errors import FailureError, InvalidArgumentError

_SCALARS = (bool, int, float)

# What a replica's state can name. Any other type travels as its bytes.
_NAMED_TYPES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_scalar(leaf: object) -> bool:
    return type(leaf) in _SCALARS


def _describe(leaf: Any) -> str:
    return type(leaf).__name__ if _is_scalar(leaf) else f"{leaf.dtype}{list(leaf.shape)}"


def named_leaves(tree: object, what: str) -> dict[str, Any]:
    """The leaves by their paths, each checked to be one that this process can read."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        while name in leaves:
            name += "'"
        leaves[name] = leaf
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"{what} is being traced; call Muster outside jit, grad and vmap")
        if isinstance(leaf, jax.Array):
            if leaf.is_deleted():
                raise FailureError(
                    f"{what} has a deleted array at {name!r}; take the state from the loop, and "
                    "donate it only after a commit"
                )
            if not leaf.is_fully_addressable:
                raise InvalidArgumentError(
                    f"{what} has an array at {name!r} that lies partly in other processes; each "
                    "replica must be a JAX runtime of its own"
                )
        elif not (_is_scalar(leaf) or isinstance(leaf, np.ndarray | np.generic)):
            raise TypeError(
                f"{what} has a {type(leaf).__name__} at {name!r}; a leaf must be an array, a bool, "
                "an int or a float"
            )
    return leaves


def _start_copies(leaves: Iterable[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not _is_key(leaf):
            leaf.copy_to_host_async()


def _to_device(host: Any, like: Any, weak: bool) -> Any:
    """An array that is placed as `like` is, so that jit treats the two alike."""
    placed = isinstance(like, jax.Array)
    if placed and like.committed:
        array = jax.device_put(host, like.sharding)
    else:
        with jax.default_device(next(iter(like.devices())) if placed else None):
            array = jax.device_put(host)
    if not weak:
        return array
    # A weak type yields in promotion, so it decides the bits of later results.
    weakly = jnp.full(host.shape, host.dtype.type(0).item()).at[...].set(array)
    return jax.device_put(weakly, like.sharding) if placed and like.committed else weakly


def check_successor(old: object, new: object) -> None:
    """A restarted process must be able to take any later state into its initial one."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        raise InvalidArgumentError(
            f"the new state's structure is {jax.tree.structure(new)}, and it was "
            f"{jax.tree.structure(old)}"
        )
    leaves = named_leaves(new, "the new state")
    for (name, after), before in zip(leaves.items(), jax.tree.leaves(old), strict=True):
        if _is_scalar(before) or _is_scalar(after):  # jit makes an array of a Python number.
            fits = np.shape(before) == np.shape(after)
        else:
            fits = (before.shape, before.dtype) == (after.shape, after.dtype)
        if not fits:
            raise InvalidArgumentError(
                f"the new state's {name!r} is {_describe(after)}, and it was {_describe(before)}; "
                "a leaf must keep the shape and type that it starts with"
            )


def pack(tree: object) -> dict[str, Any]:
    """The tree as a replica's `save` gives it. On a CPU the arrays are views."""
    leaves = named_leaves(tree, "the state")
    _start_copies(leaves.values())
    values, kinds = {}, {}
    for name, leaf in leaves.items():
        value, kind = leaf, "host"
        if _is_key(leaf):
            value, kind = np.asarray(jax.random.key_data(leaf)), "key"
        elif isinstance(leaf, jax.Array):
            value, kind = np.asarray(leaf), "weak" if leaf.weak_type else "device"
        if not _is_scalar(value) and value.dtype.name not in _NAMED_TYPES:
            value = np.ravel(value).view(np.uint8)
        values[name], kinds[name] = value, [kind, _describe(leaf)]
    return {"leaves": values, "kinds": kinds}


def unpack(packed: dict[str, Any], like: object) -> Any:
    """What `pack` gave elsewhere, in the structure of `like`, whose JAX arrays are deleted."""
    own = named_leaves(like, "the state")
    if set(packed) != {"leaves", "kinds"}:
        raise FailureError("the job's state did not come from a muster.jax.Replica")
    values, kinds = packed["leaves"], packed["kinds"]
    if odd := set(own) ^ set(values):
        owner = "it" if min(odd) in own else "the job's"
        raise FailureError(
            f"this replica's state does not match the job's: only {owner} has {min(odd)!r}"
        )
    for name, leaf in own.items():
        scalar = _is_scalar(leaf) or _is_scalar(values[name])
        theirs = kinds[name][1]
        if np.shape(leaf) != np.shape(values[name]) if scalar else _describe(leaf) != theirs:
            raise FailureError(
                f"this replica's state does not match the job's: its {name!r} is "
                f"{_describe(leaf)}, and the job's is {theirs}"
            )

    # One array may stand at several places. It goes after the last, so that a device never has to
    # hold two states.
    last_use = {id(leaf): name for name, leaf in own.items()}
    leaves = []
    for name, leaf in own.items():
        leaves.append(_revive(values[name], kinds[name][0], leaf))
        if isinstance(leaf, jax.Array) and last_use[id(leaf)] == name:
            leaf.delete()
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _revive(value: Any, kind: str, like: Any) -> Any:
    if kind == "key":
        data = _to_device(value, jax.random.key_data(like), weak=False)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    if not (_is_scalar(value) or _is_scalar(like) or like.dtype.name in _NAMED_TYPES):
        value = value.view(like.dtype).reshape(like.shape)
    return value if kind == "host" else _to_device(value, like, weak=kind == "weak")


class Flat:
    """A tree of numbers, with its leaves laid end to end in one host array for each type.

    With `floating`, the types are float64 for what is so already, and float32 for the rest.
    """

    def __init__(self, tree: object, what: str, floating: bool = False) -> None:
        named = named_leaves(tree, what)
        self._structure = jax.tree.structure(tree)
        self._leaves = list(named.values())
        _start_copies(self._leaves)
        self._spans: list[tuple[str, slice]] = []
        sizes: dict[str, int] = {}
        for name, leaf in named.items():
            dtype = np.asarray(leaf).dtype if _is_scalar(leaf) else leaf.dtype
            if dtype.name not in _NAMED_TYPES or (dtype.name == "bool" and not floating):
                raise InvalidArgumentError(f"{what} has {dtype} at {name!r}, which has no sum")
            group = "float32" if floating and dtype.name != "float64" else dtype.name
            start = sizes.get(group, 0)
            sizes[group] = start + math.prod(np.shape(leaf))
            self._spans.append((group, slice(start, sizes[group])))
        self.arrays = {group: np.empty(sizes[group], jnp.dtype(group)) for group in sorted(sizes)}
        for leaf, part in zip(self._leaves, self._parts(), strict=True):
            part[...] = np.asarray(leaf)

    def _parts(self) -> Sequence[NDArray[Any]]:
        return [
            self.arrays[group][span].reshape(np.shape(leaf))
            for leaf, (group, span) in zip(self._leaves, self._spans, strict=True)
        ]

    def tree(self, types_of: object = None) -> Any:
        """The arrays' contents, as leaves like the tree's or those of `types_of`.

        They may share the arrays' memory.
        """
        models = self._leaves if types_of is None else jax.tree.leaves(types_of)
        leaves = []
        for model, part in zip(models, self._parts(), strict=True):
            if _is_scalar(model):
                leaves.append(part.item())
                continue
            if jnp.issubdtype(model.dtype, jnp.floating):
                part = part.astype(model.dtype, copy=False)
            on_device = isinstance(model, jax.Array)
            leaves.append(_to_device(part, model, weak=False) if on_device else part[()])
        return jax.tree.unflatten(self._structure, leaves)
