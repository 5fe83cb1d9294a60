"""Builds and runs the programs that measure. None outlives the script."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_FOLDER", ROOT / "build"))
MUSTER = BUILD / "bin" / "muster"
PROGRAMS = BUILD / "bench" / "collectives"
CORES = len(os.sched_getaffinity(0))
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Command = Sequence[str | Path]
Result = dict[str, Any]  # A line of JSON.


class BenchError(Exception):
    pass


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def build(targets: Sequence[str], *options: str) -> None:
    commands: list[Command] = [
        ["cmake", "--preset", "release", "-B", BUILD, "--log-level=WARNING", *options],
        ["cmake", "--build", BUILD, "--target", *targets],
    ]
    for command in commands:
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode != 0:
            raise BenchError("the build failed; `scripts/install-packages build bench` may mend it")


@contextmanager
def running(
    command: Command, environment: Mapping[str, str], out: IO[bytes] | int, err: IO[bytes] | None
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            process_group=0,
        )
    except FileNotFoundError:
        raise BenchError(f"{command[0]} is missing; `make bench` installs and builds it") from None
    try:
        yield process
    finally:
        # SIGKILL alone would leave mpirun's ranks behind.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)


def run_together(
    commands: Sequence[Command], environment: Mapping[str, str], limit: float = 600
) -> str:
    """Their stdout, once all have succeeded. `limit` is in seconds."""
    with ExitStack() as stack:
        out, err = (stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2))
        processes = [stack.enter_context(running(each, environment, out, err)) for each in commands]
        deadline = time.monotonic() + limit
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses):
                err.seek(0)
                shown = shlex.join(map(str, commands[0]))
                raise BenchError(f"{shown} failed:\n{err.read().decode(errors='replace')[-2000:]}")
            if None not in statuses:
                out.seek(0)
                return out.read().decode()
            if time.monotonic() > deadline:
                raise BenchError(f"{shlex.join(map(str, commands[0]))} took over {limit:.0f} s")
            # Blocks rather than polls, which would take time from the ranks.
            handle = os.pidfd_open(processes[statuses.index(None)].pid)
            select.select([handle], [], [], 1)
            os.close(handle)


def output_of(*command: str | Path) -> str:
    return run_together([command], {})


def results_in(output: str) -> list[Result]:
    """Passes over the warnings that some libraries print among the results."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def run_ranks(
    command: Command,
    hosts: Sequence[tuple[Command, str]],
    environment: Mapping[str, str],
    limit: float = 600,
) -> list[Result]:
    """Starts a rank for each host, which is a prefix for the command and an address."""
    with tempfile.TemporaryDirectory() as folder:
        shared = [f"--ranks={len(hosts)}", f"--folder={folder}"]
        commands = [
            [*prefix, *command, *shared, f"--rank={rank}", f"--host={address}"]
            for rank, (prefix, address) in enumerate(hosts)
        ]
        return results_in(run_together(commands, environment, limit))


def loopback(ranks: int) -> list[tuple[Command, str]]:
    return [((), "127.0.0.1")] * ranks


def run_script(main: Callable[[], None]) -> None:
    """A signal unwinds `main`, so that it cleans up. Later signals do not disturb that."""

    def stop(number: int, _frame: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
