"""The `torch.distributed` backend "muster", and `muster.torch.Store`.

`make test-full` also runs torch's own tests of a backend, with torch_suite.py.
"""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def on_three_ranks(start, build, frameworks):
    """Runs a program, and returns its output. Rank 1 may kill itself, and then stays away."""
    python, variables = frameworks
    once = ["sh", "-c", '"$@"; s=$?; [ $s = 0 ] || [ $s$MUSTER_RANK = 1371 ]', "sh"]
    run = [build / "bin/muster", "run", "-n3", "--max-restarts=0", "--heartbeat-timeout=10m", "--"]
    variables = {**variables, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return lambda program: start(*run, *once, python, HERE / program, **variables).output()


def test_collectives_and_training_agree_with_gloo(on_three_ranks):
    assert on_three_ranks("torch_backend.py") == "agreed\n" * 3


def test_messages_find_their_receives_and_failures_name_the_rank(on_three_ranks):
    assert on_three_ranks("torch_backend_messages.py") == "survived\n" * 2


def test_the_store_agrees_with_torchs_own_and_its_queues_lose_nothing(on_three_ranks):
    assert on_three_ranks("torch_store.py") == "agreed\n" * 3
