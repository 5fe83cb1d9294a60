#!/usr/bin/env python3
"""Times what a replica does with its state: an empty step, hashing, healing and checkpoints.

Healing is all of a new replica's wait for its first step, and so is a load. A write is all that a
lone replica does after its last step. The peers' files have no checksums, while Muster's do.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import suite
from checkpoints import measure as measure_stall
from healing import heal
from interfaces import ENVIRONMENT, NATIVE, julia, muster_run, python, torch
from namespaces import isolate
from programs import BUILD, Command, Result, loopback, results_in, run_together
from reno import DEFAULT
from suite import OURS, Cell, Options, human

INTERFACES = ("C++", "C", "Python", "torch", "Julia")
SHAPES = ((8, 30_000), (400, 120_000))  # Arrays, and the elements of each.
STEPS = 30
BARE = "bare loop"

Figures = dict[tuple[str, str], float]  # By feature, and by interface or peer.


class Shape(NamedTuple):
    arrays: int
    length: int

    @property
    def size(self) -> int:
        return 4 * self.arrays * self.length

    def __str__(self) -> str:
        return f"{human(self.size)} in {self.arrays} arrays"


def replicas(interface: str, shape: Shape, ranks: int, folder: str, **flags: int) -> list[Result]:
    """By rank."""
    workers: dict[str, Callable[[], Command]] = {
        "Python": lambda: python("replica_worker.py"),
        "torch": lambda: torch("replica_worker.py"),
        "Julia": lambda: julia("replica.jl"),
    }
    worker = workers[interface]() if interface in workers else [NATIVE / "replica_native"]
    flags = {"arrays": shape.arrays, "count": shape.length, "hash_interval": 100, **flags}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    launcher = muster_run(ranks, f"--checkpoint-dir={folder}")
    output = run_together([[*launcher, *worker, f"--way={interface}", *words]], ENVIRONMENT)
    return sorted(results_in(output), key=lambda each: each["rank"])


def healing(interface: str, shape: Shape) -> Figures:
    source, healer = replicas(interface, shape, 2, "none", holders=1, steps=STEPS)
    extra = max(source["extra"], healer["extra"])
    return {("healing", interface): healer["first"], ("memory of healing", interface): extra}


def stepping(interface: str, shape: Shape) -> Figures:
    plain, hashed = (
        replicas(interface, shape, 2, "none", holders=2, steps=steps, hash_interval=interval)[0]
        for steps, interval in ((20 * STEPS, 100), (STEPS, 1))
    )
    return {
        ("empty step", interface): plain["step"],
        ("hashing", interface): hashed["step"] - plain["step"],
    }


def checkpointing(interface: str, shape: Shape) -> Figures:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        (writer,) = replicas(interface, shape, 1, folder, holders=1, steps=3)
        (reader,) = replicas(interface, shape, 1, folder, holders=0, steps=5)
    return {
        ("checkpoint write", interface): writer["last"],
        ("checkpoint load", interface): reader["first"],
        ("memory of checkpoints", interface): max(writer["extra"], reader["extra"]),
    }


def peers(part: str, shape: Shape) -> Figures:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        launcher = muster_run(1 if part == "files" else 2, "--restart=all")
        worker = [*torch("state_peers.py"), part, str(shape.arrays), str(shape.length), folder]
        results = results_in(run_together([[*launcher, *worker]], ENVIRONMENT))
    results.sort(key=lambda each: each["seconds"])  # The slower rank's stays.
    figures = {(each["feature"], each["peer"]): each["seconds"] for each in results}
    if part == "heal":
        figures["healing", BARE] = heal(loopback(2), shape.size // 512 * 512, 0)[0]["plain"]
    return figures


# Muster's run, the part of state_peers.py that does the same, and the features that they measure.
RUNS = (
    (stepping, "hash", ("empty step", "hashing")),
    (healing, "heal", ("healing", "memory of healing")),
    (checkpointing, "files", ("checkpoint write", "checkpoint load", "memory of checkpoints")),
)


def measure_shape(options: Options, shape: Shape) -> None:
    for run, part, features in RUNS:
        cells = [
            Cell(feature, interface, str(shape), shape.size, "B" if "memory" in feature else "s")
            for feature in features
            for interface in INTERFACES
        ]
        if not (cells := list(filter(options.wants, cells))):
            continue
        own = {cell.interface: functools.partial(run, cell.interface, shape) for cell in cells}
        rounds = options.interleave({**own, "peers": functools.partial(peers, part, shape)})
        for cell in cells:
            figures = {
                OURS: [each[cell.feature, cell.interface] for each in rounds[cell.interface]]
            }
            for feature, peer in rounds["peers"][0]:
                if feature == cell.feature:
                    figures[peer] = [each[feature, peer] for each in rounds["peers"]]
            cell.report(figures)


def measure_stalls(options: Options, shape: Shape) -> None:
    if options.wants(cell := Cell("checkpoint stall", "torch", str(shape), shape.size)):
        mib = max(1, shape.size >> 20)
        # A step lasts about as long as the write.
        settings = argparse.Namespace(
            mib=mib, tensors=shape.arrays, step_seconds=0.02 + mib / 2000, folder=BUILD
        )

        def stall(system: str) -> float:
            return measure_stall(system, 2, settings)[0]

        systems = {OURS: "muster", "DCP's async_save": "async_save"}
        cell.report(
            options.interleave({k: functools.partial(stall, v) for k, v in systems.items()})
        )


def measure(options: Options) -> None:
    isolate()
    DEFAULT.write_text("reno")  # Muster selects it within a host, so the peers get it too.
    for arrays, length in SHAPES:
        shape = Shape(options.near(arrays), options.near(length))
        measure_shape(options, shape)
        measure_stalls(options, shape)


if __name__ == "__main__":
    suite.run(measure, __doc__, rounds=3)
