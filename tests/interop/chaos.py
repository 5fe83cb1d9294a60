"""One job of the example on three hosts, and the faults that can befall it."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from hosts import ROUTER, Host
from watched import Watched, eventually, reserve_port

BIN = Path(__file__).resolve().parents[2] / "build/bin"
VARIABLES = {
    "MUSTER_TOKEN": "a token for the soak",
    "MUSTER_HOSTING": "provided",
    # So that large blocks go back to the system when they are freed, and only a leak shows.
    "MALLOC_MMAP_THRESHOLD_": 65536,
    "MALLOC_ARENA_MAX": 1,  # Short-lived threads would take each arena to its own peak.
}


def training(steps: int, *flags: object) -> list[object]:
    return [BIN / "fashion-mnist", "--json", "--steps", steps, *flags]


def feeds_a_learner(pid: int) -> bool:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It has ended.
            if (thread / "comm").read_text() == "muster-feed\n":
                return True
    return False


def memory_of(pid: int) -> int:
    """Its own pages, in KiB: the least in some samples, as a step or a checkpoint holds more."""
    # Results for a learner that has died are kept until the call to it times out.
    eventually(lambda: not feeds_a_learner(pid), "its feeds had ended")
    samples = []
    for _ in range(20):
        samples.append(int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]))
        time.sleep(0.01)
    return min(samples)


class Job:
    def __init__(
        self, stack: ExitStack, hosts: Sequence[Host], folder: Path, disk: Path, steps: int
    ) -> None:
        self.hosts, self.disk = hosts, disk
        self.command = training(steps, "--checkpoint-dir", disk / "saved", "--checkpoint-every", 50)
        self.programs: list[Watched] = []  # Also those that were killed.
        self._stack, self._folder = stack, folder
        self._address = f"{ROUTER}:{reserve_port(stack)}"
        self.coordinator = self.serve()
        self.runs = [self.run(node) for node in range(len(hosts))]

    def serve(self) -> Watched:
        rules = ("--heartbeat-timeout=1s", "--rollback-after=10s", "--join-timeout=3s")
        place = ("--bind", self._address, "--state-dir", self._folder / "state")
        return self._start(BIN / "muster", "serve", *place, *rules)

    def run(self, node: int) -> Watched:
        place = ("--nnodes", len(self.hosts), "--node-rank", node, "--coordinator", self._address)
        run = (BIN / "muster", "run", "-n2", *place, "--max-restarts=1000000")
        return self._start(*self.hosts[node].enter, *run, "--", *self.command)

    def workers(self, node: int) -> list[int]:
        """The oldest first."""
        pids = []
        with suppress(OSError):
            for thread in Path(f"/proc/{self.runs[node].pid}/task").iterdir():
                for pid in (thread / "children").read_text().split():
                    if Path(f"/proc/{pid}/comm").read_text() == "fashion-mnist\n":
                        pids.append(int(pid))
        return sorted(pids)

    def _start(self, *command: object) -> Watched:
        self.programs.append(self._stack.enter_context(Watched(command, VARIABLES)))
        return self.programs[-1]


def send(pids: Sequence[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


# Each strikes a host, and lasts until its context is left.
Fault = Callable[[Job, int, random.Random], AbstractContextManager[None]]


@contextmanager
def kill_worker(job: Job, node: int, dice: random.Random) -> Iterator[None]:
    # Often the youngest, which may still be starting or healing.
    send(job.workers(node)[dice.choice([slice(-1, None), slice(1), slice(2)])], signal.SIGKILL)
    yield


@contextmanager
def stop_worker(job: Job, node: int, dice: random.Random) -> Iterator[None]:
    victims = job.workers(node)[dice.choice([slice(-1, None), slice(1)])]
    send(victims, signal.SIGSTOP)
    yield
    send([pid for pid in job.workers(node) if pid in victims], signal.SIGCONT)


@contextmanager
def lose_host(job: Job, node: int, dice: random.Random) -> Iterator[None]:
    running = job.runs[node].running
    job.runs[node].kill()
    yield
    if running:
        job.runs[node] = job.run(node)


@contextmanager
def kill_coordinator(job: Job, node: int, dice: random.Random) -> Iterator[None]:
    job.coordinator.kill()
    yield
    job.coordinator = job.serve()


@contextmanager
def fill_disk(job: Job, node: int, dice: random.Random) -> Iterator[None]:
    with (job.disk / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
        while ballast.write(bytes(1 << 20)):
            pass
    yield
    (job.disk / "ballast").unlink()


FAULTS: dict[str, Fault] = {
    "SIGKILL of workers": kill_worker,
    "SIGSTOP of a worker": stop_worker,
    "loss of a host": lose_host,
    "partition": lambda job, node, dice: job.hosts[node].cut_off(),
    "cut link": lambda job, node, dice: job.hosts[node].cut_off(job.hosts[node - 1]),
    "packet loss": lambda job, node, dice: job.hosts[node].cut_off(percent=dice.randint(1, 30)),
    "delay": lambda job, node, dice: job.hosts[node].throttled(dice.randint(5, 50), 300),
    "restart of the coordinator": kill_coordinator,
    "full disk": fill_disk,
}
JOB_WIDE = {"restart of the coordinator", "full disk"}
