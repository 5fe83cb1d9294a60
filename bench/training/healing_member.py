"""One process of healing.py: RANK PORT BYTES PERCENT ADDRESS_OF_RANK_0 OWN_ADDRESS.

Rank 0 has the state, and hosts the coordinator on PORT. Rank 1 differs in PERCENT of it, and times
plain TCP and then its own healing. Each prints a line of JSON.
"""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import muster

ARRAYS = 64
TIMEOUT = 600.0


def resident(kind: str) -> int:
    found = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def plain_tcp(job: muster.Job, memory: NDArray[np.uint64], host: str, key: str) -> float:
    """Seconds for all the bytes, from and into the same memory as the healing."""
    rest = memory.view(np.uint8).data
    if job.rank == 0:
        with socket.create_server((host, 0)) as server:
            if host == "127.0.0.1":  # As Muster does within a host.
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            job.store.set(key, str(server.getsockname()[1]))
            with server.accept()[0] as link:
                link.sendall(rest)
        return 0.0
    with socket.create_connection((host, int(job.store.get(key, timeout=TIMEOUT)))) as link:
        began = time.perf_counter()
        while rest:
            rest = rest[link.recv_into(rest) or sys.exit("the data ended early") :]
        return time.perf_counter() - began


def main() -> None:
    rank, port, size, percent = map(int, sys.argv[1:5])
    host, os.environ["MUSTER_LISTEN_HOST"] = sys.argv[5:7]
    memory = np.arange(size // 8, dtype=np.uint64)
    state = dict(enumerate(np.split(memory, ARRAYS)))
    with muster.init(f"{host}:{port}", rank=rank, world_size=2, hosting="hosted") as job:
        plain = min(plain_tcp(job, memory, host, key) for key in ("cold", "warm"))
        expected = int(memory.sum())
        if rank == 1:
            memory[: len(memory) * percent // 100] += 1

        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        before = resident("VmRSS")
        callbacks = (lambda: state, state.update)
        with muster.Replica(
            callbacks, in_place=True, initial_step=1 - rank, hash_interval=0
        ) as replica:
            job.barrier("ready", timeout=TIMEOUT)
            began = time.perf_counter()
            for step in replica.steps(2):
                healed = time.perf_counter() - began
                step.commit()
        extra = resident("VmHWM") - before
    if sum(int(each.sum()) for each in state.values()) % 2**64 != expected:
        sys.exit(f"rank {rank} has the wrong state")
    result = {"rank": rank, "plain": plain, "healed": healed, "extra": extra}
    sys.stdout.write(json.dumps(result) + "\n")  # In one write, as both ranks share the file.


if __name__ == "__main__":
    main()
