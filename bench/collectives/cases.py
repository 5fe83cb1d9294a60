"""What is measured, how command lines name it, and how tables show it."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1}
OPERATIONS = ("allreduce", "broadcast", "allgather", "reduce-scatter", "all-to-all")
TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    operation: str
    size: int  # In bytes: the longer of a rank's input and output.

    def __str__(self) -> str:
        """As the programs take it."""
        return f"{self.operation}:{self.size}"


def parse_size(text: str) -> int:
    digits, factor = text.strip().lower(), 1
    for unit, value in UNITS.items():
        if digits.endswith(unit.lower()):
            digits, factor = digits.removesuffix(unit.lower()).strip(), value
            break
    if (
        not digits.isdecimal()
        or int(digits) * factor % 4
        or not 0 < int(digits) * factor <= 4 * GIB
    ):
        message = f"{text!r} is not a multiple of 4 bytes from 4 to 4GiB, such as 4096 or 64MiB"
        raise argparse.ArgumentTypeError(message)
    return int(digits) * factor


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not lowest <= int(text) <= highest:
            message = f"{text!r} is not a whole number from {lowest} to {highest}"
            raise argparse.ArgumentTypeError(message)
        return int(text)

    return parse


def one_of(names: Iterable[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(names)}")
        return text.strip().lower()

    return parse


def add_list(
    parser: argparse.ArgumentParser, flags: str, parse: Callable[[str], T], default: str
) -> None:
    """Adds a flag whose value is a list with commas."""

    def parse_list(text: str) -> list[T]:
        return list(dict.fromkeys(map(parse, text.split(","))))

    parser.add_argument(
        *flags.split(), type=parse_list, default=default, metavar="LIST", help=f"default: {default}"
    )


def new_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """With the flags that every script has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--rounds", type=whole_number(1, 1000), default=rounds, help=f"default: {rounds}"
    )
    parser.add_argument("--no-build", action="store_true", help="use the programs as they are")
    return parser


def human_size(size: int) -> str:
    unit = next(unit for unit, value in UNITS.items() if size % value == 0)
    return f"{size // UNITS[unit]} {unit}"


def human_number(number: float) -> str:
    """To three digits, or more if they come before the point."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def print_table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[list[str]]) -> None:
    """In Markdown. The columns of `labels` come first, and are aligned to the left."""
    print(f"| {' | '.join([*labels, *figures])} |")
    print("|" + "---|" * len(labels) + "--:|" * len(figures))
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
