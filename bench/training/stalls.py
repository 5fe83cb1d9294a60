"""What a run of kills.py cost, from its workers' record of their attempts."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

# A longer wait for a new step, in ordinary steps, is a stall.
STALL_FACTOR = 3


@dataclass(frozen=True)
class Run:
    """Times are seconds since all workers first committed a step."""

    name: str
    seconds: float
    kills: list[float]
    attempts: list[dict[str, Any]]  # In the order of their times.

    def progress(self) -> list[tuple[float, int]]:
        """When the job first got to each step, and the samples that it had by then."""
        points, furthest = [], 0
        for each in self.attempts:
            if each["committed"] and each["steps"] > furthest:
                furthest = each["steps"]
                points.append((each["time"], each["samples"]))
        return points

    def ordinary_step(self) -> float:
        times = [time for time, _ in self.progress()]
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

    def stalls(self) -> list[float]:
        """For each kill, the time until the next that went into stalls, beyond ordinary steps.

        That covers the pause at the death, steps that are done again, and the pause at the return.
        """
        step = self.ordinary_step()
        times = [*(time for time, _ in self.progress()), self.seconds]
        gaps = [(a + step, b) for a, b in itertools.pairwise(times) if b - a > STALL_FACTOR * step]
        return [
            sum(max(0.0, min(end, b) - max(begin, a)) for a, b in gaps)
            for begin, end in itertools.pairwise([*self.kills, self.seconds])
        ]

    def samples(self) -> int:
        points = self.progress()
        return points[-1][1] - points[0][1]

    def committed_share(self) -> float:
        """Steps that the job kept, over attempts. Each step counts for the rank that tried most."""
        tries = Counter((each["rank"], each["steps"] - each["committed"]) for each in self.attempts)
        by_step: dict[int, int] = {}
        for (_, step), count in tries.items():
            by_step[step] = max(by_step.get(step, 0), count)
        return len(self.progress()) / sum(by_step.values())
