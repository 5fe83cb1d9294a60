"""Runs a framework's script as a job of forks, on Gloo or on Muster, and kills its workers.

The frameworks are imported once, here. This process itself must use no coordinator.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import logging
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

import muster

COMMAND = Path(muster.__file__).with_name("bin") / "muster"
SECONDS = int(os.environ.get("HANG_SECONDS", 120))  # Only a hang takes this long.


@dataclasses.dataclass(frozen=True)
class Kill:
    """Of a rank's first process, as it comes to its `count`th moment whose name matches."""

    rank: int
    count: int
    moment: str = ""
    signal: int = int(signal.SIGKILL)


@dataclasses.dataclass
class Outcome:
    results: dict  # By rank, of those that came to the script's end.
    folder: Path
    moments: list  # The names of rank 0's, in order.
    output: str

    def files(self):
        return sorted(
            str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()
        )


def _watch_moments(on_moment):
    """Before and after each exchange, vote, forward pass and write of a file."""
    from muster.torch._world import step_channel, store_channel

    def around(owner, name, describe):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args, **kwargs):
            on_moment(f"before {describe(*args)}")
            result = original(*args, **kwargs)
            on_moment(f"after {describe(*args)}")
            return result

        setattr(owner, name, call)

    around(step_channel.StepChannel, "attempt", lambda _, label, *rest: label)
    around(step_channel.StepChannel, "commit", lambda *_: "the vote")
    around(store_channel.StoreChannel, "exchange", lambda _, label, *rest: f"stored {label}")
    around(torch, "save", lambda *_: "a save")
    around(torch.nn.Dropout, "forward", lambda m, _: "training" if m.training else "evaluating")


def _run_child(program, folder, private, variables, kills):
    os.setpgid(0, 0)
    gc.freeze()  # Or each fork would go through the frameworks' million objects.
    os.environ.update({name: str(value) for name, value in variables.items()})
    rank, moments = int(variables["RANK"]), []
    log = os.open(private / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for number in (1, 2):
        os.dup2(log, number)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    logging.disable(logging.INFO)
    logging.getLogger("muster").addHandler(logging.StreamHandler())
    faulthandler.dump_traceback_later(SECONDS, exit=True, file=log)
    counts = dict.fromkeys((each for each in kills if each.rank == rank), 0)

    def on_moment(name):
        moments.append(name)
        for kill in counts:
            counts[kill] += bool(re.search(kill.moment, name))
            if counts[kill] == kill.count:
                counts[kill] += 1
                with contextlib.suppress(FileExistsError):
                    (private / f"kill-{kills.index(kill)}").touch(exist_ok=False)
                    print(f"rank {rank} is killed {name}")
                    os.kill(os.getpid(), kill.signal)

    try:
        if on_muster := "MUSTER_RANK" in variables:
            _watch_moments(on_moment)
        result = program(folder, on_muster)
        (private / f"result-{rank}").write_bytes(pickle.dumps((result, moments)))
        muster._lifetime._close_all()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(program, folder, size, on_muster=True, kills=(), replace="at once", checkpoints=None):
    """Runs `program(folder, on_muster)` on each rank.

    A killed worker is replaced "at once", with the job waiting for it; "freely", with the job going
    on; "late", once the others have ended; or "never".
    """
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        private = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MASTER_PORT": _free_port(), "TORCHELASTIC_RUN_ID": "test"}
        if on_muster:
            fewest = size if replace == "at once" else 1
            serve = [COMMAND, "serve", "--bind=127.0.0.1:0", f"--min-replicas={fewest}"]
            serve += [f"--nodes={size}", "--recoverable", "--join-timeout=1s"]
            server = stack.enter_context(subprocess.Popen(serve, stderr=subprocess.PIPE, text=True))
            stack.callback(server.kill)
            shared |= {
                "MUSTER_COORDINATOR": server.stderr.readline().split()[-1],
                "MUSTER_WORLD_SIZE": size,
                "MUSTER_CHECKPOINT_DIR": checkpoints or private / "checkpoints",
                "MUSTER_RESTARTS": "none" if replace in ("never", "late") else "one",
            }
        ranks, late, failed = {}, [], False

        def start(rank):
            own = {"RANK": rank, "LOCAL_RANK": rank} | ({"MUSTER_RANK": rank} if on_muster else {})
            if (pid := os.fork()) == 0:
                _run_child(program, folder, private, shared | own, list(kills))
            ranks[pid] = rank

        for rank in range(size):
            start(rank)
        while ranks:
            pid, status = os.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # Its loaders' workers.
            rank, status = ranks.pop(pid), os.waitstatus_to_exitcode(status)
            if status > 0 and not failed:
                failed = True
                for other in ranks:
                    os.kill(other, signal.SIGKILL)
            elif status < 0 and not failed and replace != "never":
                late.append(rank)
            while late and (replace != "late" or not ranks):
                start(late.pop())
        output = (private / "output").read_text()
        if on_muster:
            server.kill()
            output += server.stderr.read()
        if failed:
            raise AssertionError(output)
        assert len(list(private.glob("kill-*"))) == len(kills), output
        ends = {int(p.name[7:]): pickle.loads(p.read_bytes()) for p in private.glob("result-*")}
        results = {rank: result for rank, (result, _) in ends.items()}
        return Outcome(results, folder, ends.get(0, (None, []))[1], output)
