"""Standbys of programs that import torch."""

PROGRAM = """
import os, sys, time
warm = "torch._dynamo" in sys.modules
import torch
while not os.path.exists("go"):
    time.sleep(0.01)
sys.exit(not warm)
"""

# Rank 0 opens its store only once rank 1 has been refused, and has asked again.
LATE_STORE = """
import os, sys, time
import torch.distributed as dist
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    await_file("go")
    sys.exit(1)
dials = []
def note(event, _):
    if event == "socket.connect":
        dials.append(event)
        open(f"dial {len(dials)}", "w").close()
if os.environ["RANK"] == "0":
    await_file("dial 2")
else:
    sys.addaudithook(note)
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
"""


def test_a_restarted_script_finds_its_imports_made(start, build, with_torch, tmp_path):
    python, variables = with_torch
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [build / "bin/muster", "run", "-n1", "--restart=all", "--max-restarts=1", "--"]
    job = start(*command, python, "train.py", MUSTER_LOG="debug", **variables)
    assert "stands by" in next(line for line in job.stderr if "stand" in line)
    (tmp_path / "go").touch()
    job.output()


def test_a_warm_rank_polls_for_the_store_of_rank_0(start, build, with_torch, tmp_path):
    python, variables = with_torch
    (tmp_path / "train.py").write_text(LATE_STORE)
    command = [build / "bin/muster", "run", "-n2", "--restart=all", "--max-restarts=1", "--"]
    job = start(*command, python, "train.py", MUSTER_LOG="debug", **variables)
    for _ in range(2):
        assert "stands by" in next(line for line in job.stderr if "stand" in line)
    (tmp_path / "go").touch()
    assert "c10d" not in job.stderr.read()
    job.output()
