"""Points `jax.distributed` at the coordinator of the process's job."""

import atexit
import contextlib
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator

import jax

from muster import _job
from muster._arguments import Duration, seconds
from muster._errors import FailureError, InvalidArgumentError

# What shutdown() ends, and the process that may do so.
_running: tuple[contextlib.ExitStack, int] | None = None


def initialize(
    *,
    local_device_ids: Iterable[int] | None = None,
    timeout: Duration = 300.0,
    heartbeat_timeout: Duration = 100.0,
    shutdown_timeout: Duration = 300.0,
    preemption_service: bool = False,
) -> _job.Job:
    """Makes the job's ranks the processes of one JAX runtime. Call it before JAX computes anything.

    It returns the process's `Job`, which it starts unless `muster.init` has been called. If any
    process dies, JAX aborts the others.

    Args:
        local_device_ids: This process's devices. The default is `JAX_LOCAL_DEVICE_IDS`. Without
            that, ranks that share a node each take the device of their local rank.
        timeout: How long to wait for all processes to start.
        heartbeat_timeout: How long a process may be silent before it counts as failed.
        shutdown_timeout: How long to wait for all processes to end.
        preemption_service: Whether JAX takes SIGTERM as a notice of preemption, after which the
            process keeps running.
    """
    global _running
    if jax.distributed.is_initialized():
        raise FailureError("jax.distributed has been initialized already")
    limit = _whole_seconds("timeout", timeout)
    silence = _whole_seconds("heartbeat_timeout", heartbeat_timeout)
    ending = _whole_seconds("shutdown_timeout", shutdown_timeout)
    with contextlib.ExitStack() as stack:
        if _job.is_initialized() and _job._current:
            job = _job._current
        else:
            job = stack.enter_context(_job.init(timeout=limit, shutdown_timeout=ending))
        with job.communicator(timeout=limit, transport="tcp") as links:
            shares_hosts = set(links.allgather_bytes(str(job.local_rank))) != {b"0"}
        address = job._handle.xla_runtime(silence, limit, ending)
        jax.config.update("jax_enable_preemption_service", preemption_service)
        with _no_proxy_for(address.rpartition(":")[0].strip("[]")):
            jax.distributed.initialize(
                coordinator_address=address,
                num_processes=job.world_size,
                process_id=job.rank,
                local_device_ids=_choose_devices(local_device_ids, job, shares_hosts),
                cluster_detection_method="deactivate",
                initialization_timeout=limit,
                heartbeat_timeout_seconds=silence,
                shutdown_timeout_seconds=ending,
                coordinator_bind_address="127.0.0.1:0",  # For JAX's own service, which idles.
            )
        stack.callback(jax.distributed.shutdown)
        _running = stack.pop_all(), os.getpid()
    atexit.register(_at_exit)  # After JAX's and Muster's, so that it runs before them.
    return job


def shutdown() -> None:
    """Waits for every process to do the same, and ends what `initialize` began. Exit does too."""
    global _running
    running, _running = _running, None
    if running and running[1] == os.getpid():
        running[0].close()


def _at_exit() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if not (crashed and _running):
        shutdown()
        return
    # JAX's exit handler would wait for the others, while they wait for this one in a collective.
    try:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _whole_seconds(name: str, duration: Duration) -> int:
    value = seconds(name, duration)
    if not value > 0:
        raise InvalidArgumentError(f"{name} must be above zero")
    return math.ceil(min(value, 24 * 3600))


def _choose_devices(
    given: Iterable[int] | None, job: _job.Job, shares_hosts: bool
) -> list[int] | None:
    """None leaves it to JAX_LOCAL_DEVICE_IDS, without which JAX takes every device."""
    if given is not None:
        return list(given)
    whole_host = not shares_hosts and job.local_device_ids == (0,)
    if whole_host or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    return list(job.local_device_ids)


@contextlib.contextmanager
def _no_proxy_for(host: str) -> Iterator[None]:
    """gRPC reads this variable, in place of no_proxy, when it makes a channel."""
    before = os.environ.get("no_grpc_proxy")  # noqa: SIM112
    others = before or os.environ.get("no_proxy")
    os.environ["no_grpc_proxy"] = f"{host},{others}" if others else host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    try:
        yield
    finally:
        os.environ.pop("no_grpc_proxy")
        if before is not None:
            os.environ["no_grpc_proxy"] = before  # noqa: SIM112
