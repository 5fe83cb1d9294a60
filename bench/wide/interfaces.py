"""How a worker is started in each language."""

import functools
from dataclasses import replace

import suite
from contenders import INSTALLED, INTEL, INTEL_MPI, INTEL_SHARED, MPICH, OPEN_MPI, Contender
from programs import BUILD, MUSTER, ROOT, Command, output_of, run_together
from setting import ENVIRONMENT as TRAINING_ENVIRONMENT

NATIVE = BUILD / "bench" / "wide" / "workers"
ENVIRONMENT = TRAINING_ENVIRONMENT | {
    # Every package gets its modules compiled once, as an installation has them.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(BUILD / "bench" / "bytecode"),
    "OPENBLAS_NUM_THREADS": "1",
    "JULIA_DEPOT_PATH": f"{BUILD / 'bench' / 'julia-depot'}:",
    "MUSTER_LIBRARY": str(BUILD / "lib" / "libmuster.so"),
}


@functools.cache
def peer_program(peer: str, program: str) -> str:
    """Installs the peer at its first use."""
    output_of(ROOT / "scripts/install-peers", peer)
    return str(INSTALLED / peer / "bin" / program)


def python(worker: str) -> Command:
    """With NumPy and mpi4py."""
    return [peer_program("bench-python", "python"), suite.WORKERS / worker]


@functools.cache
def torch_python() -> str:
    """With the newest torch."""
    return output_of(ROOT / "scripts/python-env", "--frameworks").strip()


def torch(worker: str) -> Command:
    return [torch_python(), suite.WORKERS / worker]


@functools.cache
def bare_julia() -> Command:
    command = [peer_program("julia", "julia"), "--startup-file=no", f"--project={ROOT / 'julia'}"]
    run_together([[*command, "-e", "using Muster"]], ENVIRONMENT)  # Compiles it once for all.
    return command


def julia(worker: str) -> Command:
    return [*bare_julia(), suite.WORKERS / worker]


def muster_run(ranks: int, *flags: str) -> Command:
    return [MUSTER, "run", f"-n{ranks}", "--max-restarts=0", *flags, "--"]


def collectives_worker(interface: str) -> Command:
    if interface == "C":
        return [NATIVE / "collectives_c"]
    if interface == "Julia":
        return julia("collectives.jl")
    return [*python("collectives_worker.py"), "muster"]


def through_mpi4py(peer: Contender) -> Contender | None:
    """The same MPI with the same setting. None for what is no MPI."""
    libraries = {
        **dict.fromkeys((INTEL_MPI, INTEL_SHARED), INTEL / "lib" / "libmpi.so"),
        "MPICH": MPICH / "lib" / "libmpi.so",
        OPEN_MPI: "libmpi.so.40",
    }
    if peer.library not in libraries:
        return None
    return replace(
        peer,
        command=[*peer.command[:-1], *python("collectives_worker.py"), "mpi4py"],
        environment={
            **ENVIRONMENT,
            **peer.environment,
            "MPI4PY_LIBMPI": str(libraries[peer.library]),
        },
    )
