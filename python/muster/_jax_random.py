"""Random keys and orders of samples, which depend on the job's seed and not on the members."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from muster._jax_leaves import first_values, is_key, on_devices
from muster._sampling import SampleOrder
from muster._seeds import host_preserved, mix

_NUMPY: Any = np.random  # Whose annotations hide the global bit generator.
_SCRATCH = np.random.MT19937(0)


def own_seed(leaves: Mapping[str, Any]) -> int:
    """JAX has no global seed, but a program's own shows in its first weights and keys.

    Settings and zeros are left out, so that another rate or optimizer gets the same data.
    """
    parts = []
    for name, leaf in leaves.items():
        if np.ndim(leaf) or is_key(leaf) or "seed" in name:
            values = first_values(leaf, 16)
            if values.any():
                parts.append(str(values.tolist()))
    generator = _NUMPY.get_bit_generator()
    if generator.seed_seq is None:  # The program has called numpy.random.seed.
        parts.append(str(generator.state["state"]))
    return mix(*parts)


@contextlib.contextmanager
def generators_preserved() -> Iterator[None]:
    """As `host_preserved`, and a later `own_seed` does not mistake Muster's seeds."""
    with host_preserved():
        own = _NUMPY.get_bit_generator()
        _NUMPY.set_bit_generator(_SCRATCH)
        try:
            yield
        finally:
            _NUMPY.set_bit_generator(own)


def _fold_each(keys: list[Any], words: Any) -> list[Any]:
    def fold(key: Any) -> Any:
        if key.ndim:
            return jax.vmap(fold)(key)
        return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])

    return [fold(key) for key in keys]


_fold = jax.jit(_fold_each)
_key = jax.jit(lambda words: _fold_each([jax.random.key(0)], words)[0])


def _words(seed: int) -> Any:
    return np.array(divmod(seed, 2**32), np.uint32)


def folded(keys: Sequence[Any], seed: int) -> list[Any]:
    words = _words(seed)
    return on_devices(lambda some: _fold(some, words), keys)


def key_of(seed: int) -> jax.Array:
    key: jax.Array = _key(_words(seed))
    if isinstance(key, jax.core.Tracer):
        raise TypeError(
            "step.key() is being traced, and would never change; call it outside jit, and pass "
            "the key as an argument"
        )
    return key


class Sampler(SampleOrder):
    """Gives `Step.mean_over` and `Step.micro_batches` the indices of each micro-batch's samples.

    The epochs' samples form one stream, of which each step takes the next `micro_batches` batches
    of `batch_size`. The replica keeps the place in it. `len(sampler)` is the steps in an epoch.

    Args:
        dataset: The number of samples, or anything of that length.
        batch_size: The samples in one micro-batch.
        micro_batches: The micro-batches in one step, over all members together.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes those orders, and must be the same on every worker. The default is the job's.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        micro_batches: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        dataset = range(dataset) if isinstance(dataset, int) else dataset
        if isinstance(dataset, Mapping | tuple) or not isinstance(dataset, Sized):
            raise TypeError(
                f"dataset is a {type(dataset).__name__}, whose length does not count samples; give "
                "one array of them, or their number"
            )
        super().__init__(dataset, batch_size, micro_batches, shuffle, seed)

    def _permutation(self, seed: int) -> Any:
        # Unlike Generator's, these values are the same in every release of NumPy.
        return np.random.RandomState(_words(seed)).permutation(self._size)
