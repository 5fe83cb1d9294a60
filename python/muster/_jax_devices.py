"""Shares a node's GPUs among its workers. JAX would have each take most of the first one."""

from __future__ import annotations

import os
import re
from pathlib import Path

import jax

# Where launchers give a worker's number on its node, and the node's workers. `muster.detect` would
# read all variables, and a standby cannot be used if one that an import has read changes.
_PLACES = {
    "LOCAL_RANK": "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID": "MPI_LOCALNRANKS",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
    "SLURM_LOCALID": "SLURM_STEP_TASKS_PER_NODE",  # A list, such as "4(x2),3".
}
_SETTING = "jax_cuda_visible_devices"


def _place_on_node() -> tuple[int, int]:
    for rank, size in _PLACES.items():
        sizes = re.findall(r"(?:^|,)(\d+)", os.environ.get(size, ""))
        if sizes and os.environ.get(rank, "").isdecimal():
            return int(os.environ[rank]), max(map(int, sizes))
    return 0, 1


def _gpus_on_node() -> int:
    """It must not start CUDA, as a standby imports this too."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return sum(each.strip() not in ("", "-1") for each in listed.split(","))


def take_own_gpus() -> None:
    """It has an effect only before JAX first computes anything."""
    if jax.config.read(_SETTING) != "all":
        return
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS") or os.environ.get(_SETTING.upper()):
        jax.config.update(_SETTING, chosen)
        return
    (place, workers), gpus = _place_on_node(), _gpus_on_node()
    if workers < 2 or not gpus:
        return
    if gpus < workers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    each = max(1, gpus // workers)
    jax.config.update(_SETTING, ",".join(str((place * each + i) % gpus) for i in range(each)))
