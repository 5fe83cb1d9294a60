"""Where the training benchmarks run: in a network of their own, with the frameworks' Python."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "collectives"))

from namespaces import Host, isolate, network, obstacle
from plain_tcp import megabits
from programs import (
    BUILD,
    MUSTER,
    PROGRAMS,
    ROOT,
    BenchError,
    Command,
    Result,
    build,
    log,
    output_of,
    results_in,
    run_ranks,
    run_script,
    run_together,
    running,
)
from reno import DEFAULT

__all__ = [
    "BUILD",
    "MUSTER",
    "PROGRAMS",
    "ROOT",
    "BenchError",
    "Command",
    "Host",
    "Result",
    "build",
    "isolate",
    "log",
    "megabits",
    "network",
    "obstacle",
    "output_of",
    "results_in",
    "run_ranks",
    "run_script",
    "run_together",
    "running",
]

HERE = Path(__file__).resolve().parent
LIGHTHOUSE = "http://localhost:29510"
ENVIRONMENT = {
    "PYTHONPATH": str(BUILD / "python"),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def enter() -> Path:
    """Returns the folder of the frameworks' programs. torchft listens on every interface."""
    programs = Path(
        output_of(ROOT / "scripts/install-peers", "frameworks").strip(), "frameworks/bin"
    )
    isolate()
    DEFAULT.write_text("reno")  # Muster selects it within a host, so the peers get it too.
    return programs
