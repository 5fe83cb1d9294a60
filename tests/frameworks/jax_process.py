"""One process of a JAX runtime that `muster.jax.initialize` starts. It prints what it found."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.sharding import NamedSharding, PartitionSpec

import muster.jax

if "init-first" in sys.argv:
    muster.init(heartbeat_timeout=600)
job = muster.jax.initialize()
assert (jax.process_index(), jax.process_count()) == (job.rank, job.world_size)

split = NamedSharding(jax.make_mesh((job.world_size,), ("ranks",)), PartitionSpec("ranks"))
whole = jax.make_array_from_process_local_data(split, np.full(1, job.rank + 1.0))
jax.block_until_ready(jax.jit(jax.numpy.sum)(whole))

# Each of these ends one life of the job.
for mishap, victim in (("raise", 1), ("kill", 0)):
    if mishap in sys.argv and not Path(mishap).exists():
        job.barrier(mishap)
        if job.rank == victim:
            Path(mishap).touch()
            if mishap == "raise":
                raise RuntimeError("a fault of the program's")
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()

# Muster's own clients work beside JAX's.
ranks = np.ones(1)
job.communicator().allreduce(ranks)
status = Path("/proc/self/status").read_text()
caught = int(status.partition("SigCgt:")[2].split()[0], 16)
found = {
    "launcher": job.placement.launcher,
    "sum": float(jax.jit(jax.numpy.sum)(whole)),
    "ranks": ranks[0],
    "devices": jax.config.read("jax_cuda_visible_devices"),
    "catches_sigterm": bool(caught >> (signal.SIGTERM - 1) & 1),
    "service": global_state.coordinator_address.rpartition(":")[0],
}
print(json.dumps(found), flush=True)
