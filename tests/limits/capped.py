"""Starts programs under a cap on their memory, and times their refusals.

The cap is RLIMIT_DATA, which counts all private memory that may be written, touched or not. So a
process that believes an announced length dies, and its test fails.
"""

import json
import mmap
import os
import re
import resource
import time
from contextlib import contextmanager
from pathlib import Path

from watched import Watched, reserve_port

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROOM = 16 * MIB  # What a process may take beyond what it has, unless a test says otherwise.

# Threads' stacks count too, and gRPC starts a thread for each processor.
STACK = 512 * KIB
COMMAND_CAP = 32 * MIB + STACK * os.cpu_count()


def zeros(size):
    """Bytes that take no memory, and do not count towards the cap."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)


def sparse_file(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.truncate(size)
    return path


def set_cap(pid, room):
    """Lets a process take `room` more than it has, and returns the cap."""
    used = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    cap = int(used[1]) * KIB + room
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    return cap


class Server:
    def __init__(self, rig, program, room):
        self.rig = rig
        self.program = program
        self.port = int(re.search(r":(\d+)\S*$", program.await_log("listening on"))[1])
        self.address = f"127.0.0.1:{self.port}"
        self.cap = set_cap(program.pid, room)

    def refusing(self, what):
        return self.rig.timing(what, self.cap)

    def status(self):
        command = self.rig.start("muster", "status", "--json", self.address)
        assert command.wait() == 0, command.log
        return json.loads(command.out[0])


class Rig:
    def __init__(self, stack, build, folder, refusals):
        self.stack = stack
        self.build = build
        self.folder = folder
        self.variables = {}
        self.started = []
        self._refusals = refusals

    def new_address(self):
        return f"127.0.0.1:{reserve_port(self.stack)}"

    @contextmanager
    def timing(self, what, cap):
        began = time.perf_counter()
        yield
        self._refusals.append((what, cap, time.perf_counter() - began))

    def start(self, name, *arguments, limits=(), **variables):
        command = ["prlimit", f"--stack={STACK}", *limits, self.build / "bin" / name, *arguments]
        self.started.append(self.stack.enter_context(Watched(command, self.variables | variables)))
        return self.started[-1]

    def serve(self, *flags, room=ROOM, heartbeat_timeout="10m", **options):
        flags = ("--bind=127.0.0.1:0", f"--heartbeat-timeout={heartbeat_timeout}", *flags)
        return Server(self, self.start("muster", "serve", *flags, **options), room)

    def lighthouse(self, room=ROOM):
        flags = ("--bind=127.0.0.1:0", "--min_replicas=1000000", "--heartbeat_timeout_ms=600000")
        return Server(self, self.start("muster", "lighthouse", *flags), room)

    def refused(self, what, *command, cap=COMMAND_CAP, limits=(), **variables):
        """The exit status and the log of a command. It is timed from its start to its end."""
        with self.timing(what, cap):
            program = self.start(*command, limits=[f"--data={cap}", *limits], **variables)
            status = program.wait()
        return status, program.log

    @contextmanager
    def refusing_here(self, what, room=ROOM):
        """For the library in this process."""
        before = resource.getrlimit(resource.RLIMIT_DATA)
        try:
            with self.timing(what, set_cap(os.getpid(), room)):
                yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
