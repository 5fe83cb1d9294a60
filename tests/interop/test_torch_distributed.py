"""The `torch.distributed` backend "muster", which does not start on torch 2.16."""

import re
from pathlib import Path


def test_the_backend_the_store_and_a_replica_agree_with_torchs_own(start, build, frameworks):
    python, variables = frameworks
    # The program's last act kills a rank, which must not come back.
    once = ["sh", "-c", '"$@"; [ $? = 137 ] || [ $MUSTER_RANK != 1 ]', "sh"]
    run = [build / "bin/muster", "run", "-n3", "--max-restarts=0", "--heartbeat-timeout=10m", "--"]
    program = Path(__file__).with_name("torch_distributed.py")
    status, out, err = start(
        *run, *once, python, program, **variables, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1
    ).finish()
    assert (status, out) == (0, "agreed\n" * 2), err


def test_the_manuals_samples(start, root, build, frameworks):
    python, variables = frameworks
    samples = re.findall(r"```python\n(.*?)```", (root / "docs/torch.md").read_text(), re.S)
    samples = [text for text in samples if 'init_process_group("muster"' in text]
    assert samples
    for text in samples:
        run = [build / "bin/muster", "run", "-n2", "--max-restarts=0", "--heartbeat-timeout=10m"]
        start(*run, "--", python, "-c", text, **variables).output()
