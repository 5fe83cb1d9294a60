#!/usr/bin/env python3
"""Times a step of Trainer, Lightning and Accelerate on 2 workers, beside torchrun and DDP.

All have fused AdamW. training/frameworks.py also measures saves, and what a kill costs.
"""

import functools
import itertools
import statistics

import suite
from frameworks import FRAMEWORKS, train
from interfaces import ENVIRONMENT, torch_python
from namespaces import isolate
from reno import DEFAULT
from suite import OURS, Cell, Options

MODELS = ((48, 2, 32, 150), (256, 3, 32, 30))  # Width, layers, tokens, and steps to take.


def step_seconds(system: str, worker: list[str]) -> float:
    times = list(train(torch_python(), system, 2, worker, ENVIRONMENT).values())
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times[5:]))


def measure(options: Options) -> None:
    isolate()
    DEFAULT.write_text("reno")  # Muster selects it within a host, so the peers get it too.
    for framework, (width, layers, tokens, steps) in itertools.product(FRAMEWORKS, MODELS):
        width, tokens = options.near(width, multiple=32), options.near(tokens, str(layers))
        input = f"GPT-2 of width {width}, {layers} layers, {tokens} tokens"
        size = width * width * layers * tokens
        if options.wants(cell := Cell(f"{framework.title()} step", "torch", input, size)):
            worker = [framework, f"--model={width},{layers},{tokens}", f"--steps={steps}"]
            systems = {OURS: "muster", "torchrun and DDP": "torchrun"}
            calls = {k: functools.partial(step_seconds, v, worker) for k, v in systems.items()}
            cell.report(options.interleave(calls))


if __name__ == "__main__":
    suite.run(measure, __doc__, rounds=3)
