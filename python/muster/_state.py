"""A program's state, as the extension module reads and writes it."""

import copy
import ctypes
import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from muster import _events
from muster._arrays import (
    TYPES,
    describe,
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
from muster._sharded import ShardedArray, local_of, with_local
from muster._state_buffers import (
    Lent,
    Received,
    lend,
    received_from,
    wait_for_devices,
    within_reach,
)

# The buffer that holds all of a saved state but its arrays, as JSON.
_OUTLINE = "."

# By name, the fields of a `Received`.
Buffers = Mapping[str, tuple[Any, ...]]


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


def is_strided(leaf: Any) -> bool:
    """Whether it may be written, but not as one run of host memory."""
    array = local_of(leaf)
    writable = library_of(array) == "torch" or (hasattr(array, "flags") and array.flags.writeable)
    return writable and start_of(array) is None


def lend_for_good(arrays: Mapping[str, Any]) -> dict[str, Lent]:
    return {name: lend(with_local(leaf, pinned(local_of(leaf)))) for name, leaf in arrays.items()}


class StridedArrays:
    """Callbacks for a dict of arrays, of which some are on a device or travel as copies."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        def held(array: Any) -> Any:
            return pinned(array) if library_of(array) else on_host(memoryview(array))

        self._arrays = {
            name: with_local(leaf, held(local_of(leaf))) for name, leaf in arrays.items()
        }

    def save(self) -> dict[str, Lent]:
        lent = {name: lend(within_reach(leaf)) for name, leaf in self._arrays.items()}
        wait_for_devices(lent.values())
        return lent

    def allocate(self, wanted: Buffers) -> dict[str, Lent]:
        return {}

    def load(self, buffers: Buffers, checkpoint: str) -> None:
        if odd := set(buffers) ^ set(self._arrays):
            raise FailureError(f"only one of this replica's state and the job's has {min(odd)!r}")
        for name, theirs in received_from(buffers).items():
            if theirs.memory is None:
                continue
            array, own = local_of(self._arrays[name]), lend(within_reach(self._arrays[name]))
            own_type = TYPES[own.type] if own.type else type_of(own.array)
            if (own_type, list(own.array.shape) or [1]) != (TYPES[theirs.type], theirs.shape):
                raise _mismatch(name, describe(array), f"{TYPES[theirs.type]}{theirs.shape}")
            library = str(library_of(array))
            array[...] = from_memory(library, type_of(array), array.shape, theirs.memory)


def _writable(leaf: Any) -> Any:
    """The array itself if it may be written, and else a copy."""
    array = local_of(leaf)
    return leaf if library_of(array) == "torch" or array.flags.writeable else copy.deepcopy(leaf)


# From a buffer's name, and what makes an array of the right kind from memory or another array.
_Adopt = Callable[[str, Callable[[Any], Any]], Any]


def _restored(received: Mapping[str, Received], adopt: _Adopt, like: object = None) -> Any:
    sharded = {f"saved/{path}" for path, leaf in leaves(like) if isinstance(leaf, ShardedArray)}

    def array(library: str, dtype: str | None, name: str, shape: list[int]) -> Any:
        theirs, axes = received[name], len(shape)
        dtype = dtype or TYPES[theirs.type]
        own_shape = theirs.shape[:axes] if theirs.global_shape else shape

        def make(memory: Any) -> Any:
            if library_of(memory) == "torch":
                kind = getattr(sys.modules["torch"], dtype)
                return memory.reshape(-1).view(kind).reshape(own_shape)
            return from_memory(library, dtype, own_shape, memory)

        part = adopt(name, make)
        if theirs.global_shape and (name in sharded or theirs.shape != theirs.global_shape):
            return ShardedArray(part, theirs.global_shape[:axes], theirs.offset[:axes])
        return ShardedArray(part, shape, [0] * axes) if name in sharded else part

    try:
        return restore(json.loads(bytes(received[_OUTLINE].memory)), array, like)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FailureError(
            "the job's state did not come from a Python save callback; every replica must give "
            f"its state in the same way ({error!r})"
        ) from error


class Hints(Protocol):
    """What a framework knows about a state's arrays, by their buffers' names."""

    def is_replicated(self, name: str) -> bool: ...
    def changes_in_step(self, name: str, array: Any) -> bool: ...
    def allocate(self, name: str, dtype: str, shape: Sequence[int]) -> Any:
        """A place for the array of that whole shape, or for this rank's part of it. Or None."""


class Callbacks:
    """A program's save and load, as the extension module calls them.

    With `in_place`, all that `save` returns may be written, and must be held until `load` returns.
    """

    def __init__(
        self, save: Callable[[], object], load: Callable[[Any], object], in_place: bool = False
    ) -> None:
        self.set(save, load)
        self.in_place = in_place
        self.hints: Hints | None = None
        self.loads = 0
        self.source: str | None = None  # The checkpoint that is being loaded, or None for a peer.
        # Weak, or the host's copies of device arrays would outlast their use.
        self._lent: dict[int | None, weakref.ref[Any]] = {}  # By address.
        self._on_device: dict[str, weakref.ref[Any]] = {}
        self._allocated: dict[str, Any] = {}
        self._is_sharded = False

    def set(
        self,
        save: Callable[[], object],
        load: Callable[[Any], object],
        upgrade: Callable[[Any], Any] = lambda state: state,
    ) -> None:
        """`upgrade` brings a checkpoint of any stored format to the form that `save` gives."""
        self._save, self._load, self.upgrade = save, load, upgrade

    def save(self) -> dict[str, Lent]:
        self._allocated = {}
        arrays: dict[str, Any] = {}
        text = json.dumps(outline(self._save(), "", arrays)).encode()
        self._is_sharded = any(isinstance(each, ShardedArray) for each in arrays.values())
        lent = {name: self._lend(name, within_reach(leaf)) for name, leaf in arrays.items()}
        wait_for_devices(lent.values())
        if self.in_place:
            refs = [(name, each, weakref.ref(each.array)) for name, each in lent.items()]
            self._lent = {start_of(each.array): ref for _, each, ref in refs}
            self._on_device = {name: ref for name, each, ref in refs if each.device is not None}
        rest = Lent(bytearray(text))
        return {**lent, _OUTLINE: rest.as_replicated() if self._is_sharded else rest}

    def _lend(self, name: str, leaf: Any) -> Lent:
        lent = lend(_writable(leaf) if self.in_place else leaf)
        if self.hints is None:
            return lent
        if self._is_sharded and not lent.global_shape and self.hints.is_replicated(name):
            lent = lent.as_replicated()
        if self.hints.changes_in_step(name, lent.array):
            lent = lent._replace(changes_in_step=True)
        return lent

    def allocate(self, wanted: Buffers) -> dict[str, Lent]:
        own: dict[str, Any] = {}
        if self._is_sharded and not self.in_place:
            outline(self._save(), "", own)
        lent = {}
        for name, theirs in received_from(wanted).items():
            dtype, shape = TYPES[theirs.type], theirs.global_shape or theirs.shape
            leaf = own.get(name)
            if isinstance(leaf, ShardedArray):
                fits = list(leaf.shape) == shape and type_of(leaf.local) == dtype
                leaf = with_local(leaf, _new_like(leaf.local)) if fits else None
            else:
                leaf = self.hints and self.hints.allocate(name, dtype, shape)
            if leaf is not None:
                lent[name] = lend(leaf)
                self._allocated[name] = lent[name].array
        wait_for_devices(lent.values())
        return lent

    def load(self, buffers: Buffers, checkpoint: str) -> None:
        own, received = self._save(), received_from(buffers)
        allocated, self._allocated = self._allocated, {}
        homes = {
            (start_of(array), library_of(array), describe(array)): array
            for array in (local_of(leaf) for _, leaf in leaves(own))
            if self.in_place and start_of(array)
        }

        def adopt(name: str, make: Callable[[Any], Any]) -> Any:
            if (memory := received[name].memory) is None:
                return make(allocated[name] if name in allocated else self._on_device[name]())
            view = make(memory)
            start = start_of(view)
            if start and name in allocated and start == start_of(allocated[name]):
                return make(allocated[name])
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


def _new_like(array: Any) -> Any:
    """In host memory."""
    return from_memory(
        str(library_of(array)), type_of(array), list(array.shape), bytearray(array.nbytes)
    )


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

    The state is what the `save` callback gave, or else NumPy's arrays by their names. Sharded
    arrays come whole.

    Args:
        path: One checkpoint, or a job's `checkpoint_dir`, of which this takes the newest that is
            not damaged.
    """
    _events.start()
    buffers, step = core.read_checkpoint(os.fspath(path))
    _events.deliver()
    received = received_from(buffers)
    if _OUTLINE in received:
        return Checkpoint(step, _restored(received, lambda name, make: make(received[name].memory)))
    arrays = {
        name: from_memory("numpy", TYPES[each.type], each.shape, each.memory)
        for name, each in received.items()
    }
    return Checkpoint(step, arrays)
