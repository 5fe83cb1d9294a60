"""Programs whose output is followed as it comes, and a local etcd made of them."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar

TIMEOUT = 120.0  # Seconds. Only a hang takes this long.

T = TypeVar("T")


def eventually(condition: Callable[[], T | None], what: str) -> T:
    """The first true value of something that nothing announces."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.02)
    return value


def reserve_port(stack: ExitStack) -> int:
    """A port that only a listener with SO_REUSEADDR can take, for as long as `stack` lasts."""
    # On every address, as a coordinator that listens on all of them needs it free on all.
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    holder = stack.enter_context(socket.socket(family))
    if family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port: int = holder.getsockname()[1]
    return port


class Watched:
    """A program that is killed at the end of its `with` block. `out` and `err` grow by lines."""

    def __init__(
        self, command: Sequence[object], variables: Mapping[str, object] | None = None
    ) -> None:
        self.command = [str(word) for word in command]
        self.out: list[str] = []
        self.err: list[str] = []
        self._changed = threading.Condition()
        self._open_streams = 2
        self._process = subprocess.Popen(
            self.command,
            env={**os.environ, **{name: str(value) for name, value in (variables or {}).items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        self.pid = self._process.pid
        for reading in ((self._process.stdout, self.out), (self._process.stderr, self.err)):
            threading.Thread(target=self._read, args=reading, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def log(self) -> str:
        return "\n".join(self.err)

    def send(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def wait(self) -> int:
        """Its exit status, once all its output is in."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._open_streams == 0, TIMEOUT):
                raise self._error("does not end")
        return self._process.wait(TIMEOUT)

    def await_log(self, part: str, start: int = 0) -> str:
        return self._await(self.err, start, repr(part), lambda line: part in line)

    def await_record(self, wanted: Callable[[Any], bool], start: int | None = None) -> Any:
        """The first line of JSON that is wanted, of those from `start` on, or else from now on."""
        first = len(self.out) if start is None else start
        line = self._await(self.out, first, "a record", lambda line: wanted(json.loads(line)))
        return json.loads(line)

    def records(self, event: str) -> list[Any]:
        return [record for record in map(json.loads, self.out) if record["event"] == event]

    def _await(self, lines: list[str], start: int, what: str, wanted: Callable[[str], bool]) -> str:
        deadline = time.monotonic() + TIMEOUT
        with self._changed:
            while True:
                for line in lines[start:]:
                    if wanted(line):
                        return line
                start = len(lines)
                left = deadline - time.monotonic()
                if self._open_streams == 0 or left <= 0:
                    raise self._error(f"did not print {what}")
                self._changed.wait(left)

    def _error(self, problem: str) -> TimeoutError:
        return TimeoutError(
            "\n    ".join([f"{' '.join(self.command)} {problem}:", *self.err[-30:]])
        )

    def _read(self, stream: IO[str], lines: list[str]) -> None:
        with stream:
            for line in stream:
                with self._changed:
                    lines.append(line.rstrip("\n"))
                    self._changed.notify_all()
        with self._changed:
            self._open_streams -= 1
            self._changed.notify_all()


class Etcd:
    """A cluster on this machine, which lasts as long as `stack`."""

    def __init__(
        self,
        stack: ExitStack,
        folder: Path,
        size: int = 3,
        flags: Sequence[object] = (),
        host: str = "127.0.0.1",
    ) -> None:
        scheme = "https" if "--cert-file" in flags else "http"
        self.urls = [f"{scheme}://{host}:{reserve_port(stack)}" for _ in range(size)]
        peers = [f"http://127.0.0.1:{reserve_port(stack)}" for _ in range(size)]
        cluster = ",".join(f"m{number}={peer}" for number, peer in enumerate(peers))
        self.members = []
        for number, (url, peer) in enumerate(zip(self.urls, peers, strict=True)):
            command = [
                *("etcd", "--name", f"m{number}", "--data-dir", folder / f"etcd{number}", *flags),
                *("--listen-client-urls", url, "--advertise-client-urls", url),
                *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
                *("--initial-cluster", cluster),
            ]
            self.members.append(stack.enter_context(Watched(command)))
        for member in self.members:
            member.await_log("ready to serve client requests")

    @property
    def flag(self) -> str:
        return "--etcd=" + ",".join(self.urls)

    def control(self, *arguments: str, value: bytes = b"") -> bytes:
        command = ["etcdctl", "--endpoints=" + ",".join(self.urls), "--command-timeout=60s"]
        variables = {**os.environ, "ETCDCTL_API": "3"}
        return subprocess.check_output([*command, *arguments], input=value, env=variables)
