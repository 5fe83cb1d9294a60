"""Starts a coordination server and processes of jax_client.py, and checks what their calls give."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import dataclasses
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import IO, Any

import jax_client
from jax_client import TIMEOUT, decode, encode

LONG_MS = 60_000  # A protocol timeout that must never fire.
QUIET_HEARTBEAT = 60  # Heartbeat timeout where liveness is not under test.


class CheckError(Exception):
    """The server under test broke an expectation."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckError(complaint)


def same(actual: object, expected: object, what: str) -> None:
    require(actual == expected, f"{what}: expected {expected!r:.200}, got {actual!r:.200}")


class Process:
    """A subprocess in a process group of its own, with its log kept in a file."""

    def __init__(self, label: str, command: Sequence[str], piped: bool) -> None:
        self.label = label
        self.log_file: IO[bytes] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and not name.startswith(("JAX_", "XLA_"))
        }
        try:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else self.log_file,
                stderr=self.log_file,
                env=environment | {"JAX_PLATFORMS": "cpu"},
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise CheckError(f"cannot start {label}: {error}") from error

    def running(self) -> bool:
        return self.popen.poll() is None

    def log(self) -> str:
        descriptor = self.log_file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def aborts(self, within: float, *codes: str) -> None:
        """Requires that jaxlib ends this process, logging one of the status codes."""
        try:
            status = self.popen.wait(within)
        except subprocess.TimeoutExpired:
            raise CheckError(f"{self.label} was still running after {within:g} s") from None
        require(status != 0, f"{self.label} exited with status 0 instead of aborting")
        reason = re.search(r"Terminating process.*?Status: ([A-Z_]+)", self.log(), re.DOTALL)
        found = reason[1] if reason else f"exit status {status} and no coordination error"
        require(found in codes, f"{self.label} ended with {found}, expected {' or '.join(codes)}")


@dataclasses.dataclass
class Call:
    """One command in flight in a child."""

    what: str
    future: Future[tuple[Any, str | None]]

    def outcome(self, within: float = TIMEOUT) -> tuple[Any, str | None]:
        try:
            return self.future.result(within)
        except concurrent.futures.TimeoutError:
            raise CheckError(f"{self.what}: no answer in {within:g} s") from None

    def value(self, within: float = TIMEOUT) -> Any:
        value, error = self.outcome(within)
        require(error is None, f"{self.what}: {error!s:.300}")
        return value

    def fails(self, code: str, within: float = TIMEOUT) -> None:
        value, error = self.outcome(within)
        require(error is not None, f"{self.what}: returned {value!r:.100}, expected {code}")
        same(str(error).partition(":")[0], code, self.what)


def values(calls: Iterable[Call], within: float = TIMEOUT) -> list[Any]:
    """Starts every call, then collects every result."""
    return [call.value(within) for call in list(calls)]


def blocked(*calls: Call, seconds: float = 0.4) -> None:
    time.sleep(seconds)
    for call in calls:
        if call.future.done():
            raise CheckError(f"{call.what}: should block, but gave {call.future.result()!r:.200}")


class Worker(Process):
    """The parent's handle on a Child."""

    def __init__(self, label: str, python: str) -> None:
        super().__init__(label, [python, jax_client.__file__], piped=True)
        self.futures: list[Future[tuple[Any, str | None]]] = []
        self.lock = threading.Lock()
        self.ended = False
        threading.Thread(target=self.collect, daemon=True).start()

    def collect(self) -> None:
        assert self.popen.stdout
        with self.popen.stdout as answers:
            for line in answers:
                if line.endswith("\n"):  # A killed child may leave half a line.
                    ticket, value, error = decode(line)
                    self.futures[ticket].set_result((value, error))
        with self.lock:
            self.ended = True
            for future in self.futures:
                if not future.done():
                    future.set_result((None, "PROCESS_ENDED: see its log"))

    def submit(self, node: int, method: str, *args: Any) -> Call:
        assert self.popen.stdin
        future: Future[tuple[Any, str | None]] = Future()
        with self.lock:
            ticket = len(self.futures)
            self.futures.append(future)
            if self.ended:
                future.set_result((None, "PROCESS_ENDED: see its log"))
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(encode([ticket, node, method, args]))
            self.popen.stdin.flush()
        return Call(f"node {node} {method}{args!r:.80}", future)


@dataclasses.dataclass
class Node:
    """One jaxlib client. Every method returns at once with a Call."""

    id: int
    process: Worker

    def call(self, method: str, *args: Any) -> Call:
        return self.process.submit(self.id, method, *args)

    def set(self, key: str, value: bytes, overwrite: bool = False) -> Call:
        return self.call("key_value_set_bytes", key, value, overwrite)

    def get(self, key: str, timeout_ms: int = LONG_MS) -> Call:
        return self.call("blocking_key_value_get_bytes", key, timeout_ms)

    def try_get(self, key: str) -> Call:
        return self.call("key_value_try_get_bytes", key)

    def list_dir(self, key: str) -> Call:
        return self.call("key_value_dir_get_bytes", key)

    def delete(self, key: str) -> Call:
        return self.call("key_value_delete", key)

    def increment(self, key: str, amount: int) -> Call:
        return self.call("key_value_increment", key, amount)

    def barrier(self, name: str, ids: list[int] | None = None, timeout_ms: int = LONG_MS) -> Call:
        return self.call("wait_at_barrier", name, timeout_ms, ids)

    def live(self, ids: list[int]) -> Call:
        return self.call("live", ids)


def agreed_live(nodes: Sequence[Node], ids: list[int], within: float = TIMEOUT) -> dict[int, int]:
    """Asks who is alive, requires one common answer, and maps node id to incarnation."""
    first, *others = values((node.live(ids) for node in nodes), within)
    for other in others:
        same(other, first, "live nodes as seen by two callers")
    return dict(first)


class Cluster:
    """One server and its clients, for the length of one scenario."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.processes: list[Process] = []
        self.size = 0
        self.heartbeat = QUIET_HEARTBEAT
        self.server: Process | None = None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port: int = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def worker(self, label: str, python: str | None = None) -> Worker:
        worker = Worker(label, python or self.options.python)
        self.processes.append(worker)
        return worker

    def serve(self, size: int, heartbeat: int = QUIET_HEARTBEAT, recover: bool = False) -> None:
        self.size, self.heartbeat = size, heartbeat
        if self.options.reference:
            self.server = reference = self.worker("server")
            reference.submit(0, "serve", self.address, size, heartbeat, recover).value()
            return
        template = self.options.server + (f" {self.options.recoverable_args}" if recover else "")
        for name, value in (("port", self.port), ("nodes", size), ("heartbeat", heartbeat)):
            template = template.replace(f"{{{name}}}", str(value))
        self.server = Process("server", shlex.split(template), piped=False)
        self.processes.append(self.server)
        deadline = time.monotonic() + TIMEOUT / 2
        while True:
            require(self.server.running(), "the server exited before it listened")
            require(time.monotonic() < deadline, f"nothing listens on {self.address}")
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", self.port), 1).close()
                return
            time.sleep(0.02)

    def clients(self, ids: Iterable[int], shared: bool = False, gzip: bool = True) -> list[Node]:
        """Creates unconnected clients, a process each unless they share one."""
        common = self.worker("clients") if shared else None
        nodes = [Node(i, common or self.worker(f"node {i}")) for i in ids]
        values(node.call("create", self.address, self.heartbeat, gzip) for node in nodes)
        return nodes

    def start(
        self,
        size: int,
        heartbeat: int = QUIET_HEARTBEAT,
        recover: bool = False,
        shared: bool = False,
    ) -> list[Node]:
        """Starts the server and connects a full set of clients."""
        self.serve(size, heartbeat, recover)
        nodes = self.clients(range(size), shared)
        values(node.call("connect") for node in nodes)
        return nodes

    def start_jax(self, size: int, recover: bool = False) -> list[Node]:
        """Starts the server and a JAX job that uses it."""
        self.serve(size, recover=recover)
        nodes = [Node(i, self.worker(f"node {i}")) for i in range(size)]
        calls = (n.call("jax_initialize", self.address, size, self.heartbeat) for n in nodes)
        same(values(calls, 3 * TIMEOUT), [size] * size, "global device count")
        return nodes

    def detection_limit(self) -> float:
        """The longest a server may take to act on a silent node."""
        return self.heartbeat + 4.0

    def logs(self) -> str:
        tails = ((p.label, p.log().strip()[-1500:]) for p in self.processes)
        return "".join(f"\n--- {label} ---\n{tail}" for label, tail in tails if tail)

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            process.log_file.close()
            if process.popen.stdin:
                with contextlib.suppress(BrokenPipeError):
                    process.popen.stdin.close()
