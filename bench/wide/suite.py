"""What the suites of the wide benchmark share.

A suite is a script in this folder, and the programs that it starts are in `workers`. It takes
`--seed`, `--rounds` and `--only`, and prints a line of JSON for each cell. `import suite` also
makes the modules of `collectives` and `training` importable.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

HERE = Path(__file__).resolve().parent
WORKERS = HERE / "workers"
sys.path += [str(HERE.parent / folder) for folder in ("collectives", "training")]

from cases import UNITS, whole_number  # noqa: E402
from cases import print_table as print_table  # noqa: E402
from programs import run_script  # noqa: E402

OURS = "Muster"
SCALES: dict[str, Mapping[str, float]] = {
    "s": {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9},
    "B": UNITS,
}

T = TypeVar("T")


@dataclass
class Cell:
    """One feature through one interface on one input. Lower values are better."""

    feature: str
    interface: str
    input: str
    size: float | None = None  # Cells that differ only in their inputs are checked for growth.
    unit: str = "s"  # Or "B".
    goal: float = 1.0  # For the best peer's value over Muster's.
    values: dict[str, list[float]] = field(default_factory=dict)  # Muster's and the peers'.
    limits: dict[str, list[float]] = field(default_factory=dict)  # Of bare loops.

    def __str__(self) -> str:
        return f"{self.feature}, {self.interface}, {self.input}"

    def report(
        self, figures: Mapping[str, Sequence[float]], limits: Sequence[str] = ("bare loop",)
    ) -> None:
        """Prints the cell with each contender's figure for each round. `limits` are no peers."""
        for name, rounds in figures.items():
            (self.limits if name in limits else self.values)[name] = list(rounds)
        print(json.dumps(asdict(self)), flush=True)


@dataclass(frozen=True)
class Options:
    seed: int
    rounds: int
    only: str

    def wants(self, cell: Cell) -> bool:
        return all(part in f"{cell},".lower() for part in self.only.lower().split("+"))

    def random(self, purpose: str) -> random.Random:
        """Its draws do not depend on which other cells run."""
        return random.Random(f"{self.seed} {purpose}")

    def near(self, typical: int, purpose: str = "", multiple: int = 1) -> int:
        """A size within a factor of 1.4 of `typical`."""
        drawn = typical * 2 ** self.random(f"{purpose} {typical}").uniform(-0.5, 0.5)
        return math.ceil(drawn / multiple) * multiple

    def interleave(self, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Calls each contender once in each round, in an order that changes."""
        results: dict[str, list[T]] = {name: [] for name in contenders}
        order = self.random("order")
        for _ in range(self.rounds):
            for name in order.sample(list(contenders), len(contenders)):
                results[name].append(contenders[name]())
        return results


def new_parser(description: str | None, rounds: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes; default: 0")
    parser.add_argument(
        "--rounds",
        type=whole_number(1, 1000),
        default=rounds,
        help=f"default: {rounds}" if rounds else "by default each suite has its own number",
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help='the cells whose "feature, interface, input" has this; TEXT+TEXT needs both',
    )
    return parser


def run(measure: Callable[[Options], None], description: str | None, rounds: int = 5) -> None:
    """The main function of a suite."""
    options = Options(**vars(new_parser(description, rounds).parse_args()))
    run_script(lambda: measure(options))


def human(value: float, unit: str = "B") -> str:
    """To three digits."""
    scales = SCALES.get(unit, {unit: 1})
    name = next((each for each, scale in scales.items() if abs(value) >= scale), list(scales)[-1])
    return f"{float(f'{value / scales[name]:.3g}'):g} {name}"
