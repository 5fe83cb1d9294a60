"""The memory that a rank needs beyond the caller's buffers."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "collectives"))

from cases import KIB, MIB, OPERATIONS, TRANSPORTS, Case
from programs import PROGRAMS, loopback, run_ranks

RANKS = 4
LIMIT = 32 * MIB
LARGE = RANKS * LIMIT  # A copy of just one rank's share would break the limit.
CALLS = [
    *(str(Case("allreduce", size)) for size in (4 * KIB, 256 * KIB, 4 * MIB)),
    *(str(Case(operation, LARGE)) for operation in OPERATIONS),
    f"--quantized {Case('allreduce', LARGE)}",
]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("call", CALLS)
def test_each_of_four_ranks_needs_at_most_32_mib(transport, call):
    command = [PROGRAMS / "muster_rank", f"--transport={transport}", "--memory", *call.split()]
    (result,) = run_ranks(command, loopback(RANKS), {})
    assert 0 < result["extra_bytes"] <= LIMIT
