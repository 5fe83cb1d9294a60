#!/usr/bin/env python3
"""Measures what a kill, a heal, a slow worker and a restart cost the workers that are healthy.

Sleeps pace the micro-batches, so that workers which outnumber the cores do not slow each other.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jobs import Attempt, Job, Training
from plots import plot, plotter
from setting import BUILD, enter, log, megabits, network, obstacle, run_script

SMALL, REAL = "cnn", "resnet18"
STATE_MIB = {SMALL: 0, REAL: 128}  # With Adam's moments.
# Every standby has made its imports by then.
SETTLE = 25.0
SETTLE_TWO = 15.0

# The best of those tried. A shorter one for Gloo fails the step in which a replica heals.
TORCHFT_TIMEOUTS = {"tuned_timeout": 1.0, "tuned_join_timeout": 10.0}
# torchft writes none either.
NO_CHECKPOINTS = {"checkpoint_interval": 10**6}

Row = list[str]


class Setting(NamedTuple):
    programs: Path
    models: list[str]
    rounds: int
    plotter: str
    plot: Path


def durations(commits: list[Attempt]) -> list[float]:
    return [b["time"] - a["time"] for a, b in itertools.pairwise(commits)]


def kept_work(setting: Setting) -> Iterator[Row]:
    """Three workers have twelve micro-batches of 0.5 s, and one is killed after 1.6 s."""
    yield ["Model", "Ordinary step", "The step with the kill", "Limit"]
    for model in setting.models:
        training = Training(model, 3, {"micro-batches": 12, "pace": 0.5})
        times = []
        with Job("muster", setting.programs, training).started() as job:
            job.wait_for_time(job.commits()[0]["time"] + SETTLE)
            ordinary = statistics.median(durations(job.await_commits(4)))
            for _ in range(setting.rounds):
                before = job.await_commits(3)[-1]
                job.wait_for_time(before["time"] + 1.6)
                job.kill(2)
                times += durations([before, *job.await_commits(1)])
                job.await_members(3)
                job.await_commits(4)
        yield [
            model,
            *(f"{each:.2f} s" for each in (ordinary, statistics.median(times), ordinary + 1)),
        ]


def heal(setting: Setting, training: Training, pace: float) -> tuple[float, float]:
    """Returns the seconds that rank 0 has lost, and the most extra MiB that any source took."""
    with (
        network(4, 1000, 0) as hosts,
        Job("muster", setting.programs, training).started(hosts) as job,
    ):
        job.wait_for_time(job.commits()[0]["time"] + SETTLE / 2)
        calm = job.await_commits(7)
        peaks = [job.commits(rank)[-1]["peak_mib"] for rank in range(3)]
        job.add_node(hosts[-1])
        job.await_members(4)
        joined = job.await_commits(2)[-1]
        extra = max(job.commits(rank)[-1]["peak_mib"] - peak for rank, peak in enumerate(peaks))
        after = job.await_commits(6)

        def waits(commits: list[Attempt]) -> list[tuple[int, float]]:
            return [
                (b["members"], b["time"] - a["time"] - (b["computed"] - a["computed"]) * pace)
                for a, b in itertools.pairwise(commits)
            ]

        usual = {
            members: statistics.median(wait for _, wait in waits(commits))
            for members, commits in ((3, calm), (4, after))
        }
        during = [
            each for each in job.commits() if calm[-1]["time"] <= each["time"] <= joined["time"]
        ]
        return sum(wait - usual[members] for members, wait in waits(during)), extra


def healing(setting: Setting) -> Iterator[Row]:
    """A fourth node joins three, over links of 1 Gbit/s."""
    if why := obstacle():
        log(f"It is skipped: {why}")
        return
    with network(2, 1000, 0) as (first, second):
        rate = megabits([(first, second)], 1) * 1e6 / 8 / (1 << 20)
    titles = "The healthy lose | Share of the transfer | With a pause | Extra memory on a source"
    yield ["Model", "State", "Step", "Transfer", titles]
    cases = {SMALL: list(itertools.product((128, 1024), (1.5, 0.3))), REAL: [(128, 3.0)]}
    for model in setting.models:
        for mib, step in cases[model]:
            flags: dict[str, object] = {
                "micro-batches": 12,
                "pace": step / 4,
                "extra-mib": mib - STATE_MIB[model],
            }
            flags["checkpoint-every"] = 10_000
            follows, pauses = (
                Training(model, 4, {**flags, "details": True, "options": json.dumps(options)})
                for options in (NO_CHECKPOINTS, NO_CHECKPOINTS | {"heal_in_background": False})
            )
            losses, extras = zip(
                *(heal(setting, follows, step / 4) for _ in range(setting.rounds)), strict=True
            )
            lost, paused, transfer = (
                statistics.median(losses),
                heal(setting, pauses, step / 4)[0],
                mib / rate,
            )
            yield [
                *(model, f"{mib} MiB", f"{step} s", f"{transfer:.2f} s", f"{lost:.2f} s"),
                *(
                    f"**{lost / transfer:.0%}**",
                    f"{paused / transfer:.0%}",
                    f"{max(extras):.0f} MiB",
                ),
            ]


def shares(setting: Setting) -> Iterator[Row]:
    """One of four workers has a third of the speed. A step has 20 micro-batches, in exact mode."""
    yield ["Model", "Step with equal shares", "With shares by speed", "Ratio", "Same weights"]
    for model in setting.models:
        pace = 0.05 if model == SMALL else 0.6
        runs = []
        for by_speed in (False, True):
            options = json.dumps({"exact": True, "shares_by_speed": by_speed})
            flags = {"micro-batches": 20, "pace": pace, "last-pace": 3 * pace, "details": True}
            training = Training(model, 4, {**flags, "options": options})
            with Job("muster", setting.programs, training).started() as job:
                steps = 30 if model == SMALL else 12
                job.wait_until(lambda: len(job.commits()) >= steps)  # noqa: B023
                runs.append(job.commits()[steps - 5 : steps])
        equal, uneven = (statistics.median(durations(each)) for each in runs)
        same = runs[0][-1]["digest"] == runs[1][-1]["digest"]
        yield [
            model,
            f"{equal:.2f} s",
            f"{uneven:.2f} s",
            f"**{equal / uneven:.2f}**",
            "yes" if same else "no",
        ]


def restarts(setting: Setting) -> Iterator[Row]:
    """A DDP script on two workers, which saves every 100 steps: from a kill until its next step."""
    yield ["Model", "`muster run --restart all`", "torchrun", "torchrun, tuned", "Ratio"]
    for model in setting.models:
        times = []
        for system in ("muster-restart", "torchrun", "torchrun-tuned"):
            with Job(system, setting.programs, Training(model, 2)).started() as job:
                run = job.run_through_kills(SETTLE_TWO, setting.rounds, SETTLE_TWO)
            times.append(statistics.median(run.next_steps()))
        yield [model, *(f"{each:.2f} s" for each in times), f"**{min(times[1:]) / times[0]:.1f}**"]


def kills(setting: Setting) -> Iterator[Row]:
    """Four workers have steps of 2 s and a state of 1 GiB, and one is killed every 30 s."""
    yield ["Model", "System", "Ordinary step", "Goodput", "Lost to a kill", "By the live workers"]
    for model in setting.models:
        flags: dict[str, object] = {
            "micro-batches": 12,
            "pace": 2 / 3,
            "extra-mib": 1024 - STATE_MIB[model],
        }
        flags |= {"checkpoint-every": 10_000, "options": json.dumps(NO_CHECKPOINTS)}
        runs = []
        for system in ("muster", "torchft-tuned"):
            training = Training(model, 4, flags, **TORCHFT_TIMEOUTS)
            with Job(system, setting.programs, training).started() as job:
                # The kills then fall at different points of a step.
                runs.append(run := job.run_through_kills(SETTLE, 2 * setting.rounds, 30.3))
            losses = run.losses()
            yield [
                *(model, system, f"{run.ordinary_step():.2f} s", f"**{losses.goodput:.1%}**"),
                *(f"**{losses.lost:.2f} s**", f"{losses.lost_by_live:.2f} s"),
            ]
        if model == setting.models[0]:
            plot(setting.plotter, runs, setting.plot, "goodput")


PARTS = {each.__name__: each for each in (kept_work, healing, shares, restarts, kills)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=STATE_MIB, default=list(STATE_MIB))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=BUILD / "bench/goodput.svg", metavar="FILE")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("it needs a round")
    python = plotter()
    setting = Setting(enter(), args.models, args.rounds, python, args.plot)
    for name in args.parts:
        print(f"\n{PARTS[name].__doc__}\n")
        for number, row in enumerate(PARTS[name](setting)):
            print(line := f"| {' | '.join(row)} |", flush=True)
            if number == 0:
                print("|---" + "|--:" * (line.count("|") - 2) + "|")


if __name__ == "__main__":
    run_script(main)
