"""Runs members on threads of one process, each with a GPU of the stand-in's."""

import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "frameworks"))

from threads import on_ranks

HANG_SECONDS = 60  # Only a hang takes this long.


def on_gpus(count, program, **options):
    """The results of `program(rank, options)`. Each rank's current device has its number."""

    def run(rank, place):
        torch.cuda.set_device(rank)
        # No timeout of NCCL's may be what ends a wait.
        return program(rank, {**place, "collective_timeout": 3600, "hash_interval": 0, **options})

    return on_ranks(count, run)


def await_true(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)
