"""Runs replicas in processes that can be killed, without importing torch anew for each.

They are forks, so this process itself must use no coordinator.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import tempfile
import traceback
from pathlib import Path

import muster

COMMAND = Path(muster.__file__).with_name("bin") / "muster"


def _run_child(program, rank, place, folder):
    def die(name, now=True):
        """Kills this process if `now`, once for each name."""
        with contextlib.suppress(FileExistsError):
            if now:
                (folder / f"death-{name}").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    os.setpgid(0, 0)
    faulthandler.dump_traceback_later(200, exit=True, file=2)
    try:
        result = program(rank, place, die), None
    except BaseException:
        result = None, traceback.format_exc()
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    os._exit(0)


def on_processes(count, program, deaths=0, fewest=None):
    """The results of `program(rank, place, die)`, which is started again whenever it dies.

    The job waits while it has fewer than `fewest` members, by default all.
    """
    serve = [COMMAND, "serve", "--bind=127.0.0.1:0", f"--min-replicas={fewest or count}"]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(serve, stderr=subprocess.PIPE, text=True))
        stack.callback(lambda: (server.kill(), print(server.stderr.read())))
        address = server.stderr.readline().split()[-1]
        folder, ranks = Path(name), {}

        def start(rank):
            place = {"coordinator": address, "rank": rank, "world_size": count}
            if (pid := os.fork()) == 0:
                _run_child(program, rank, place, folder)
            ranks[pid] = rank

        for rank in range(count):
            start(rank)
        while ranks:
            pid, status = os.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # Its loaders' workers.
            rank = ranks.pop(pid)
            if os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
                start(rank)
            elif os.waitstatus_to_exitcode(status) == -signal.SIGTERM:
                (folder / f"result-{rank}").write_bytes(pickle.dumps((None, None)))
        ends = [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(count)]
        if errors := [error for _, error in ends if error]:
            raise AssertionError("\n".join(errors))
        assert deaths in (None, len(list(folder.glob("death-*"))))
        return [result for result, _ in ends]
