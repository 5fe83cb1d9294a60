"""The GPU code, on the stand-in. `make test-full` also runs its drills there, on two releases."""

import os
import subprocess
from pathlib import Path

import stand_in

HERE = Path(__file__).parent
FILES = ["stand_in_itself.py", "data_plane.py", "device_state.py"]


def test_in_one_interpreter(start, root, build):
    command = [root / "scripts/python-env", "--frameworks"]
    python = os.environ.get("FRAMEWORKS_PYTHON") or subprocess.check_output(command, text=True)
    variables = stand_in.environment(gpus=3, python_path=build.resolve() / "python")
    # So that the stacks of a hang are not captured.
    pytest = [python.strip(), "-m", "pytest", "--capture=sys"]
    start(*pytest, *(HERE / each for each in FILES), **variables).output()
