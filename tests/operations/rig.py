"""Starts and asks the programs of one job."""

import hmac
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import muster
from watched import TIMEOUT, Watched, eventually, reserve_port

FIXTURES = Path(__file__).with_name("stored")
TOKEN = "a-token-that-nothing-prints"
ODD_NAME = "<img src=x onerror=\"document.title='taken'\">'\\&\n\x1b[2J\u009b\u202e}"
# On a busy machine, a shorter timeout would evict workers that are only waiting for a core.
LONG_HEARTBEAT = "--heartbeat-timeout=10m"


def page_key(token=TOKEN):
    """Users store it for Prometheus, so it may never change."""
    return "page-" + hmac.digest(token.encode(), b"muster pages", "sha256").hex()[:32]


BEARER = f"Bearer {page_key()}"


class Rig:
    def __init__(self, stack, build, folder):
        self.stack = stack
        self.build = build
        self.folder = folder
        self.variables = {"MUSTER_TOKEN": TOKEN}
        self.worker = [sys.executable, Path(__file__).with_name("worker.py"), folder]
        self.started = []

    def new_address(self):
        return f"127.0.0.1:{reserve_port(self.stack)}"

    def start(self, *command, on=(), **variables):
        variables = {**self.variables, **variables}
        program = self.stack.enter_context(Watched([*on, *command], variables))
        self.started.append(program)
        return program

    def muster(self, *arguments, **options):
        return self.start(self.build / "bin/muster", *arguments, **options)

    def ask(self, *arguments, **options):
        """The exit status, stdout and stderr of a command."""
        command = self.muster(*arguments, **options)
        self.started.remove(command)
        return command.wait(), "\n".join(command.out), command.log

    def serve(self, address, *flags, **options):
        server = self.muster("serve", "--bind", address, *flags, **options)
        server.await_log("listening on")
        return server

    def host(self, coordinator, *flags, program=None, workers=2, **options):
        arguments = ("run", "-n", workers, "--coordinator", coordinator, *flags)
        return self.muster(*arguments, "--", *(program or self.worker), **options)

    def hosts(self, count, coordinator, *flags, **options):
        return [
            self.host(coordinator, "--nnodes", count, "--node-rank", node, *flags, **options)
            for node in range(count)
        ]

    def by_hand(self, coordinator, rank, size, *program, **variables):
        place = {"MUSTER_COORDINATOR": coordinator, "MUSTER_RANK": rank, "MUSTER_WORLD_SIZE": size}
        return self.start(*(program or self.worker), **place, **variables)

    def status(self, address, **options):
        code, out, err = self.ask("status", "--json", address, **options)
        assert code == 0, err
        return json.loads(out)

    def await_status(self, address, wanted, **options):
        def look():
            code, out, _ = self.ask("status", "--json", address, **options)
            return json.loads(out) if code == 0 and wanted(json.loads(out)) else None

        return eventually(look, "the status is as wanted")

    def finish(self, *programs):
        """Lets the workers of these programs hurry to the end, and returns their ranks."""
        (self.folder / "hurry").touch()
        for program in programs:
            assert program.wait() == 0, program.log
        ends = [end for program in programs for end in program.records("done")]
        assert all(end["right"] for end in ends)
        return sorted(end["rank"] for end in ends)


def await_members(program, count, rank=None):
    """The next commit that `program` prints of a quorum with so many members."""
    return program.await_record(
        lambda record: record.get("members") == count and rank in (None, record["rank"])
    )


def kill_worker(host, members, rank):
    """Returns the first commit of its successor."""
    victim = await_members(host, members, rank)["pid"]
    seen = len(host.out)
    os.kill(victim, signal.SIGKILL)
    return host.await_record(
        lambda r: r["event"] == "commit" and r["rank"] == rank and r["pid"] != victim, seen
    )


def fetch(address, path, method="GET", tls=None, **headers):
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=TIMEOUT, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=TIMEOUT)
    try:
        connection.request(
            method, path, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def events_in(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


class Authority:
    """Signs certificates, with the openssl command."""

    def __init__(self, folder, name):
        self.folder = folder
        self.certificate, self.key = folder / f"{name}.pem", folder / f"{name}.key"
        self._openssl("req -x509", *self._new_key(name), "-out", self.certificate)

    def sign(self, name, hosts="DNS:localhost,IP:127.0.0.1", days=1):
        """The paths of a new certificate and its key."""
        request, certificate = self.folder / f"{name}.csr", self.folder / f"{name}.pem"
        names = ("-addext", f"subjectAltName={hosts}")
        self._openssl("req -new", *self._new_key(name), *names, "-out", request)
        signer = ("-CA", self.certificate, "-CAkey", self.key, "-days", days)
        self._openssl("x509 -req -copy_extensions copy -in", request, *signer, "-out", certificate)
        return certificate, self.folder / f"{name}.key"

    def _new_key(self, name):
        kind = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        return *kind.split(), "-subj", f"/CN={name}", "-keyout", self.folder / f"{name}.key"

    @staticmethod
    def _openssl(words, *arguments):
        command = ["openssl", *words.split(), *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)


def connect(address, node=0, **options):
    client = muster.CoordinationClient(address, node, token=TOKEN, **options)
    client.connect()
    return client


def check_stored_job(rig, address):
    """What `stored/README.md` says was done."""
    status = rig.await_status(address, lambda _: True)
    assert (status["quorum"], status["total_steps"], status["finished"]) == (1, 4000, False)
    assert [member["rank"] for member in status["members"]] == [0, 1]
    assert status["nodes"] == {"expected": 2, "connected": 2, "started": True, "failed": []}
    with connect(address, 1) as client:
        assert client.store.list("") == {"bytes": bytes(range(256)), "count": b"5"}
        client.barrier("passed", timeout=100)
        with pytest.raises(TimeoutError, match="rank 1 did not reach"):
            client.barrier("missed", timeout=100)


def assert_refused(rig, address, message, **variables):
    """Each kind of native client fails with `message`."""
    python = (sys.executable, "-c")
    clients = [
        rig.muster("status", address, **variables),
        rig.muster("drain", address, "--rank=1", **variables),
        rig.host(address, **variables),
        rig.by_hand(address, 1, 2, **variables),
        rig.by_hand(address, 1, 2, MUSTER_RANKS_PER_REPLICA=2, **variables),
        rig.by_hand(f"{address},{address}", 1, 2, **variables),
        rig.by_hand(address, 1, 2, *python, "import muster; muster.init()", **variables),
    ]
    for client in clients:
        assert (client.wait(), message in client.log) == (1, True), client.log
