"""A program's state, as the extension module reads and writes it."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from muster import _events
from muster._arrays import (
    TYPES,
    address_of,
    describe,
    exported,
    from_memory,
    library_of,
    on_host,
    pinned,
    start_of,
    type_of,
)
from muster._errors import FailureError, InvalidArgumentError
from muster._native import core
from muster._outline import leaves, outline, restore

# The buffer that holds all of a saved state but its arrays, as JSON.
_OUTLINE = "."

# By name: memory, Muster's name for the type, and shape.
Received = Mapping[str, tuple[Any, str, list[int]]]


def flatten(tree: Mapping[str, object], what: str) -> dict[str, object]:
    """Names each array of nested dicts, lists and tuples by its path."""
    arrays: dict[str, object] = {}
    for path, leaf in leaves(tree):
        if path in arrays:
            raise InvalidArgumentError(f"{what} has two entries named {path!r}")
        arrays[path] = leaf
    return arrays


def _is_same_kind(own: Any, theirs: Any) -> bool:
    # An empty list becomes an array of any type, and of one dimension.
    if 0 in (*own.shape, *theirs.shape):
        return True
    return type_of(own) == type_of(theirs) and own.ndim == theirs.ndim


def _mismatch(name: str, own: str, theirs: str) -> FailureError:
    return FailureError(
        f"this replica's state does not match the job's: its {name!r} is {own}, and the job's is "
        f"{theirs}"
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
    arrays = {path: leaf for path, leaf in leaves(own) if library_of(leaf)}
    for path, leaf in leaves(theirs):
        if path in arrays and library_of(leaf) and not _is_same_kind(arrays[path], leaf):
            raise _mismatch(path, describe(arrays[path]), describe(leaf))


class InPlace:
    """Watches that a program's containers still hold the arrays that its replica uses."""

    def __init__(self, *trees: Mapping[str, object]) -> None:
        self._trees = trees
        self._arrays = self._list()  # Held, so that no other object can come to have their ids.
        self._addresses = [(path, address_of(array)) for path, array in self._arrays]

    def _list(self) -> list[tuple[str, object]]:
        return [leaf for tree in self._trees for leaf in leaves(tree)]

    def check(self) -> None:
        addresses = [(path, address_of(array)) for path, array in self._list()]
        if addresses != self._addresses and (changed := set(addresses) ^ set(self._addresses)):
            raise FailureError(
                f"the state's {min(changed)[0]!r} was replaced, added or removed; change arrays "
                "in place, or give the state as callbacks"
            )


def is_strided(array: Any) -> bool:
    """Whether it may be written, but not as one run of host memory."""
    writable = library_of(array) == "torch" or (hasattr(array, "flags") and array.flags.writeable)
    return writable and start_of(array) is None


class StridedArrays:
    """Callbacks for a dict of arrays, of which some travel as copies in C order."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = {
            name: pinned(array) if library_of(array) else on_host(memoryview(array))
            for name, array in arrays.items()
        }

    def save(self) -> dict[str, Any]:
        return {name: exported(on_host(array)) for name, array in self._arrays.items()}

    def load(self, received: Received, checkpoint: str) -> None:
        if odd := set(received) ^ set(self._arrays):
            raise FailureError(f"only one of this replica's state and the job's has {min(odd)!r}")
        for name, array in self._arrays.items():
            memory, type_name, shape = received[name]
            bits, own_type = _typed(exported(on_host(array)))
            if (own_type, list(bits.shape) or [1]) != (TYPES[type_name], shape):
                raise _mismatch(name, describe(array), f"{TYPES[type_name]}{shape}")
            array[...] = from_memory(str(library_of(array)), type_of(array), array.shape, memory)


def _typed(view: Any) -> tuple[Any, str]:
    """The array and the type of what `exported` gave."""
    return (view[0], TYPES[view[1]]) if type(view) is tuple else (view, type_of(view))


def _writable(array: Any) -> Any:
    """The array itself if it may be written, and else a copy."""
    return array if library_of(array) == "torch" or array.flags.writeable else array.copy()


def _restored(received: Received, adopt: Callable[[Any, Any], Any], like: object = None) -> Any:
    """`adopt(memory, make)` gives each array. `make(memory)` is a view of that memory."""

    def array(library: str, dtype: str | None, name: str, shape: list[int]) -> Any:
        def make(memory: Any) -> Any:
            return from_memory(library, dtype or TYPES[received[name][1]], shape, memory)

        return adopt(received[name][0], make)

    try:
        return restore(json.loads(bytes(received[_OUTLINE][0])), array, like)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FailureError(
            "the job's state did not come from a Python save callback; every replica must give "
            f"its state in the same way ({error!r})"
        ) from error


class Callbacks:
    """A program's save and load, as the extension module calls them.

    With `in_place`, all that `save` returns may be written, and must be held until `load` returns.
    """

    def __init__(
        self, save: Callable[[], object], load: Callable[[Any], object], in_place: bool = False
    ) -> None:
        self.set(save, load)
        self.in_place = in_place
        self.loads = 0
        self.source: str | None = None  # The checkpoint that is being loaded, or None for a peer.
        # By address. Weak, or the host's copies of device arrays would outlast their use.
        self._lent: dict[int | None, weakref.ref[Any]] = {}

    def set(
        self,
        save: Callable[[], object],
        load: Callable[[Any], object],
        upgrade: Callable[[Any], Any] = lambda state: state,
    ) -> None:
        """`upgrade` brings a checkpoint of any stored format to the form that `save` gives."""
        self._save, self._load, self.upgrade = save, load, upgrade

    def save(self) -> dict[str, object]:
        arrays: dict[str, Any] = {}
        text = json.dumps(outline(self._save(), "", arrays)).encode()
        views = {
            name: exported(_writable(array) if self.in_place else array)
            for name, array in arrays.items()
        }
        if self.in_place:
            lent = (_typed(view)[0] for view in views.values())
            self._lent = {start_of(array): weakref.ref(array) for array in lent}
        return {**views, _OUTLINE: bytearray(text)}

    def load(self, received: Received, checkpoint: str) -> None:
        own = self._save()
        homes = {
            (start_of(leaf), library_of(leaf), describe(leaf)): leaf
            for _, leaf in leaves(own)
            if self.in_place and start_of(leaf)
        }

        def adopt(memory: Any, make: Callable[[Any], Any]) -> Any:
            view = make(memory)
            start = start_of(view)
            if not start or start not in self._lent:
                return view
            if (home := homes.get((start, library_of(view), describe(view)))) is not None:
                return home
            return make(_kept(memory, self._lent[start]()))

        self.loads += 1
        self.source = checkpoint or None
        state = self.upgrade(_restored(received, adopt, own))
        _check_fit(own, state)
        self._load(state)


def _kept(memory: Any, owner: object | None) -> Any:
    """Makes memory that `save` lent last for as long as the program holds on to it."""
    if owner is None:
        return bytearray(memory)
    kept: Any = (ctypes.c_ubyte * memoryview(memory).nbytes).from_buffer(memory)
    kept.owner = owner
    return kept


class Checkpoint(NamedTuple):
    """What `load_checkpoint` has read.

    Attributes:
        step: The number of steps that the job had done.
        state: Its state after them.
    """

    step: int
    state: Any


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads a checkpoint with no job, and verifies its checksums.

    The state is what the `save` callback gave, or else NumPy's arrays by their names.

    Args:
        path: One checkpoint, or a job's `checkpoint_dir`, of which this takes the newest that is
            not damaged.
    """
    _events.start()
    received, step = core.read_checkpoint(os.fspath(path))
    _events.deliver()
    if _OUTLINE in received:
        return Checkpoint(step, _restored(received, lambda memory, make: make(memory)))
    arrays = {
        name: from_memory("numpy", TYPES[type_name], shape, memory)
        for name, (memory, type_name, shape) in received.items()
    }
    return Checkpoint(step, arrays)
