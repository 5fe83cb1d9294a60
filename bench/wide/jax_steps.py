#!/usr/bin/env python3
"""Times the step loop of `muster.jax`, and what each array of a state adds to an empty step.

One worker runs beside plain jitted JAX, and two beside JAX's own data parallelism on Gloo.
"""

import json
import socket
from typing import Any, NamedTuple

import suite
from programs import MUSTER, ROOT, Command, output_of, results_in, run_together
from setting import ENVIRONMENT
from suite import Cell, Options

BLOCKS = 24  # Of four arrays each.
LIMITS = ("bare loop", "no communication")


class Case(NamedTuple):
    feature: str
    loop: str  # Of the worker's.
    workers: int
    width: int
    goal: float = 1.0


CASES = [
    Case("step", "mean_over", 1, 32, goal=0.7),
    Case("step", "mean_over", 1, 256, goal=0.95),
    *(
        Case(feature, loop, workers, width)
        for feature, loop, counts in [
            ("step", "mean_over", [2]),
            ("step added up by hand", "by_hand", [1, 2]),
            ("exact step", "exact", [1, 2]),
            ("bfloat16 step", "bfloat16", [1, 2]),
            ("nnx step", "nnx", [1]),
        ]
        for workers in counts
        for width in (32, 256)
    ),
]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_worker(script: str, workers: int, options: Options, **task: Any) -> dict[str, list[float]]:
    python = output_of(ROOT / "scripts/python-env", "--frameworks").strip()
    task |= {"seed": options.seed, "rounds": options.rounds}
    flags = [f"-n{workers}", f"--min-replicas={workers}", "--max-restarts=0"]
    worker: Command = [python, suite.WORKERS / script, json.dumps(task)]
    command: Command = [MUSTER, "run", *flags, "--", *worker]
    return results_in(run_together([command], {**ENVIRONMENT, "JAX_PLATFORMS": "cpu"}))[0]


def measure_step(case: Case, options: Options) -> None:
    # The seed changes the blocks' inner widths, and not the model's size.
    drawn = options.near(case.width, "inner width")
    inner = [drawn, 2 * case.width - drawn] * (BLOCKS // 2)
    size = 2 * (case.width + 1) * sum(inner)
    shown = f"{size / 1e6:.1f}M" if size > 1e6 else f"{size / 1e3:.0f}k"
    feature = f"{case.feature} of {case.workers} worker{'s' * (case.workers > 1)}"
    if options.wants(cell := Cell(feature, "JAX", f"{shown} parameters", size, goal=case.goal)):
        task = {"loop": case.loop, "width": case.width, "inner": inner, "address": free_address()}
        cell.report(run_worker("jax_step.py", case.workers, options, **task), LIMITS)


def measure(options: Options) -> None:
    for case in CASES:
        measure_step(case, options)
    for interface, counts in ("Python", (1_000, 10_000, 100_000)), ("JAX", (100, 1_000, 10_000)):
        for count in counts:
            if options.wants(cell := Cell("empty step", interface, f"{count} arrays", count)):
                figures = run_worker("empty_step.py", 1, options, interface=interface, count=count)
                cell.report(figures, LIMITS)


if __name__ == "__main__":
    suite.run(measure, __doc__, rounds=9)
