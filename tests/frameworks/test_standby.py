"""Nothing that torch does while it is imported makes a standby start afresh."""

PROGRAM = """
import os, sys, time
warm = "torch._dynamo" in sys.modules
import torch
while not os.path.exists("go"):
    time.sleep(0.01)
sys.exit(not warm)
"""


def test_a_restarted_script_finds_its_imports_made(start, build, with_torch, tmp_path):
    python, variables = with_torch
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [build / "bin/muster", "run", "-n1", "--restart=all", "--max-restarts=1", "--"]
    job = start(*command, python, "train.py", MUSTER_LOG="debug", **variables)
    assert "stands by" in next(line for line in job.stderr if "stand" in line)
    (tmp_path / "go").touch()
    job.output()
