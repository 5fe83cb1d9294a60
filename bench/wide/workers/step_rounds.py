"""Times step loops by turns, in one process."""

import random
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from timing import emit

Loop = Generator[Any, None, None]  # It yields after each step.

WARM_UP_STEPS = 10


def time_loops(
    loops: Mapping[str, Loop],
    task: Mapping[str, Any],
    steps: int,
    wait: Callable[[Any], object] = lambda result: None,
) -> None:
    """Prints each loop's seconds for a step, in each round. All workers take the same turns."""

    def seconds(loop: Loop, count: int) -> float:
        wait(next(loop))  # The workers meet here.
        began = time.perf_counter()
        for _ in range(count - 1):
            next(loop)
        wait(next(loop))
        return (time.perf_counter() - began) / count

    for loop in loops.values():
        seconds(loop, WARM_UP_STEPS)
    order = random.Random(task["seed"])
    figures: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(task["rounds"]):
        for name in order.sample(list(loops), len(loops)):
            figures[name].append(seconds(loops[name], steps))
    emit(**figures)
    for loop in loops.values():
        loop.close()
