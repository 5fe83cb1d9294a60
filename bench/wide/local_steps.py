#!/usr/bin/env python3
"""Times a local step of DiLoCo and of LocalSGD at 2 ranks, with its share of the averaging.

The peer is torchft, and the limit is the same step with no averaging. All have fused optimizers.
"""

import itertools
from collections import defaultdict

import suite
from interfaces import ENVIRONMENT
from programs import results_in, run_together
from setting import enter
from suite import Cell, Options

SYNC_EVERY = 10
MODELS = ((3, 100), (100, 64), (4, 900))  # Layers, and their width.


def measure(options: Options) -> None:
    python = str(enter() / "python")
    for (layers, width), method in itertools.product(MODELS, ("DiLoCo", "LocalSGD")):
        widths = [options.near(width, str(each)) for each in range(options.near(layers) + 1)]
        count = sum((inputs + 3) * outputs for inputs, outputs in itertools.pairwise(widths))
        input = f"{count:,} parameters in {4 * len(widths) - 4} tensors"
        size = count if layers < 10 else None  # The deep one's cost is in its many tensors.
        if not options.wants(cell := Cell(f"{method} step", "torch", input, size)):
            continue
        numbers = map(str, (options.rounds, SYNC_EVERY, *widths))
        worker = [python, str(suite.WORKERS / "diloco_worker.py"), method, *numbers]
        place = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        commands = [["env", f"RANK={rank}", *worker] for rank in range(2)]
        times = defaultdict(list)
        for each in results_in(run_together(commands, ENVIRONMENT | place | {"RUST_LOG": "off"})):
            times[each["name"]].append(each["seconds"])
        cell.report(times)


if __name__ == "__main__":
    suite.run(measure, __doc__)
