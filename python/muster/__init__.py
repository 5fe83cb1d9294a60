"""Fault-tolerant distributed training.

`Replica` is the step loop that survives the death of workers. `init` connects a process to the
other ranks of its job, and gives it a key-value store, barriers and collectives.
"""

from muster._calls import Work
from muster._collectives import CallRecord, Communicator, ExactSum, Listener
from muster._coordination import CoordinationClient, CoordinationService
from muster._detection import Detector, Placement, Reading, default_detectors, detect
from muster._errors import (
    AlreadyExistsError,
    DeadlineError,
    FailureError,
    InvalidArgumentError,
    JobFinished,
    Left,
    MusterError,
    OutOfRangeError,
)
from muster._job import Job, init, is_initialized, shutdown
from muster._native import core as _core_module
from muster._replica import Replica
from muster._sharded import ShardedArray
from muster._shared_array import shared_array
from muster._state import Checkpoint, load_checkpoint
from muster._step import Step
from muster._store import Store

__version__: str = _core_module.version

__all__ = [
    "AlreadyExistsError",
    "CallRecord",
    "Checkpoint",
    "Communicator",
    "CoordinationClient",
    "CoordinationService",
    "DeadlineError",
    "Detector",
    "ExactSum",
    "FailureError",
    "InvalidArgumentError",
    "Job",
    "JobFinished",
    "Left",
    "Listener",
    "MusterError",
    "OutOfRangeError",
    "Placement",
    "Reading",
    "Replica",
    "ShardedArray",
    "Step",
    "Store",
    "Work",
    "default_detectors",
    "detect",
    "init",
    "is_initialized",
    "load_checkpoint",
    "shared_array",
    "shutdown",
]

# Tracebacks, help() and pickles then show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
