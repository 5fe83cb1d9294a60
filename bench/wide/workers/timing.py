"""What the workers in Python share."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

BATCH_SECONDS = 0.01

Call = Callable[[], object]


def median_seconds(calls: Sequence[Call], slowest: Callable[[float], float]) -> float:
    """For one of the calls, which take turns. `slowest` gives the most of the ranks' values.

    It is the method of src/cli/bench/method.h.
    """

    def time_batch(repeats: int) -> float:
        batch = list(calls) * repeats
        slowest(0.0)
        began = time.perf_counter()
        for call in batch:
            call()
        return slowest(time.perf_counter() - began)

    repeats = 1
    while (seconds := time_batch(repeats)) < BATCH_SECONDS / 2:
        repeats *= int(min(BATCH_SECONDS / seconds, 8))
    return statistics.median(time_batch(repeats) for _ in range(3)) / repeats / len(calls)


def bind_to_processor(rank: int, ranks: int) -> None:
    """Gives this thread a processor of its own, if there is one for every rank."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= ranks:
        os.sched_setaffinity(0, {cores[rank]})


def resident_bytes(kind: str) -> int:
    """`kind` is VmRSS, or VmHWM for the peak."""
    found = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def emit(**result: object) -> None:
    sys.stdout.write(json.dumps(result) + "\n")  # In one write, as the ranks share the file.
    sys.stdout.flush()
