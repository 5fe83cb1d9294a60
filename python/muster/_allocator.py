"""The one thing that Muster asks of the C library's allocator."""

import functools


@functools.cache
def keep_freed_memory() -> None:
    """Gradients are freed one by one, and glibc would give each back and fault it in again.

    It keeps twice the largest block below 32 MiB that has been freed, unless the user has set a
    limit: see mallopt(3). This block is never touched.
    """
    bytes(31 << 20)
