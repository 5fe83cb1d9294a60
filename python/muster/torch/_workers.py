"""The processes of a data loader."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from muster._seeds import seed_host


def _start_worker(owner: int, own: Callable[[int], object] | None, worker: int) -> None:
    """A SIGTERM to the whole process group must leave the loader's workers for the last step."""

    def obey_owner_alone() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != owner:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_owner_alone, daemon=True).start()
    if own is not None:
        own(worker)


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    own = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), own)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = own


def _seed_for(indices: Any, seed: int) -> Any:
    seed_host(seed)
    return indices


class _Seeding:
    """A loader's worker unpickles the indices of a batch just before it fetches them."""

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_for, self._arguments


def seeded(indices: Any, seed: int | None, loader: DataLoader[Any]) -> Any:
    """What a sampler yields, so that the process which fetches these indices is seeded first."""
    if seed is None:
        return indices
    return _Seeding(indices, seed) if loader.num_workers else _seed_for(indices, seed)
