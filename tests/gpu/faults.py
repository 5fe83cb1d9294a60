"""Failures that the workers of a drill bring on themselves, and their reports to check.py."""

import os
import signal
import threading
import time
from pathlib import Path

RANK = int(os.environ["MUSTER_RANK"])
REPLICAS = int(os.environ["MUSTER_WORLD_SIZE"]) // int(os.getenv("MUSTER_RANKS_PER_REPLICA") or 1)
# Commits with all members that come before each fault, and before the end.
CALM_STEPS = 3


def report(name, value):
    with open("report", "a") as file:
        file.write(f"{name}: {value}\n")


def _kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


class Faults:
    """From a plan such as `0:kill,2:freeze`. A file in the job's folder marks each that is past."""

    def __init__(self, plan):
        self._plan = [each.split(":") for each in plan.split(",") if each]
        self._past = self._count_past()
        self._calm = 0
        self._last_commit = None
        self._members = REPLICAS

    def _count_past(self):
        return len(list(Path().glob("fault-*")))

    def strike(self, step):
        """Call it when a step begins. Returns whether it has ended the step."""
        if self._calm < CALM_STEPS or not self._plan[self._past :]:
            return False
        rank, kind = self._plan[self._past]
        if int(rank) != RANK or self._past != self._count_past():
            return False
        Path(f"fault-{self._past}").touch()
        if kind == "connecting":
            # The veto brings a new quorum, whose process group takes longer than this to connect.
            threading.Timer(0.1, _kill_self).start()
            step.veto("a drill")
            return True
        time.sleep(0.5)  # By now the others wait for this member's gradients.
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[kind])
        return False

    def committed(self, step):
        """Stops the job once all faults are past, and all members are back."""
        now, past = time.monotonic(), self._count_past()
        if step.members < self._members and self._last_commit:
            report(f"seconds between commits at fault {past}", f"{now - self._last_commit:.1f}")
        self._calm = self._calm + 1 if step.members == REPLICAS and past == self._past else 0
        self._past, self._members = past, step.members
        if self._plan and past == len(self._plan) and self._calm > 2 * CALM_STEPS:
            step.stop()
        if step.members < REPLICAS:
            time.sleep(0.1)  # A restart takes seconds, and the reference must repeat each step.
        self._last_commit = time.monotonic()
