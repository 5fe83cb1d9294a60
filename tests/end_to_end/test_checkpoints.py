"""Checkpoints come by default, belong to one run, and never fail in silence."""

import shutil

import pytest

import muster

LOOP = """
for step in muster.Replica({"w": w}, checkpoint_dir=os.environ.get("WHERE", "saved")).steps(20):
    if step.commit():
        w += 1
report()
"""
# A limit on the size of files stands in for a full disk.
FULL_DISK = """
import resource
def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
w = np.zeros(1000)
"""


def test_the_loss_of_every_worker_goes_back_to_a_checkpoint_by_default(run):
    job = run("""
        for step in muster.Replica({"w": w}).steps(1500):
            while step.number == 1400 and not list(pathlib.Path().glob("muster-*/step-*")):
                time.sleep(0.01)
            if step.number == 1400:
                die_once(f"died{RANK}")
            if step.commit():
                w += 1
        report()
    """).ends()
    assert job.results == {0: 1500, 1: 1500}
    assert "1 rollback (to step 1000)" in job.last_line


def test_checkpoints_come_by_time(run):
    job = run("""
        for step in muster.Replica({"w": w}, checkpoint_interval=0.05).steps(999):
            time.sleep(0.2)
            if step.commit():
                w += 1
    """)
    job.await_files("muster-*/step-*").signal().ends(143)
    assert job.saved()[0] < 999


def test_an_exception_in_a_step_loses_no_committed_step(run):
    job = run("""
        for step in muster.Replica({"w": w}).steps(100):
            if step.number == 30 and 3 in step.share(4):
                raise OSError("a bad sample")
            if step.commit():
                w += 1
                once(f"committed-{step.number}-{RANK}") or print("again")
    """).ends(1)
    assert job.saved() == [30]
    assert "again" not in job.out
    assert "step 30 is saved in" in job.last_line


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_and_a_run_with_nothing_left_say_so(run, workers):
    run(LOOP, workers=workers).ends()
    assert "nothing left to train" in run(LOOP, workers=workers).ends().log
    longer = run(LOOP.replace("20", "30"), workers=workers).ends()
    assert "resuming from step 20 of 30" in longer.log
    assert longer.results[0] == 30


@pytest.mark.parametrize("workers", [0, 1])
def test_a_second_job_on_a_folder_is_refused_until_the_first_is_dead(run, workers):
    first = run(LOOP.replace("if step", "once('there'); hang()\n    if step"), workers=workers)
    first.await_files("there")
    assert "another job is running" in run(LOOP, workers=workers).ends(1).log
    first.child.kill()
    first.child.finish()
    assert run(LOOP, workers=workers).ends().results == {0: 20}


def test_a_folder_stays_the_jobs_while_its_only_worker_restarts(run):
    restarts = "if os.path.exists('died'): once('there'); hang()\n"
    first = run(restarts + LOOP.replace("if step", "die_once()\n    if step"), workers=1)
    first.await_files("there")
    assert "another job is running" in run(LOOP, workers=1).ends(1).log


def test_a_lock_from_another_host_counts_only_while_it_is_fresh(run, tmp_path):
    (tmp_path / "saved").mkdir()
    lock = tmp_path / "saved/.muster-lock-00000000000000ab_00000000000000cd_1_00000000000000ef"
    lock.touch()
    refused = run(LOOP, workers=0)
    while refused.child.poll() is None:
        lock.touch()
    assert "another job is running" in refused.ends(1).log
    run("os.utime(os.environ['LOCK'], (1, 1))" + LOOP, workers=0, LOCK=lock).ends()
    assert not lock.exists()


@pytest.mark.parametrize(
    ("where", "says"),
    [("nonsense:/bucket/run", "nonsense://bucket/run"), ("program0.py/saved", "of no use")],
)
def test_a_folder_that_cannot_work_is_refused_at_the_start(run, tmp_path, where, says):
    assert says in run(LOOP, workers=0, WHERE=where).ends(1).log
    assert [each.name for each in tmp_path.iterdir()] == ["program0.py"]


def test_a_tilde_is_the_home_folder(run):
    assert run(LOOP, workers=0, WHERE="~/saved").ends().saved("home/saved") == [20]


def test_a_failed_final_write_fails_the_job_and_the_state_goes_elsewhere(run):
    job = run("""
        for step in muster.Replica({"w": w}, checkpoint_dir="saved").steps(20):
            if RANK == 0 and step.number == 10:
                os.rename("saved", "away")
                once("saved")
            if step.commit():
                w += 1
    """).ends(1)
    assert "its final state, of step 20, could not be saved" in job.log
    assert job.saved("muster-rescued-*") == [20]
    assert "the state is in" in job.last_line


def test_several_failed_writes_in_a_row_fail_the_job(run):
    loop = """
fill_disk()
for step in muster.Replica({"w": w}, checkpoint_every=5).steps(10**9):
    if step.commit():
        w += 1
"""
    assert "3 checkpoints in a row could not be written" in run(FULL_DISK + loop).ends(1).log


def test_a_member_whose_own_writes_fail_leaves_them_to_another(run):
    loop = """
if RANK == 0:
    fill_disk()
for step in muster.Replica({"w": w}, checkpoint_dir="saved", checkpoint_every=5).steps(10**9):
    if step.commit():
        w += 1
        if len(list(pathlib.Path("saved").glob("step-*"))) == 3:
            step.stop()
"""
    assert len(run(FULL_DISK + loop).ends().saved("saved")) == 3


def test_a_checkpoint_needs_no_copy_of_the_state(run):
    job = run(
        """
        import resource
        w = np.ones(1 << 23)
        for step in muster.Replica({"w": w}, checkpoint_dir="saved", checkpoint_every=3).steps(8):
            if step.number == 1:
                pages = int(open("/proc/self/statm").read().split()[0])
                # The room is for a thread's stack and its allocator's arena.
                room = pages * resource.getpagesize() + w.nbytes // 2
                resource.setrlimit(resource.RLIMIT_AS, (room, room))
            if step.commit():
                w += 1
        """,
        workers=1,
        MALLOC_ARENA_MAX=1,
    ).ends()
    assert job.saved("saved")[0] == 3


def test_the_folder_is_read_again_before_a_rollback(run):
    job = run(
        """
        def load(state):
            w[:] = state["w"]
            if RANK == 1 and os.path.exists("died1") and once("read"):
                await_file("died0")

        if RANK == 0 and os.path.exists("died0"):
            await_file("rolled back")
        last = None
        for step in muster.Replica((lambda: {"w": w}, load), checkpoint_every=10).steps(10**6):
            if RANK == 1 and step.number == 12:
                die_once("died1")
            if RANK == 0 and os.path.exists("read") and not os.path.exists("died0"):
                last = last or step.number // 10 * 10 + 20
                if step.number == last + 5:
                    while not list(pathlib.Path().glob(f"muster-*/step-*0{last}-*")):
                        time.sleep(0.01)
                    print(last, flush=True)
                    die_once("died0")
            if os.path.exists("died0") and not step.learner:
                once("rolled back")
                step.stop()
            time.sleep(0.02)
            if step.commit():
                w += 1
        """,
        "--join-timeout=100ms",
    ).ends()
    assert f"rollback to step {int(job.out)}" in job.log


def test_an_array_of_a_callback_state_may_grow(run):
    program = """
        losses = []
        def load(state):
            losses[:] = state["losses"].tolist()
        def save():
            return {"losses": np.array(losses)}
        replica = muster.Replica((save, load), checkpoint_dir="saved")
        for step in replica.steps(int(os.environ["STEPS"])):
            if RANK == 1 and step.number == 15:
                die_once()
            if step.commit():
                losses.append([step.number, 1])
        w[0] = len(losses)
        report()
    """
    run(program, STEPS=10).ends()
    assert run(program, STEPS=20).ends().results == {0: 20, 1: 20}


def test_a_stop_record_of_format_1_is_read(run, root, tmp_path):
    stopping = LOOP.replace("w += 1", "w += 1\n        if w[0] == 7: step.stop()")
    run(stopping, workers=0).ends()
    shutil.copy(root / "tests/worker/checkpoints/stopped-1/stopped.txt", tmp_path / "saved")
    assert run(LOOP, workers=0).ends().results == {0: 7}


def test_a_job_that_was_stopped_early_can_be_run_on(run):
    run(LOOP.replace("w += 1", "w += 1\n        if w[0] == 7: break")).ends()
    assert run(LOOP).ends().results == {0: 20, 1: 20}


def test_a_renamed_checkpoint_can_be_read_and_no_job_silently_starts_over_beside_it(run, tmp_path):
    run(LOOP, workers=0).ends()
    (saved,) = tmp_path.glob("saved/step-*")
    assert "is itself the checkpoint of step 20" in run(LOOP, workers=0, WHERE=saved).ends(1).log
    best = saved.rename(tmp_path / "saved/best")
    assert muster.load_checkpoint(best).step == 20
    assert saved.name in run(LOOP, workers=0, WHERE=best).ends(1).log
    assert f"unless you rename it to {saved.name}" in run(LOOP, workers=0).ends().log


def test_the_last_line_names_no_damaged_checkpoint(run, tmp_path):
    run(LOOP, workers=1).ends()
    (good,) = tmp_path.glob("saved/step-*")
    shutil.copytree(good, good.with_name("step-000000020-" + "f" * 16))
    assert good.name in run(LOOP, workers=1).ends().last_line
    (good / "state.safetensors").unlink()
    assert "no usable checkpoint" in run(LOOP, workers=1).ends(1).last_line
