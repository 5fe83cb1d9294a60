"""A signal to `muster run` loses no committed step."""

import os
import signal

import pytest

LONG_STEP = """
for step in muster.Replica({"w": w}).steps(1000):
    if step.number == 30:
        pathlib.Path(f"there{RANK}").write_text(str(os.getpid()))
        hang()
    if step.commit():
        w += 1
"""
NEVER = "--grace-period=10m"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_step_that_goes_on_does_not_hold_up_the_save(run, number):
    job = run(LONG_STEP, NEVER).await_files("there0", "there1").signal(number).ends(128 + number)
    assert job.saved() == [30]
    assert "to resume, run the same command with --checkpoint-dir" in job.last_line


def test_neither_a_wrapper_nor_a_helper_gets_the_signal_before_the_save(run):
    helper = """
import subprocess
subprocess.Popen(["sleep", "10000"])
signal.signal(signal.SIGCHLD, lambda *_: os._exit(9))
"""
    job = run(helper + LONG_STEP, NEVER, wrap=["sh", "-c", '"$@"; exit', "sh"])
    assert job.await_files("there0", "there1").signal().ends(143).saved() == [30]


def test_a_wrapper_that_dies_of_a_signal_does_not_take_the_state_with_it(run, tmp_path):
    program = LONG_STEP.replace("== 30", "== 30 and not os.path.exists('there0')") + "report()"
    job = run(program, NEVER, workers=1, wrap=["sh", "-c", 'echo $$ >shell; "$@"; exit', "sh"])
    job.await_files("there0")
    os.kill(int((tmp_path / "shell").read_text()), signal.SIGUSR1)
    assert "rollback to step 30" in job.ends().log
    assert job.results == {0: 1000}


def test_what_a_forward_pass_has_changed_is_saved_as_it_was(run):
    program = """
        mean = np.zeros(1)
        replica = muster.Replica({"w": w}, buffers={"mean": mean}, checkpoint_dir="saved")
        for step in replica.steps(10):
            mean += 1
            if step.number == 5 and once(f"there{RANK}"):
                hang()
            if step.commit():
                w += 1
        assert mean[0] == 10
    """
    run(program, NEVER).await_files("there0", "there1").signal().ends(143)
    assert "resuming from step 5" in run(program).ends().log


def test_a_save_callback_is_called_while_the_step_goes_on(run):
    program = LONG_STEP.replace('{"w": w}', '(lambda: {"w": w}, lambda s: np.copyto(w, s["w"]))')
    assert run(program, NEVER).await_files("there0", "there1").signal().ends(143).saved() == [30]


def test_every_rank_of_a_replica_saves_its_shard(run):
    job = run(LONG_STEP, NEVER, "--ranks-per-replica=2", workers=4)
    job.await_files(*(f"there{rank}" for rank in range(4))).signal().ends(143)
    assert len(list(job.folder.glob("muster-*/step-000000030-*/manifest.shard-*"))) == 2


def test_the_grace_period_waits_for_an_evaluation_that_stands_before_the_save(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(1000):
            if step.commit():
                w += 1
                if w[0] == 30:
                    once(f"there{RANK}")
                    time.sleep(8)
        """,
        "--grace-period=2s",
    )
    assert job.await_files("there0", "there1").signal().ends(143).saved() == [30]


def test_one_member_in_its_evaluation_does_not_hold_up_the_others_save(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(1000):
            if step.number == 30:
                once("there1")
            if step.commit():
                w += 1
                if w[0] == 30 and RANK == 0:
                    once("there0")
                    hang()
        """,
        "--grace-period=3s",
    )
    assert job.await_files("there0", "there1").signal().ends(143).saved() == [30]
    assert "killing rank 0, as the grace period is over" in job.log


def test_a_program_whose_own_handler_is_too_slow_is_saved_before_it_is_killed(run):
    program = "signal.signal(signal.SIGTERM, lambda *_: print('handled', flush=True))" + LONG_STEP
    job = run(program, "--grace-period=100ms").await_files("there0", "there1").signal().ends(143)
    assert job.out.count("handled") == 2
    assert job.saved() == [30]


def test_a_second_signal_ends_the_wait(run):
    program = "signal.signal(signal.SIGTERM, lambda *_: once('handled'))" + LONG_STEP
    job = run(program, NEVER).await_files("there0", "there1").signal().await_files("handled")
    assert "for a second signal" in job.signal(signal.SIGINT).ends(143).log


def test_ctrl_c_reaches_a_program_that_runs_alone_once_the_state_is_saved(run):
    job = run(
        """
        try:
            for step in muster.Replica({"w": w}, checkpoint_dir="saved").steps(10**9):
                if step.commit():
                    w += 0.5
                    once("there")
                    w += 0.5
        except KeyboardInterrupt:
            print(int(w[0]), w[0] % 1)
        """,
        workers=0,
    )
    steps, rest = job.await_files("there").signal(signal.SIGINT).ends().out.split()
    assert (int(steps), rest) == (job.saved("saved")[-1], "0.0")


@pytest.mark.parametrize("wrap", [(), ["sh", "-c", '"$@"; exit', "sh"]])
def test_sigusr1_asks_for_a_checkpoint(run, wrap):
    job = run(
        """
        replica = muster.Replica({"w": w}, checkpoint_every=10**9, checkpoint_interval=10**6)
        for step in replica.steps(10**9):
            if step.commit():
                w += 1
                once("there")
                if list(pathlib.Path().glob("muster-*/step-*")):
                    step.stop()
        """,
        wrap=wrap,
    )
    assert "0 failures" in job.await_files("there").signal(signal.SIGUSR1).ends().last_line


def test_sigusr1_is_the_programs_if_it_handles_it(run):
    job = run("""
        signal.signal(signal.SIGUSR1, lambda *_: once(f"handled{RANK}"))
        for step in muster.Replica({"w": w}).steps(1):
            once(f"there{RANK}")
            await_file(f"handled{RANK}")
            step.commit()
    """)
    job.await_files("there0", "there1").signal(signal.SIGUSR1).ends()


@pytest.mark.parametrize("end", ["break", "step.stop()"])
def test_a_program_that_ends_its_loop_for_a_signal_trains_on_when_it_is_resumed(run, end):
    program = f"""
        signal.signal(signal.SIGTERM, lambda *_: once(f"told{{RANK}}"))
        for stage in range(2):
            for step in muster.Replica({{"w": w}}, checkpoint_dir="saved").steps(20):
                if step.commit():
                    w += 1
                if step.number == 9 and once(f"there{{RANK}}"):
                    await_file(f"told{{RANK}}")
                    {end}
        report()
    """
    first = run(program).await_files("there0", "there1").signal().ends(143)
    assert "to resume" in first.last_line
    assert run(program).ends().results == {0: 40, 1: 40}


def test_sigusr1_does_not_kill_workers_that_are_starting(run):
    job = run(
        """
        signal.signal(signal.SIGUSR2, lambda *_: once(f"told{RANK}"))
        once(f"there{RANK}")
        await_file(f"told{RANK}")
        """,
        "--max-restarts=0",
    )
    job.await_files("there0", "there1").signal(signal.SIGUSR1).signal(signal.SIGUSR2).ends()
