"""Fits a line with JAX's gradients and torch's optimizer, while their own networking runs too."""

import os
import platform
import socket
import sys
import time

import jax
import numpy as np
import torch

import muster

PARTS = 6

with socket.create_server(("127.0.0.1", 0)) as holder:
    address = f"127.0.0.1:{holder.getsockname()[1]}"
jax.distributed.initialize(
    address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
)
jax_store = jax._src.distributed.global_state.client
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)

gradient_of = jax.jit(jax.grad(lambda line, x: ((line[0] * x + line[1] - (3 * x - 1)) ** 2).mean()))
line = torch.zeros(2)
line.grad = torch.zeros(2)
optimizer = torch.optim.SGD([line], lr=0.05 / PARTS)
total = muster.ExactSum(2, max_terms=PARTS)

with muster.Replica(state={"line": line}) as replica:
    for step in replica.steps(int(sys.argv[1])):
        total.clear()
        for part in step.share(PARTS):
            x = np.random.default_rng((step.number, part)).normal(size=8).astype(np.float32)
            total.add(np.asarray(gradient_of(line.numpy(), x)))
        step.allreduce(total.array)
        if step.commit():
            total.read(line.grad)
            torch.distributed.all_reduce(line.grad)
            optimizer.step()
            jax_store.key_value_set(str(step.number), "done")
        time.sleep(float(sys.argv[2]))

torch.distributed.destroy_process_group()
jax.distributed.shutdown()
print(os.confstr("CS_GNU_LIBC_VERSION"), platform.python_version(), *line.tolist())
