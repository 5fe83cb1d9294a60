"""Seeds that depend on the work, and not on the member that does it."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator


def mix(*parts: int | str) -> int:
    """A seed of 63 bits. Stored jobs depend on its values."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_host(seed: int) -> None:
    """Seeds the global generators of `random`, and of NumPy and torch's CPU if they are in use."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed >> 31)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def host_preserved() -> Iterator[None]:
    """Puts back the generators that `seed_host` changes."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
