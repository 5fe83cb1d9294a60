"""The libraries, the settings that each is tried with, and how each is started."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cases import GIB, KIB, MIB, OPERATIONS, Case
from programs import (
    CORES,
    MUSTER,
    PROGRAMS,
    BenchError,
    Command,
    Result,
    loopback,
    results_in,
    run_ranks,
    run_together,
)

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
INSTALLED = CACHE / "muster" / "peers"  # Where scripts/install-peers puts them.
MPICH, INTEL = INSTALLED / "mpich", INSTALLED / "intel-mpi"

OURS, OPEN_MPI, INTEL_MPI, BARE = "Muster", "Open MPI", "Intel MPI", "Bare loop"
# With these, the caller's arrays are in shared memory.
OURS_SHARED, INTEL_SHARED, BARE_SHARED = (f"{each}, shared" for each in (OURS, INTEL_MPI, BARE))
ORDINARY_PEERS = (INTEL_MPI, OPEN_MPI, "MPICH", "Gloo")
PEERS = (*ORDINARY_PEERS, INTEL_SHARED)

# The peers allocate a buffer for each large call. This keeps glibc from giving it back.
HEAP_KEPT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 * GIB)}


@dataclass(frozen=True)
class Field:
    """Where the contenders meet."""

    ranks: int
    transport: str
    fixed_root: bool = False

    @property
    def crowded(self) -> bool:
        return self.ranks > CORES


@dataclass(frozen=True, eq=False)
class Contender:
    """A library with one setting."""

    library: str
    settings: Mapping[str, str]  # The setting's name, for each operation that it is tried on.
    command: Command
    environment: Mapping[str, str] = field(default_factory=dict)
    basic: bool = False  # A default, or a setting that is known to do well.
    largest: int = 4 * GIB  # The largest allreduce at which it has a chance.

    def enters(self, case: Case) -> bool:
        too_large = case.operation == "allreduce" and case.size > self.largest
        return case.operation in self.settings and not too_large

    def name_in(self, case: Case) -> str:
        return f"{self.library}: {self.settings[case.operation]}"

    def measure(self, where: Field, cases: Sequence[Case]) -> list[Result]:
        """One for each case, whose operations must not alternate."""
        limit = 30 + sum(case.size for case in cases) * where.ranks / (4 * MIB)
        if self.library.startswith(OURS):
            return list(self._measure_ours(where, cases, limit))
        command = [*self.command, *["--fixed-root"] * where.fixed_root, *map(str, cases)]
        if self.library == "Gloo":
            results = run_ranks(command, loopback(where.ranks), self.environment, limit)
        else:
            results = results_in(run_together([command], self.environment, limit))
        if len(results) != len(cases):
            raise BenchError(f"{self.library} gave {len(results)} of {len(cases)} results")
        return results

    def _measure_ours(self, where: Field, cases: Sequence[Case], limit: float) -> Iterator[Result]:
        for operation, group in itertools.groupby(cases, lambda case: case.operation):
            sizes = ",".join(str(case.size) for case in group)
            program, verb, *flags = self.command
            command = [program, verb, operation, *flags, f"-n{where.ranks}", f"--bytes={sizes}"]
            command += ["--json", f"--transport={where.transport}"]
            command += ["--fixed-root"] * (where.fixed_root and operation == "broadcast")
            yield from results_in(run_together([command], self.environment, limit))


def everywhere(setting: str) -> dict[str, str]:
    return dict.fromkeys(OPERATIONS, setting)


def muster(variables: Mapping[str, str]) -> Contender:
    name = ", ".join([OURS, *(f"{name}={value}" for name, value in variables.items())])
    return Contender(name, everywhere("default"), [MUSTER, "bench"], variables, basic=True)


def on_shared_arrays(contender: Contender, library: str, where: Field) -> Iterator[Contender]:
    """They serve only an allreduce within a host."""
    if where.transport == "shm":
        command, settings = [*contender.command, "--shared"], {"allreduce": "default"}
        yield replace(contender, library=library, command=command, settings=settings)


def bare_loop(where: Field) -> Iterator[Contender]:
    if where.ranks.bit_count() == 1:
        flags = [f"--ranks={where.ranks}", f"--transport={where.transport}"]
        command: Command = [PROGRAMS / "bare_loop", *flags]
        yield (plain := Contender(BARE, {"allreduce": "default"}, command, basic=True))
        yield from on_shared_arrays(plain, BARE_SHARED, where)


def mca(**parameters: object) -> dict[str, str]:
    return {f"OMPI_MCA_{name}": str(value) for name, value in parameters.items()}


# Algorithms of Open MPI's coll_tuned, a row for each start of the program. The two last are
# MPI_Reduce_scatter's, which does the same work as the _block form with other code.
TUNED = (
    ("allreduce", "bcast", "allgather", "alltoall", "reduce_scatter_block", "reduce_scatter"),
    ("basic_linear", "basic_linear", "linear", "linear", "basic_linear", None),
    ("recursive_doubling", "binomial", "bruck", "modified_bruck", "recursive_halving", None),
    ("ring", "pipeline", "ring", "pairwise", None, "ring"),
    ("rabenseifner", "scatter_allgather", "recursive_doubling", "linear_sync", None, "butterfly"),
)
OPERATION_OF = {
    "bcast": "broadcast",
    "alltoall": "all-to-all",
    "reduce_scatter_block": "reduce-scatter",
    "reduce_scatter": "reduce-scatter",
}


def open_mpi_algorithms(command: Command, base: dict[str, str], note: str) -> Iterator[Contender]:
    for row in TUNED[1:]:
        chosen = {call: name for call, name in zip(TUNED[0], row, strict=True) if name}
        forced = mca(**{f"coll_tuned_{call}_algorithm": name for call, name in chosen.items()})
        if chosen["bcast"] == "pipeline":
            forced |= mca(coll_tuned_bcast_algorithm_segmentsize=256 * KIB)
        yield Contender(
            OPEN_MPI,
            {OPERATION_OF.get(call, call): name + note for call, name in chosen.items()},
            [*command, *["--counted"] * ("reduce_scatter" in chosen)],
            base | mca(coll_tuned_use_dynamic_rules=1) | forced,
            largest=4 * GIB if chosen["allreduce"] in ("ring", "rabenseifner") else 4 * MIB,
        )


def open_mpi(where: Field) -> Iterator[Contender]:
    """Every setting but the default keeps the heap."""
    tcp = where.transport == "tcp"
    # The ranks bind themselves, by the same code as Muster's.
    command: Command = [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("-n", str(where.ranks), PROGRAMS / "openmpi_peer"),
    ]
    default = mca(
        pml="ob1",
        btl="tcp,self" if tcp else "vader,self",
        btl_tcp_if_include="lo",
        oob_tcp_if_include="lo",
        mpi_yield_when_idle=int(where.crowded),
    )
    kept = default | HEAP_KEPT
    ring = kept | mca(
        coll_tuned_use_dynamic_rules=1,
        coll_tuned_allreduce_algorithm="segmented_ring",
        coll_tuned_allreduce_algorithm_segmentsize=MIB if tcp else 256 * KIB,
    )
    yield Contender(OPEN_MPI, everywhere("default"), command, default, basic=True)
    yield Contender(OPEN_MPI, everywhere("heap kept"), command, kept, basic=True)
    yield Contender(OPEN_MPI, {"allreduce": "segmented_ring"}, command, ring, basic=True)
    yield from open_mpi_algorithms(command, kept, "")
    if tcp:
        # Above 64 KiB a sender would wait for the receiver's answer, and then send in fragments.
        limits = ("eager_limit", "rndv_eager_limit", "max_send_size")
        eager = kept | mca(**{f"btl_tcp_{limit}": 512 * KIB for limit in limits})
        name = "eager to 512 KiB"
        yield Contender(OPEN_MPI, everywhere(name), command, eager, basic=True, largest=4 * MIB)
        for each in open_mpi_algorithms(command, eager, f", {name}"):
            yield replace(each, settings={"allreduce": each.settings["allreduce"]}, largest=MIB)
        return
    # By default a large message is read straight from the sender, with a system call.
    copied, note = mca(btl_vader_single_copy_mechanism="none"), ", no single copy"
    yield Contender(OPEN_MPI, everywhere("heap kept" + note), command, kept | copied)
    yield Contender(OPEN_MPI, {"allreduce": "segmented_ring" + note}, command, ring | copied)
    yield from open_mpi_algorithms(command, kept | copied, note)
    eager = kept | mca(btl_vader_eager_limit=32 * KIB)
    yield Contender(
        OPEN_MPI, everywhere("eager to 32 KiB"), command, eager, basic=True, largest=MIB
    )


def hydra(prefix: Path, ranks: int) -> Command:
    """The launcher of MPICH and of Intel MPI."""
    return [
        *(prefix / "bin" / "mpiexec.hydra", "-launcher", "fork"),
        *("-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(ranks)),
    ]


def mpich(where: Field) -> Iterator[Contender]:
    command: Command = [*hydra(MPICH, where.ranks), PROGRAMS / "mpich_peer"]
    base = HEAP_KEPT | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": str(int(where.crowded))}
    # MPICH then leaves even the ranks of one host to its network library.
    remote = base | {"MPIR_CVAR_NOLOCAL": "1"}
    if where.transport == "tcp":
        ucx = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
        ofi = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        yield Contender("MPICH", everywhere("UCX"), command, remote | ucx, basic=True)
        yield Contender("MPICH", everywhere("libfabric"), command, remote | ofi)
        return
    local = {"UCX_TLS": "self,sm"}
    yield Contender("MPICH", everywhere("UCX"), command, remote | local, basic=where.crowded)
    # MPICH's own shared memory never yields: with too few cores, 4 MiB takes seconds.
    if not where.crowded:
        yield Contender("MPICH", everywhere("heap kept"), command, base | local, basic=True)
        calls = ("ALLREDUCE", "BCAST")
        forced = {f"MPIR_CVAR_{call}_POSIX_INTRA_ALGORITHM": "release_gather" for call in calls}
        settings = dict.fromkeys(("allreduce", "broadcast"), "release_gather")
        yield Contender("MPICH", settings, command, base | local | forced)


# For each operation, Intel MPI's name for it and how many algorithms it has.
INTEL_PRESETS = {
    "allreduce": ("ALLREDUCE", 32),
    "broadcast": ("BCAST", 22),
    "allgather": ("ALLGATHER", 6),
    "reduce-scatter": ("REDUCE_SCATTER_BLOCK", 4),
    "all-to-all": ("ALLTOALL", 18),
}
USUAL_PRESETS = (2, 4, 8, 13)
# Recursive doubling, Rabenseifner's and the ring. Some others use shared memory on any fabric.
TCP_PRESETS = (1, 2, 8)


def intel_presets(default: Contender, numbers: Iterable[int]) -> Iterator[Contender]:
    for number in numbers:
        operations = [each for each in default.settings if number <= INTEL_PRESETS[each][1]]
        forced = {f"I_MPI_ADJUST_{INTEL_PRESETS[each][0]}": str(number) for each in operations}
        yield replace(
            default,
            settings=dict.fromkeys(operations, f"preset {number}"),
            environment={**default.environment, **forced},
            basic=number in USUAL_PRESETS,
        )


def intel_default(where: Field) -> Contender:
    base = HEAP_KEPT | {
        "I_MPI_ROOT": str(INTEL),
        "LD_LIBRARY_PATH": str(INTEL / "lib"),
        "I_MPI_PIN": "0",  # The ranks bind themselves, by the same code as Muster's.
        "I_MPI_FABRICS": "shm",
    }
    if where.crowded:
        base |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    processor = Path("/proc/cpuinfo").read_text()
    if where.transport == "tcp":
        base |= {"I_MPI_FABRICS": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        base |= {"FI_PROVIDER_PATH": str(INTEL / "lib")}
        base |= {"I_MPI_COLL_INTRANODE": "pt2pt"}  # Or small calls would still use shared memory.
    elif "GenuineIntel" not in processor and " avx2 " in processor:
        base |= {"I_MPI_SHM": "bdw_avx2"}  # On other makers' processors it would copy with SSE.
    command: Command = [*hydra(INTEL, where.ranks), PROGRAMS / "intel_peer"]
    return Contender(INTEL_MPI, everywhere("default"), command, base, basic=True)


def with_shared_heap(intel: Contender) -> Contender:
    """The proxy makes malloc take from a heap that every rank has mapped."""
    *launcher, program = intel.command
    proxy = ("-genv", "LD_PRELOAD", INTEL / "lib" / "libmpi_shm_heap_proxy.so")
    return replace(
        intel,
        library=INTEL_SHARED,
        command=[*launcher, *proxy, program],
        environment={**intel.environment, "I_MPI_SHM_HEAP": "1"},
    )


@functools.cache
def intel_heap_is_shared() -> bool:
    """On some processors Intel MPI ignores the setting, and says nothing."""
    intel = with_shared_heap(intel_default(Field(2, "shm")))
    (result,) = results_in(run_together([[*intel.command, "--probe-heap"]], intel.environment))
    return bool(result["shared"])


def intel_mpi(where: Field) -> Iterator[Contender]:
    yield (default := intel_default(where))
    if where.transport == "tcp":
        yield from intel_presets(replace(default, settings={"allreduce": ""}), TCP_PRESETS)
        return
    numbers = USUAL_PRESETS if where.crowded else range(1, 33)
    yield from intel_presets(default, numbers)
    if intel_heap_is_shared():
        yield (shared := with_shared_heap(default))
        yield from intel_presets(shared, numbers)


def gloo(where: Field) -> Iterator[Contender]:
    if where.transport != "tcp":
        return
    program = PROGRAMS / "gloo_peer"
    # A caller that its I/O thread wakes then does not preempt it.
    batch: Command = ["chrt", "--batch", "0", program]
    yield Contender("Gloo", everywhere("default"), [program], basic=True)
    yield Contender("Gloo", everywhere("SCHED_BATCH"), batch, HEAP_KEPT, basic=True)
    bcube = {"allreduce": "SCHED_BATCH, bcube"}
    yield Contender("Gloo", bcube, [*batch, "--bcube"], HEAP_KEPT)
    if not where.crowded:
        yield Contender("Gloo", everywhere("SCHED_BATCH, bound"), [*batch, "--bind"], HEAP_KEPT)
