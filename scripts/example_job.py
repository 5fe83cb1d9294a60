"""Runs the example under `muster run` and follows its events, for scripts that stage faults."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, TypeVar

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
TRANSPORTS = ("tcp", "shm")
TIMEOUT = 120.0  # Seconds without a commit, after which a job counts as hung.

T = TypeVar("T")


class JobError(Exception):
    """The job failed, hung, or ended before what was waited for."""


@dataclass(frozen=True)
class Commit:
    rank: int
    pid: int
    step: int
    members: int
    time: float


@dataclass(frozen=True)
class Done:
    rank: int
    step: int
    digest: str
    accuracy: float


class ExampleJob:
    """One `muster run`, which is ended on leaving its `with` block.

    `commits`, `results` and `log` (the lines of stderr) grow as the job runs.
    """

    def __init__(
        self,
        workers: int,
        steps: int,
        *,
        run_flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        on_log: Callable[[str], None] | None = None,
    ) -> None:
        self.workers = workers
        self.commits: list[Commit] = []
        self.results: list[Done] = []
        self.log: list[str] = []
        self._on_log = on_log
        self._changed = threading.Condition()
        self._open_streams = 2
        self._last_commit_at = time.monotonic()

        for program in (BIN / "muster", BIN / "fashion-mnist"):
            if not program.exists():
                raise JobError(f"{program} is missing: run `make` first")
        launcher = [str(BIN / "muster"), "run", "-n", str(workers), *run_flags]
        self._process = subprocess.Popen(
            [*launcher, "--", str(BIN / "fashion-mnist"), "--steps", str(steps), "--json"],
            env={**os.environ, "MUSTER_LOG": "info", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        for reading in ((self._process.stdout, self._event), (self._process.stderr, self._line)):
            threading.Thread(target=self._read, args=reading, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def await_each(
        self, source: list[T], start: int, what: str, ends_wait: Callable[[T], bool]
    ) -> T:
        """The first item of `commits` or `log`, from index `start` on, that ends the wait."""
        with self._changed:
            while True:
                for item in source[start:]:
                    if ends_wait(item):
                        return item
                start = len(source)
                if self._open_streams == 0:
                    raise self.error(f"the job ended before {what}")
                self._pause(what)

    def await_commits(
        self, ranks: Iterable[int], start: int, what: str, qualifies: Callable[[Commit], bool]
    ) -> dict[int, Commit]:
        """Each rank's first commit, from index `start` on, that qualifies."""
        wanted = set(ranks)
        found: dict[int, Commit] = {}

        def completes(commit: Commit) -> bool:
            if commit.rank in wanted and qualifies(commit):
                found.setdefault(commit.rank, commit)
            return len(found) == len(wanted)

        self.await_each(self.commits, start, what, completes)
        return found

    def await_all_training(self, step: int = 0) -> dict[int, int]:
        """The workers' process ids by rank, once they next commit together, at `step` or later."""
        commits = self.await_commits(
            range(self.workers),
            len(self.commits),
            "all workers committed together",
            lambda commit: commit.members == self.workers and commit.step >= step,
        )
        return {rank: commit.pid for rank, commit in commits.items()}

    def send(self, pid: int, number: signal.Signals) -> None:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            raise self.error(f"a worker had ended before its {number.name}") from None

    def finish(self) -> Done:
        """Waits for the job to succeed, and returns the result that all its workers agree on."""
        with self._changed:
            while self._open_streams > 0:
                self._pause("its end")
        if (status := self._process.wait(TIMEOUT)) != 0:
            raise self.error(f"`muster run` exited with status {status}")
        if len(digests := {result.digest for result in self.results}) != 1:
            raise self.error(f"the workers gave {len(digests)} digests: {sorted(digests)}")
        return self.results[0]

    def count_lines(self, *parts: str) -> int:
        return sum(all(part in line for part in parts) for line in self.log)

    def error(self, message: str) -> JobError:
        return JobError("\n    ".join([message, *self.log[-15:]]))

    def _pause(self, what: str) -> None:
        left = self._last_commit_at + TIMEOUT - time.monotonic()
        if left <= 0:
            raise self.error(f"the job hung before {what}")
        self._changed.wait(left)

    def _read(self, stream: IO[str], take: Callable[[str], None]) -> None:
        try:
            with stream:
                for line in stream:
                    with self._changed:
                        take(line.rstrip("\n"))
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._open_streams -= 1
                self._changed.notify_all()

    def _event(self, line: str) -> None:
        fields = json.loads(line)
        if fields.pop("event") == "commit":
            self.commits.append(Commit(**fields))
            self._last_commit_at = time.monotonic()
        else:
            self.results.append(Done(**fields))

    def _line(self, line: str) -> None:
        self.log.append(line)
        if self._on_log:
            self._on_log(line)
