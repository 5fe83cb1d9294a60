"""Runs kills_worker.py under each system, and reads its workers' record."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from setting import ENVIRONMENT, HERE, LIGHTHOUSE, MUSTER, BenchError, Command, Host, running
from stalls import Run

TIMEOUT = 300.0
TUNED_LIGHTHOUSE = ["--heartbeat_timeout_ms=500", "--quorum_tick_ms=10"]
# The last is torchrun's script under `muster run --restart all`.
SYSTEMS = ("muster", "torchft", "torchft-tuned", "torchrun", "torchrun-tuned", "muster-restart")

Attempt = dict[str, Any]


@dataclass(frozen=True)
class Training:
    model: str
    workers: int
    flags: dict[str, object] = field(default_factory=dict)  # The worker's.
    tuned_timeout: float = 0.5  # Gloo's, under torchft.
    tuned_join_timeout: float = 0.1  # Less than a step splits torchft's replicas for good.


class Job:
    """A system's processes."""

    def __init__(self, system: str, programs: Path, training: Training) -> None:
        self._system, self._programs, self._training = system, programs, training
        self._stack = contextlib.ExitStack()
        self._unread = ""
        self._token = secrets.token_hex(16)
        self._replicas: list[subprocess.Popen[bytes]] = []
        self.attempts: list[Attempt] = []

    @contextlib.contextmanager
    def started(self, hosts: Sequence[Host] = ()) -> Iterator["Job"]:
        """With `hosts`, each has one of Muster's workers, and the last is left to `add_node`."""
        with self._stack as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._log = stack.enter_context((self._folder / "log").open("a+b"))
            self._record = stack.enter_context((self._folder / "attempts").open("a+"))
            self._hosts = hosts
            for rank, host in enumerate(hosts[:-1]):
                self.add_node(host, f"--nnodes={len(hosts) - 1}", f"--node-rank={rank}")
            if not hosts:
                self._launch()
            self.await_members(self._training.workers - bool(hosts))
            yield self

    def add_node(self, host: Host, *flags: str) -> None:
        launcher: Command = [MUSTER, "run", "-n1", f"--coordinator={self._hosts[0].address}:29510"]
        command = [*host.prefix, *launcher, *flags, "--", *self._worker("muster")]
        self._start(command, MUSTER_TOKEN=self._token, MUSTER_LISTEN_HOST=host.address)

    def _worker(self, kind: str) -> Command:
        training = self._training
        flags = {"folder": self._folder, "model": training.model, "workers": training.workers}
        words = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in {**flags, **training.flags}.items()
        ]
        return [self._programs / "python", HERE / "kills_worker.py", kind, *words]

    def _launch(self) -> None:
        kind, _, variant = self._system.partition("-")
        size = str(self._training.workers)
        if kind == "muster" and variant:
            flags = ["--restart=all", "--max-restarts=1000"]
            self._start([MUSTER, "run", "-n", size, *flags, "--", *self._worker("torchrun")])
        elif kind == "muster":
            self._start([MUSTER, "run", "-n", size, "--", *self._worker(kind)])
        elif kind == "torchrun":
            flags = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=1000"]
            flags += [f"--nproc-per-node={size}", *(["--monitor-interval=0.01"] if variant else [])]
            python, *worker = self._worker(kind)
            worker += ["--checkpoint-every=10"] if variant else []
            self._start([python, "-m", "torch.distributed.run", *flags, *worker])
        else:
            flags = ["--bind=127.0.0.1:29510", "--min_replicas=2"]
            join = f"--join_timeout_ms={self._training.tuned_join_timeout * 1000:.0f}"
            flags += [*TUNED_LIGHTHOUSE, join] if variant else []
            self._start([self._programs / "torchft_lighthouse", *flags], RUST_LOG="off")
            timeout = [f"--timeout={self._training.tuned_timeout}"] if variant else []
            self._replica = [*self._worker(kind), f"--lighthouse={LIGHTHOUSE}", *timeout]
            self._replicas = [self._start_replica(rank) for rank in range(self._training.workers)]

    def _start(self, command: Command, **variables: str) -> subprocess.Popen[bytes]:
        return self._stack.enter_context(
            running(command, {**ENVIRONMENT, **variables}, self._log, self._log)
        )

    def _start_replica(self, rank: int) -> subprocess.Popen[bytes]:
        return self._start(self._replica, RANK=str(rank), RUST_LOG="off")

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Meanwhile it restarts torchft's replicas, which have no launcher."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if time.monotonic() > deadline:
                raise BenchError(f"the job does not train:\n{self.log()[-3000:]}")
            for rank, replica in enumerate(self._replicas):
                if replica.poll() is not None:
                    self._replicas[rank] = self._start_replica(rank)
            time.sleep(0.01)

    def wait_for_time(self, until: float) -> None:
        self.wait_until(lambda: time.monotonic() >= until)

    def await_members(self, count: int) -> None:
        """Until so many have committed a step together, after the call."""
        seen = len(self.read())

        def all_train() -> bool:
            whole = [each for each in self.read()[seen:] if each["members"] == count]
            return len({each["rank"] for each in whole if each["committed"]}) == count

        self.wait_until(all_train)

    def commits(self, rank: int = 0) -> list[Attempt]:
        return [each for each in self.read() if each["rank"] == rank and each["committed"]]

    def await_commits(self, count: int) -> list[Attempt]:
        """Returns rank 0's next ones."""
        seen = len(self.commits())
        self.wait_until(lambda: len(self.commits()) >= seen + count)
        return self.commits()[seen : seen + count]

    def read(self) -> list[Attempt]:
        *lines, self._unread = (self._unread + self._record.read()).split("\n")
        self.attempts += map(json.loads, lines)
        return self.attempts

    def pid_of(self, rank: int) -> int:
        return int(next(each["pid"] for each in reversed(self.read()) if each["rank"] == rank))

    def kill(self, rank: int) -> None:
        """Passes over a rank whose last known process has died and whose next has yet to report."""
        pid = self.pid_of(rank)
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if str(self._folder) in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGKILL)

    def run_through_kills(self, first: float, count: int, interval: float) -> Run:
        """Each rank in turn, from the last."""
        workers, began, kills = self._training.workers, time.monotonic(), []
        for number in range(count):
            self.wait_for_time(began + first + number * interval)
            self.read()
            kills.append(time.monotonic() - began)
            self.kill(workers - 1 - number % workers)
        self.wait_for_time(began + (seconds := first + count * interval))
        attempts = [
            {**each, "time": each["time"] - began, "ready": each["ready"] - began}
            for each in sorted(self.read(), key=lambda each: each["time"])
        ]
        within = [each for each in attempts if 0 <= each["time"] <= seconds]
        return Run(self._system, seconds, kills, within)
