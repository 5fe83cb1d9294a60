#!/usr/bin/env python3
"""Times a training step with no failures, beside DDP on Gloo and torchft.

All contenders live in the same two processes, have the fused AdamW, and take turns in shuffled
order. The limit is the same step with no communication.
"""

import json
from collections.abc import Iterator
from typing import Any

import suite
from setting import ENVIRONMENT, HERE, Command, enter, results_in, run_together
from suite import OURS, Cell, Options

RANKS = 2
LIMIT = "no communication"
PEERS = ("DDP on Gloo", "DDP on Gloo, bucket views", "torchft", "torchft, one allreduce")
INTERFACES = {
    ("step", "torch"): OURS,
    ("step", "torch over TCP"): f"{OURS}, TCP",
    ("step", "DDP on Muster"): "DDP on Muster",
    ("exact step", "torch"): f"{OURS}, exact",
}
GOALS = {
    ("step", "torch", "perceptron"): 1.75,
    ("step", "torch", "ResNet-18"): 1.45,
    ("step", "torch", "small tensors"): 1.4,
    ("exact step", "torch", "perceptron"): 1.1,
}


def models(options: Options) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's kind, its description, and the arguments of its Workload."""
    for kind, parameters in (("small perceptron", 800_000), ("perceptron", 8_000_000)):
        layers = options.random(kind).randint(3, 8)
        width = round(options.near(parameters) ** 0.5 / (layers - 1) ** 0.5)
        text = f"of {layers} hidden layers of {width}"
        yield kind, text, {"name": "perceptron", "sizes": [width, layers]}
    batch = options.near(4, "batch")
    yield "ResNet-18", f"on batches of {batch}", {"name": "resnet18", "batch": batch}
    width = options.near(48, "width")
    yield "small tensors", f"400 of width {width}", {"name": "perceptron", "sizes": [width, 199]}
    yield "CNN", "of 20,586 parameters", {"name": "cnn"}
    yield "transformer", "of 3.2M parameters", {"name": "transformer"}


def measure(options: Options) -> None:
    program: Command = [enter() / "python", suite.WORKERS / "torch_step.py"]
    paths = f"{ENVIRONMENT['PYTHONPATH']}:{HERE}"
    environment = {**ENVIRONMENT, "PYTHONPATH": paths, "RUST_LOG": "off"}
    for kind, text, workload in models(options):
        cells = {
            name: Cell(*key, f"{kind}, {text}", goal=GOALS.get((*key, kind), 1.0))
            for key, name in INTERFACES.items()
        }
        cells = {name: cell for name, cell in cells.items() if options.wants(cell)}
        if not cells:
            continue
        plan = {"workload": workload, "rounds": options.rounds, "names": [*cells, *PEERS, LIMIT]}
        commands = [[*program, str(rank), str(RANKS), json.dumps(plan)] for rank in range(RANKS)]
        (result,) = results_in(run_together(commands, environment, limit=900))
        seconds = result["seconds"]
        for name, cell in cells.items():
            cell.size = result["parameters"] if "perceptron" in kind else None
            cell.report({OURS: seconds[name]} | {n: seconds[n] for n in (*PEERS, LIMIT)}, [LIMIT])


if __name__ == "__main__":
    suite.run(measure, __doc__, rounds=15)
