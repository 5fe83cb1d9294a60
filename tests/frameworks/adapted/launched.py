"""Runs one of the programs under a real launcher, and prints the sum of its weights.

With a third argument, rank 0 dies in a step, and each of its replacements exits at once.
"""

import os
import signal
import sys
from pathlib import Path

name, folder, *loses_rank_0 = sys.argv[1:]
is_lost = loses_rank_0 and os.environ["RANK"] == "0"
if is_lost and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(0)

from torch.optim.optimizer import register_optimizer_step_pre_hook  # noqa: E402

import programs  # noqa: E402

if is_lost:
    steps = iter(range(5, -1, -1))
    register_optimizer_step_pre_hook(
        lambda *_: None if next(steps) else os.kill(os.getpid(), signal.SIGKILL)
    )
Path(folder).mkdir(exist_ok=True)
weights = getattr(programs, name)(Path(folder), "MUSTER_RANK" in os.environ)
total = sum(each.double().abs().sum() for each in weights.values())
print(f"weights {total:.4f}\n", end="", flush=True)  # In one write, as torchrun's ranks share it.
if "MUSTER_RANK" not in os.environ:
    os._exit(0)  # A thread of Gloo's aborts the process if it frees a tensor while Python exits.
