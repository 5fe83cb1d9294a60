"""Signals, forks, logs and exit, each in a process of its own."""

import signal
import socket
import sys
import time
from pathlib import Path

import pytest

import muster

# Rank 1 does the set-up, and then nothing; rank 0 then waits in the call.
WAITS = {
    "init": ("", "muster.init(timeout=600)"),
    "search": ("", "muster.init('127.0.0.77:1', rank=1, world_size=2, hosting='hosted')"),
    "get": ("job = muster.init()", "job.store.get('never', 600)"),
    "barrier": ("job = muster.init()", "job.barrier('never', 600)"),
    "communicator": ("job = muster.init()", "job.communicator()"),
    "shutdown": ("job = muster.init()", "job.shutdown()"),
    "allreduce": ("comm = muster.init().communicator()", "comm.barrier()"),
    "work": ("comm = muster.init().communicator()", "comm.start.receive(bytearray(1), 1).wait()"),
    "timed": ("comm = muster.init().communicator()", "comm.start.broadcast(b'', 0).wait(600)"),
    "quorum": ("replica = muster.Replica({})", "next(replica.steps(1))"),
    "commit": ("steps = muster.Replica({}).steps(1); step = next(steps)", "step.commit()"),
}


def await_sleep(process):
    deadline = time.monotonic() + 200
    while Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] != "S":
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_then_the_process(python, coordinator, wait):
    setup, call = WAITS[wait]
    ranks = coordinator(2)
    python(f"{setup}\ninput()", **ranks[1])
    waiter = python(f"{setup}\nprint('ready')\n{call}", **ranks[0])
    assert waiter.line() == "ready"
    await_sleep(waiter)
    waiter.send_signal(signal.SIGINT)
    status, _, err = waiter.finish()
    assert (status, err.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


def test_a_handler_that_does_not_raise_runs_during_the_wait(python):
    script = """
        import signal
        store = muster.init().store
        signal.signal(signal.SIGALRM, lambda *_: store.set("alarm", "rang"))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(store.get("alarm", 600).decode())
    """
    assert python(script).output() == "rang\n"


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_forked_child_does_not_keep_a_dead_worker_alive(python, coordinator, transport):
    ranks = coordinator(2)
    setup = f"job = muster.init(); comm = job.communicator(transport='{transport}', timeout=600)"
    victim = python(f"{setup}\nif os.fork() == 0: print('forked')\nos.read(0, 1)", **ranks[1])
    survivor = python(
        f"""
        {setup}
        print("linked")
        for call in (comm.barrier, lambda: job.store.get("never", 600)):
            try:
                call()
            except RuntimeError as error:
                print("rank 1" in str(error))
        """,
        **ranks[0],
    )
    assert (victim.line(), survivor.line()) == ("forked", "linked")
    victim.kill()
    assert survivor.output() == "True\nTrue\n"
    victim.stdin.close()


def test_a_forked_child_cannot_use_or_disturb_its_parents_objects(python, coordinator):
    script = """
        job = muster.init()
        comm = job.communicator()
        for step in muster.Replica({}).steps(2):
            if os.fork() == 0:
                for call in (comm.barrier, step.commit, lambda: job.store.add("n"), muster.init):
                    try:
                        call()
                    except RuntimeError as error:
                        assert "fork" in str(error), error
                    else:
                        os._exit(1)
                comm.close()
                job.shutdown()
                sys.exit()
            assert os.wait()[1] == 0
            comm.barrier()
            job.barrier("still here")
            print(step.members, step.commit())
    """
    workers = [python(script, **variables) for variables in coordinator(2)]
    assert [worker.output() for worker in workers] == ["2 True\n2 True\n"] * 2


def test_a_child_that_is_forked_after_a_shutdown_can_start_a_job_or_says_why_not(python):
    script = """
        muster.init().shutdown()
        if os.fork() == 0:
            try:
                with muster.init() as job:
                    print(job.store.add("n"))
            except RuntimeError as error:
                print(int("spawn" in str(error)))
            sys.exit()
        assert os.wait()[1] == 0
    """
    assert python(script).output() == "1\n"


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "muster.shutdown()",
        "sys.exit()",
        "del job, comm",
        "import threading; threading.Thread(target=lambda: wait(job), daemon=True).start()",
    ],
)
def test_exit_is_clean(python, coordinator, ending):
    script = f"""
        import contextlib
        def wait(job):
            with contextlib.suppress(RuntimeError):
                job.store.get("never")
        job = muster.init()
        comm = job.communicator()
        comm.barrier()
        {ending}
    """
    workers = [python(script, **variables) for variables in coordinator(2)]
    assert [worker.finish() for worker in workers] == [(0, "", "")] * 2


@pytest.mark.parametrize("script", ["muster.init(); 1 / 0", "with muster.init(): sys.exit(1)"])
def test_a_rank_that_fails_does_not_wait_and_is_named(python, coordinator, script):
    ranks = coordinator(2)
    failing = python(script, **ranks[1])
    other = python("muster.init().store.get('never', 600)", **ranks[0])
    assert failing.finish()[0] == 1
    assert "muster.FailureError: rank 1 failed" in other.finish()[2]


def test_holding_the_interpreter_lock_is_not_death(python, coordinator):
    script = """
        import ctypes
        job = muster.init()
        for step in muster.Replica({}).steps(1):
            if job.rank == 1:
                ctypes.PyDLL(None).sleep(3)
            print(step.members, step.commit())
        job.barrier("alive")
    """
    workers = [python(script, **variables) for variables in coordinator(2, heartbeat_timeout=1)]
    assert [worker.output() for worker in workers] == ["2 True\n"] * 2


def test_logs_go_through_logging(python):
    script = """
        import logging
        logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
        muster.init()
    """
    status, out, err = python(script, https_proxy="http://127.0.0.77:1").finish()
    assert (status, err) == (0, "")
    assert out.startswith("muster WARNING ignoring ")


def test_import_brings_in_no_framework(python):
    assert python("print({'numpy', 'torch', 'jax'} & set(sys.modules))").output() == "set()\n"


def test_the_package_runs_the_command(start):
    output = start(sys.executable, "-m", "muster", "--version").output()
    assert output == f"muster {muster.__version__}\n"


def test_a_worker_of_multiprocessing_shuts_down_as_it_exits(python, coordinator):
    script = """
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=muster.init)
        worker.start()
        worker.join()
    """
    ranks = coordinator(2)
    parent = python(script, **ranks[1])
    assert python("muster.init().shutdown()", **ranks[0]).finish() == (0, "", "")
    assert parent.finish() == (0, "", "")


def hosted(rank, size, port):
    return {
        "MUSTER_RANK": rank,
        "MUSTER_WORLD_SIZE": size,
        "MUSTER_HOSTING": "hosted",
        "MUSTER_COORDINATOR": f"127.0.0.78:{port}",
        "MUSTER_COORDINATOR_BIND_ADDRESS": "127.0.0.78",
    }


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.78", 0)) as holder:
        return holder.getsockname()[1]


def test_a_frozen_host_is_held_to_the_heartbeat_timeout(python, port):
    script = "job = muster.init(heartbeat_timeout=2); print('in'); job.store.get('never', 600)"
    host, other = (python(script, **hosted(rank, 2, port)) for rank in range(2))
    assert other.line() == "in"
    host.send_signal(signal.SIGSTOP)
    assert "has been silent for 2s" in other.finish()[2]


def test_a_recoverable_rank_that_has_shut_down_waits_for_the_next_job(python, port):
    script = """
        with muster.init(recoverable=True) as job:
            while job.rank == 0 and len(job.live_ranks()) == 2:
                pass
        with muster.init(recoverable=True) as job:
            print(job.store.add("n") in (1, 2), len(job.live_ranks()))
    """
    workers = [python(script, **hosted(rank, 2, port)) for rank in range(2)]
    assert [worker.output() for worker in workers] == ["True 2\n"] * 2


def test_a_host_raises_its_limit_on_open_files(python, port):
    script = """
        import resource
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
        try:
            muster.init(timeout=0.01)
        except TimeoutError:
            print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 200)
    """
    assert python(script, **hosted(0, 100, port)).output() == "True\n"


def test_a_communicator_is_made_although_a_rank_is_restarted_meanwhile(python, coordinator):
    ranks = coordinator(3, recoverable=True)
    link = "job.communicator(timeout=600).barrier()"
    first = python(f"job = muster.init(); {link}", **ranks[0])
    victim = python(f"job = muster.init(); {link}", **ranks[2])
    late = python(
        f"""
        job = muster.init()
        job.store.get(".muster/addresses/offers/1/2")
        print("offered")
        input()
        {link}
        """,
        **ranks[1],
    )
    assert late.line() == "offered"
    victim.kill()
    victim.wait()
    print(file=late.stdin, flush=True)
    successor = python(
        f"job = muster.init(); job.store.get('.muster/addresses/book/1'); {link}", **ranks[2]
    )
    assert [worker.output() for worker in (first, late, successor)] == [""] * 3
