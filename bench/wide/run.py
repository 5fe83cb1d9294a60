#!/usr/bin/env python3
"""Measures each feature through each interface, beside its best peer or a bare loop.

The result is one table with the widest gap first, and lists of the cells that miss their aims.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import gaps
import suite
from cases import add_list, one_of
from compare import TARGET_OF, prepare
from programs import BUILD, BenchError, build, log, run_script, running
from suite import Cell

HELPERS = {"run", "suite", "gaps", "interfaces"}
SUITES = sorted({each.stem for each in suite.HERE.glob("*.py")} - HELPERS)


def parse_arguments() -> argparse.Namespace:
    parser = suite.new_parser(__doc__, rounds=None)
    add_list(parser, "--suites", one_of(SUITES), ",".join(SUITES))
    parser.add_argument("--no-build", action="store_true", help="use the programs as they are")
    parser.add_argument(
        "--results",
        type=Path,
        default=BUILD / "bench" / "wide.jsonl",
        metavar="FILE",
        help="where the cells are saved; default: %(default)s",
    )
    parser.add_argument(
        "--append", action="store_true", help="keep the saved cells that are not measured again"
    )
    parser.add_argument("--show", action="store_true", help="only print the saved cells")
    return parser.parse_args()


def run_suite(name: str, arguments: argparse.Namespace) -> bool:
    """Saves each cell as it comes, so that a run that is cut short is not lost."""
    command = [sys.executable, str(suite.HERE / f"{name}.py"), f"--seed={arguments.seed}"]
    command += [f"--rounds={arguments.rounds}"] if arguments.rounds else []
    command += [f"--only={arguments.only}"] if arguments.only else []
    began = time.monotonic()
    with (
        running(command, {}, subprocess.PIPE, None) as process,
        arguments.results.open("ab", buffering=0) as results,
    ):
        assert process.stdout
        results.writelines(line for line in process.stdout if line.startswith(b"{"))
        succeeded = process.wait() == 0
    log(f"{name} {'took' if succeeded else 'failed after'} {time.monotonic() - began:.0f} s")
    return succeeded


def saved_cells(results: Path) -> list[Cell]:
    """The last measurement of each."""
    lines = results.read_text().splitlines() if results.exists() else []
    cells = [Cell(**json.loads(line)) for line in lines]
    return list({(str(cell), cell.unit): cell for cell in cells}.values())


def main() -> None:
    arguments = parse_arguments()
    failed = []
    if not arguments.show:
        if not arguments.no_build:
            prepare(list(TARGET_OF), must_build=True)
            build(["wide_programs"], "-DMUSTER_BENCHMARKING=ON")
        arguments.results.parent.mkdir(parents=True, exist_ok=True)
        if not arguments.append:
            arguments.results.write_text("")
        failed = [name for name in arguments.suites if not run_suite(name, arguments)]
    if cells := saved_cells(arguments.results):
        gaps.print_report(cells)
    if failed:
        raise BenchError(f"these suites failed: {', '.join(failed)}")
    if not cells:
        raise BenchError(f"there is no cell in {arguments.results}; check --suites and --only")


if __name__ == "__main__":
    run_script(main)
