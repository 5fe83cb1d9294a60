"""A process of real jaxlib clients, which makes the calls that jax_cluster.py writes to it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from typing import Any

TIMEOUT = 20.0  # Seconds allowed for anything that ought to be prompt.


def encode(message: object) -> str:
    return json.dumps(message, default=lambda raw: {"hex": raw.hex()}) + "\n"


def decode(line: str) -> Any:
    return json.loads(
        line, object_hook=lambda d: bytes.fromhex(d["hex"]) if d.keys() == {"hex"} else d
    )


class Child:
    """Executes commands read from stdin, each on a thread of its own."""

    def __init__(self) -> None:
        from jaxlib import _jax

        self.lib = _jax
        self.clients: dict[int, Any] = {}
        self.service: Any = None
        self.output_lock = threading.Lock()
        # Gloo prints to stdout, so answers travel on a private copy of it.
        self.answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def heartbeat_options(self, seconds: int) -> dict[str, int]:
        if "heartbeat_timeout" in self.lib.get_distributed_runtime_client.__doc__:
            return {"heartbeat_timeout": seconds}
        return {"heartbeat_interval": 1, "max_missing_heartbeats": seconds}

    def do_serve(self, _: int, address: str, nodes: int, heartbeat: int, recover: bool) -> None:
        options = self.heartbeat_options(heartbeat) | ({"recoverable": True} if recover else {})
        self.service = self.lib.get_distributed_runtime_service(address, nodes, **options)

    def do_create(self, node: int, address: str, heartbeat: int, compress: bool) -> None:
        self.clients[node] = self.lib.get_distributed_runtime_client(
            address,
            node,
            init_timeout=int(2 * TIMEOUT),
            use_compression=compress,
            **self.heartbeat_options(heartbeat),
        )

    def do_live(self, node: int, ids: list[int]) -> list[tuple[int, int | None]]:
        answer = self.clients[node].get_live_nodes(ids)
        return sorted((answer if isinstance(answer, dict) else dict.fromkeys(answer)).items())

    def do_repeat(self, node: int, times: int, method: str, *args: Any) -> list[Any]:
        return [getattr(self.clients[node], method)(*args) for _ in range(times)]

    def do_jax_initialize(self, node: int, address: str, nodes: int, heartbeat: int) -> int:
        import inspect

        import jax

        known = inspect.signature(jax.distributed.initialize).parameters
        options = {"heartbeat_timeout_seconds": heartbeat}
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=nodes,
            process_id=node,
            cluster_detection_method="deactivate",
            coordinator_bind_address="127.0.0.1:0",  # Parks the service of process 0.
            **{name: value for name, value in options.items() if name in known},
        )
        return int(jax.device_count())

    def do_jax_psum(self, _: int, value: float) -> float:
        import jax
        import numpy as np

        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), axis_name="i")(np.float32([value]))
        return float(np.asarray(total.addressable_data(0)).sum())

    def do_jax_sum_of_live(self, _: int, value: float) -> float:
        """Asks which processes are alive, and sums `value` over their devices."""
        import jax
        import numpy as np
        from jax.experimental.multihost_utils import live_devices

        # The block learns of a death on leaving, and raises; the next one gets the survivors.
        with contextlib.suppress(Exception), live_devices(jax.devices()):
            pass
        with live_devices(jax.devices()) as devices:
            mesh = jax.sharding.Mesh(devices, "i")
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
        parts = jax.make_array_from_callback((mesh.size,), split, lambda _: np.float32([value]))
        whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        return float(jax.jit(lambda x: x.sum(), out_shardings=whole)(parts).addressable_data(0))

    def do_jax_preemption_point(self, _: int, limit: int) -> int | None:
        from jax.experimental import multihost_utils

        for step in range(limit):
            if multihost_utils.reached_preemption_sync_point(step):
                return step
            self.do_jax_psum(0, 1.0)  # Keeps the processes in lockstep.
            time.sleep(0.02)
        return None

    def do_jax_shutdown(self, _: int) -> None:
        import jax

        jax.distributed.shutdown()

    def execute(self, ticket: int, node: int, method: str, args: list[Any]) -> None:
        try:
            if own := getattr(self, f"do_{method}", None):
                answer = [ticket, own(node, *args), None]
            else:
                answer = [ticket, getattr(self.clients[node], method)(*args), None]
        except Exception as error:  # The parent judges every error.
            answer = [ticket, None, str(error) or repr(error)]
        with self.output_lock:
            self.answers.write(encode(answer))
            self.answers.flush()

    def run(self) -> None:
        for line in sys.stdin:
            threading.Thread(target=self.execute, args=decode(line), daemon=True).start()
        os._exit(0)


if __name__ == "__main__":
    Child().run()
