"""What a run through kills cost, from its workers' record of their attempts."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

# A longer wait for a new step, in ordinary steps, is a stall.
STALL_FACTOR = 3


class Losses(NamedTuple):
    """Times are the whole job's seconds, at the rate that it had before the first kill."""

    goodput: float  # Samples, over what the live workers could have done.
    lost: float  # For each kill, with the work that the dead worker would have done.
    lost_by_live: float  # Without that.
    curve: list[tuple[float, float]]  # When, and all that had been lost by then.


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

    def next_steps(self) -> list[float]:
        """For each kill, the time until a process that is newer than it has taken a step."""
        return [
            min(each["time"] for each in self.attempts if each["ready"] > kill) - kill
            for kill in self.kills
        ]

    def losses(self) -> Losses:
        """A replacement counts as live from when its program is ready to train, before it heals."""
        points = self.progress()
        (begin, first), (end, last) = points[0], points[-1]
        calm = itertools.pairwise(each for each in points if each[0] < self.kills[0])
        rate = statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in calm)
        readies = {each["ready"] for each in self.attempts}
        dead = sum(min([end, *(r for r in readies if r > kill)]) - kill for kill in self.kills)
        live = end - begin - dead / len({each["rank"] for each in self.attempts})
        useful, count = (last - first) / rate, len(self.kills)
        curve = [(time, time - begin - (samples - first) / rate) for time, samples in points]
        return Losses(useful / live, curve[-1][1] / count, (live - useful) / count, curve)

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
