"""worker.py FOLDER: a replica that dawdles, and prints its commits, until FOLDER/hurry exists.

While FOLDER/stall-RANK exists, that rank stays in its own code; with FOLDER/slow-RANK, it is slow.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import muster

STEPS = 4000
folder = Path(sys.argv[1])
rank = int(os.environ["MUSTER_RANK"])


def say(**fields):
    print(json.dumps({"rank": rank, "pid": os.getpid(), **fields}), flush=True)


total = np.zeros(1, dtype=np.int64)
hurried = False
try:
    for step in muster.Replica(state={"total": total}).steps(STEPS):
        if not (hurried := hurried or (folder / "hurry").exists()):
            time.sleep(0.15 if (folder / f"slow-{rank}").exists() else 0.04)
            while (folder / f"stall-{rank}").exists():
                time.sleep(0.02)
        part = np.array([sum(step.number * 12 + index for index in step.share(12))], dtype=np.int64)
        step.allreduce(part)
        if step.commit():
            total += part
            if not hurried:
                say(event="commit", step=step.number, members=step.members)
        elif not step.learner:
            say(event="redo", step=step.number)
except muster.Left:
    say(event="left")
except muster.JobFinished:
    say(event="late")
else:
    say(event="done", right=bool(total[0] == sum(range(12 * STEPS))))
