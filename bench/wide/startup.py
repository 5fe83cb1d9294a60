#!/usr/bin/env python3
"""Times a whole job whose ranks connect and then end, beside the peers' launchers; and imports."""

import functools
import time
from collections.abc import Mapping

import suite
from contenders import Field, intel_default, mpich, open_mpi
from interfaces import (
    ENVIRONMENT,
    bare_julia,
    collectives_worker,
    muster_run,
    through_mpi4py,
    torch,
    torch_python,
)
from namespaces import isolate
from programs import Command, run_together
from suite import OURS, Cell, Options

BARE = "bare loop"

Launch = tuple[list[Command], Mapping[str, str]]


def seconds_for(launch: Launch) -> float:
    began = time.perf_counter()
    run_together(*launch)
    return time.perf_counter() - began


def launches(interface: str, ranks: int) -> dict[str, Launch]:
    if interface == "torch":
        python, *worker = torch("collectives_worker.py")
        flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        torchrun = [python, "-m", "torch.distributed.run", *flags]
        own = [*muster_run(ranks, "--restart=all"), python, *worker, "muster/auto"]
        return {
            OURS: ([own], ENVIRONMENT),
            "torchrun and Gloo": ([[*torchrun, *worker, "gloo"]], ENVIRONMENT),
            BARE: ([[python, "-c", "import torch"]] * ranks, ENVIRONMENT),
        }
    found: dict[str, Launch] = {
        OURS: ([[*muster_run(ranks), *collectives_worker(interface)]], ENVIRONMENT)
    }
    if interface == "Julia":
        return found | {BARE: ([[*bare_julia(), "-e", "0"]] * ranks, ENVIRONMENT)}
    where = Field(ranks, "shm")
    for peer in (intel_default(where), next(open_mpi(where)), list(mpich(where))[:2][-1]):
        if each := through_mpi4py(peer) if interface == "Python" else peer:
            found[each.library] = [each.command], each.environment
    return found


def import_seconds(module: str, before: str) -> float:
    timed = f"t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(run_together([[torch_python(), "-c", f"import {before}; {timed}"]], ENVIRONMENT))


def measure(options: Options) -> None:
    isolate()
    for interface in ("C", "Python", "torch", "Julia"):
        most = options.near(20 if interface in ("C", "Python") else 10)
        for ranks in (2, most):
            if options.wants(cell := Cell("start-up", interface, f"{ranks} ranks", ranks)):
                for launch in launches(interface, 2).values():
                    seconds_for(launch)  # Compiles the modules, and reads the files.
                calls = {
                    name: functools.partial(seconds_for, launch)
                    for name, launch in launches(interface, ranks).items()
                }
                cell.report(options.interleave(calls))

    for interface, module, before in (
        ("Python", "muster", "time"),
        ("torch", "muster.torch", "time, torch"),
    ):
        if options.wants(cell := Cell("import", interface, module)):
            call = functools.partial(import_seconds, module, before)
            call()
            cell.report(options.interleave({OURS: call}))


if __name__ == "__main__":
    suite.run(measure, __doc__, rounds=3)
