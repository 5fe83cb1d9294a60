"""The leaves of pytrees: their names, their types, and their way to and from the devices."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from muster._errors import FailureError, InvalidArgumentError

_AVAL, _SHARDING, _COMMITTED = map(operator.attrgetter, ("aval", "sharding", "committed"))
_IS_DELETED = operator.methodcaller("is_deleted")


def is_key(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_number(leaf: object) -> bool:
    return type(leaf) in (bool, int, float)


def type_of(leaf: Any) -> Any:
    return np.asarray(leaf).dtype if is_number(leaf) else getattr(leaf, "dtype", None)


def describe(leaf: Any) -> str:
    return type(leaf).__name__ if is_number(leaf) else f"{leaf.dtype}{list(leaf.shape)}"


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "value"


def names_of(tree: object) -> list[str]:
    """A different name for each leaf. Checkpoints depend on them."""
    names: dict[str, None] = {}
    for path, _ in jax.tree.leaves_with_path(tree):
        name = name_of(path)
        while name in names:
            name += "'"
        names[name] = None
    return list(names)


def check_leaves(leaves: Sequence[Any], structure: Any, what: str) -> None:
    """Raises unless this process can read them all."""

    def name(index: int) -> str:
        return repr(names_of(jax.tree.unflatten(structure, leaves))[index])

    for index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"{what} is being traced; call Muster outside jit, grad and vmap")
        if isinstance(leaf, jax.Array):
            if leaf.is_deleted():
                raise FailureError(
                    f"{what} has a deleted array at {name(index)}; take the state from the loop, "
                    "and donate it only after a commit"
                )
            if not leaf.is_fully_addressable:
                raise InvalidArgumentError(
                    f"{what} has an array at {name(index)} that lies partly in other processes; "
                    "each replica must be a JAX runtime of its own"
                )
        elif not (is_number(leaf) or isinstance(leaf, np.ndarray | np.generic)):
            raise TypeError(
                f"{what} has a {type(leaf).__name__} at {name(index)}; a leaf must be an array, a "
                "bool, an int or a float"
            )


@functools.cache
def _is_on_device(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def _partition(leaves: Sequence[Any], kinds: list[type]) -> tuple[Sequence[Any], Sequence[Any]]:
    if all(map(_is_on_device, set(kinds))):
        return leaves, []
    mask = list(map(_is_on_device, kinds))
    others = itertools.compress(leaves, map(operator.not_, mask))
    return list(itertools.compress(leaves, mask)), list(others)


def partition(leaves: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """JAX's arrays, and the other leaves. No Python code runs for each of them."""
    return _partition(leaves, list(map(type, leaves)))


def any_deleted(arrays: Iterable[Any]) -> bool:
    return any(map(_IS_DELETED, arrays))


class Signature(NamedTuple):
    """All about some leaves but their values. If it is equal, they would pass the same checks."""

    kinds: list[type]
    others: list[tuple[Any, Any]]
    avals: list[Any]
    placement: tuple[list[Any], list[bool]] | None

    def unplaced(self) -> "Signature":
        return Signature(self.kinds, self.others, self.avals, None)


def signature_of(leaves: Sequence[Any], placed: bool = True) -> Signature | None:
    """None if an array is deleted. The placement takes longer to find than all the rest."""
    kinds = list(map(type, leaves))
    arrays, others = _partition(leaves, kinds)
    if any_deleted(arrays):
        return None
    return Signature(
        kinds,
        [(getattr(leaf, "shape", ()), type_of(leaf)) for leaf in others],
        list(map(_AVAL, arrays)),
        (list(map(_SHARDING, arrays)), list(map(_COMMITTED, arrays))) if placed else None,
    )


def leaves_as(structure: Any, tree: object) -> list[Any] | None:
    """Quicker than `flatten`. A result may have subtrees for leaves, which its signature shows."""
    try:
        leaves: list[Any] = structure.flatten_up_to(tree)
    except ValueError:
        return None
    return leaves


def flatten(tree: object, what: str) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree)
    check_leaves(leaves, structure, what)
    return leaves, structure


def start_copies(leaves: Iterable[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype):
            leaf.copy_to_host_async()


def to_host(leaf: Any) -> Any:
    """On a CPU it is a view."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def first_values(leaf: Any, count: int) -> Any:
    return np.asarray(to_host(leaf)).flat[:count]


def to_device(array: Any, like: Any) -> Any:
    """An array that is placed as `like` is, so that jit treats the two alike."""
    if isinstance(like, jax.Array) and not like.committed:
        with jax.default_device(next(iter(like.devices()))):
            return jax.device_put(array)
    return jax.device_put(array, getattr(like, "sharding", None))


def to_device_weakly(host: Any, like: Any) -> Any:
    """A weak type yields in promotion, so it decides the bits of later results."""
    zero = host.dtype.type(0).item()
    if jnp.result_type(zero) != host.dtype:  # No public function makes such an array.
        return to_device(host, like)
    uncommitted = isinstance(like, jax.Array) and not like.committed
    with jax.default_device(next(iter(like.devices())) if uncommitted else None):
        return to_device(jnp.full(host.shape, zero).at[...].set(host), like)


def devices_of(leaf: Any) -> object:
    """Equal for leaves that one computation can take."""
    sharding = getattr(leaf, "sharding", None)
    return getattr(sharding, "mesh", sharding)


def on_devices(function: Callable[..., list[Any]], *columns: Sequence[Any]) -> list[Any]:
    """`function(*columns)`, for a jitted function that makes one result of each row.

    One computation cannot span sets of devices, so each set of the first column gets a call. A call
    for each row would be slow, and so many can deadlock XLA's collectives on a CPU.
    """
    groups: dict[object, list[int]] = {}
    for row, leaf in enumerate(columns[0]):
        groups.setdefault(devices_of(leaf), []).append(row)
    results: list[Any] = [None] * len(columns[0])
    for rows in groups.values():
        found = function(*([column[row] for row in rows] for column in columns))
        for row, result in zip(rows, found, strict=True):
            results[row] = result
    return results
