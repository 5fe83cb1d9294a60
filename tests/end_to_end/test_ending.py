"""Status 0 means that the program has had its whole result."""

import pytest

LOOP = """
for step in muster.Replica({"w": w}).steps(20):
    if step.commit():
        w += 1
"""
PIPED = ["sh", "-c", '"$@" 2>&1 | cat', "sh"]


def test_a_clean_finish_says_what_was_trained_and_leaves_nothing(run, tmp_path):
    job = run(LOOP + "report()").ends()
    assert job.results == {0: 20, 1: 20}
    assert "finished 20 steps" in job.last_line
    assert "0 failures and 0 heals; this run trained 20 steps" in job.last_line
    assert [each.name for each in tmp_path.iterdir()] == ["program0.py"]


def test_a_worker_that_is_restarting_at_the_end_gets_the_final_state(run):
    job = run("""
        if os.path.exists("died") and RANK == 0:
            await_file("ended")
        for step in muster.Replica({"w": w}).steps(20):
            if RANK == 0 and step.number == 18:
                die_once()
            if step.commit():
                w += 1
        once("ended")
        report()
    """).ends()
    assert job.results == {0: 20, 1: 20}
    assert "1 failure" in job.last_line


@pytest.mark.parametrize("wrap", [(), PIPED])
def test_a_worker_that_is_killed_after_its_loop_comes_back(run, wrap):
    job = run(LOOP + "if RANK == 0: die_once()\nreport()", wrap=wrap).ends()
    assert job.results == {0: 20, 1: 20}


@pytest.mark.parametrize("wrap", [(), PIPED])
def test_a_program_that_always_fails_after_its_loop_fails_the_job_and_keeps_the_state(run, wrap):
    job = run(LOOP + "if RANK == 0: sys.exit(3)", wrap=wrap).ends(1)
    assert "rank 0 exited with status 3 and has failed twice after its last step" in job.log
    assert job.saved() == [20]


@pytest.mark.parametrize(("victim", "status"), [(0, 1), (1, 0)])
def test_only_rank_0_fails_the_job_by_missing_its_loops_variables(run, victim, status):
    job = run(LOOP + f"if RANK == {victim}: die_once()\nprint(step.number)").ends(status)
    assert f"rank {victim} did not end with the final state" in job.last_line
    assert job.saved() == [20]


def test_a_kill_that_a_pipeline_hides_is_a_failure(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(20):
            if step.number == 5 + 5 * RANK:
                die_once(f"died{RANK}")
            if step.commit():
                w += 1
        report()
        """,
        wrap=PIPED,
    ).ends()
    assert job.results == {0: 20, 1: 20}
    assert "2 failures" in job.last_line


@pytest.mark.parametrize(("code", "status"), [(0, 0), (3, 1)])
def test_an_exit_without_clean_up_keeps_its_status_behind_a_wrapper(run, code, status):
    job = run(LOOP + f"os._exit({code})", wrap=PIPED).ends(status)
    assert ("0 failures" in job.last_line) == (code == 0)


def test_a_pipeline_hides_no_kill_of_a_restarted_worker_before_its_replica(run):
    program = 'if os.path.exists("died"): die_once("early")' + LOOP + "die_once()\nreport()"
    job = run(program, wrap=PIPED, workers=1).ends()
    assert job.results == {0: 20}
    assert "2 failures" in job.last_line


def test_a_job_whose_workers_exit_in_their_loops_has_not_succeeded(run):
    job = run("""
        for step in muster.Replica({"w": w}).steps(20):
            if step.number == 7:
                sys.exit(0)
            if step.commit():
                w += 1
    """).ends(1)
    assert "the job has not finished" in job.log
    assert job.saved() == [7]


@pytest.mark.parametrize(
    "body",
    [
        "if RANK == 1 and step.number == 6: step.stop()\n    if step.commit(): w += 1",
        "if step.commit(): w += 1\n    if RANK == 1 and step.number == 6: step.stop()",
        "if step.commit(): w += 1\n    if w[0] == 7: break",
        "if step.number == 7: break\n    if step.commit(): w += 1",
    ],
    ids=["stop before", "stop after", "break after", "break before"],
)
def test_an_early_end_is_every_members_and_a_restarted_worker_does_not_train_on(run, body):
    job = run(
        "if os.path.exists('died') and RANK == 2: await_file('ended')\n"
        "for step in muster.Replica({'w': w}).steps(1000):\n"
        "    if RANK == 2 and step.number == 3: die_once()\n"
        f"    {body}\n"
        "once('ended')\n"
        "report()",
        workers=3,
    ).ends()
    assert job.results == {0: 7, 1: 7, 2: 7}
    assert "stopped at step 7 of 1000" in job.last_line


@pytest.mark.parametrize(("leaver", "results"), [(0, {0: 20, 1: 20}), (1, {0: 20, 1: 5})])
def test_one_members_break_leaves_the_others_to_finish_and_rank_0_comes_back(run, leaver, results):
    job = run(f"""
        for step in muster.Replica({{"w": w}}).steps(20):
            if step.commit():
                w += 1
            if RANK == {leaver} and w[0] == 5:
                break
        report()
    """).ends()
    assert job.results == results
    assert ("rank 0 has left its loop" in job.log) == (leaver == 0)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_restarted_member_whose_patience_began_afresh_does_not_train_on(run, victim):
    job = run(
        f"""
        patience = 30
        for step in muster.Replica({{"w": w}}).steps(1000):
            if RANK == {victim} and step.number == 10:
                die_once()
            if step.commit():
                w += 1
                patience -= 1
            if patience == 0:
                break
        report()
    """,
        "--min-replicas=2",
    ).ends()
    assert job.results == {0: 30, 1: 30}


def test_a_stop_outlives_the_member_that_asked_for_it(run):
    job = run("""
        for step in muster.Replica({"w": w}).steps(1000):
            if step.commit():
                w += 1
                if RANK == 0 and step.number == 6:
                    step.stop()
                    die_once()
        report()
    """).ends()
    assert job.results == {0: 7, 1: 7}


@pytest.mark.parametrize(("count", "status"), [(20, 0), (15, 1)])
def test_a_zip_that_runs_out_finishes_the_job_only_after_its_last_step(run, count, status):
    job = run(
        f"""
        for _, step in zip(range({count}), muster.Replica({{"w": w}}).steps(20)):
            if step.commit():
                w += 1
        """,
        workers=1,
    ).ends(status)
    assert f"this run trained {count} steps" in job.last_line


def test_an_exception_after_the_commit_is_no_break(run):
    job = run("""
        for step in muster.Replica({"w": w}, checkpoint_every=5).steps(20):
            if step.commit():
                w += 0.5
                if step.number == 12 and once(f"raised{RANK}"):
                    raise OSError("half updated")
                w += 0.5
        report()
    """).ends()
    assert job.results == {0: 20, 1: 20}
    assert "1 rollback" in job.last_line


STAGES = """
for stage, total in enumerate((10, 1000, 10)):
    extra = np.zeros(stage + 1)
    for step in muster.Replica({"w": w, "extra": extra}, **OPTIONS).steps(total):
        if stage == 2 and step.number == 4:
            TROUBLE
        if step.commit():
            w += 1
            if stage == 1 and step.number == 4:
                step.stop()
    print(f"stage {stage} of {RANK} ends on {w[0]:g}", flush=True)
report()
"""


@pytest.mark.parametrize("options", ["{}", "{'checkpoint_dir': 'saved'}"])
def test_a_restarted_worker_passes_through_the_finished_stages(run, options):
    program = STAGES.replace("OPTIONS", options).replace("TROUBLE", "die_once(f'died{RANK}')")
    job = run(program).ends()
    assert job.results == {0: 25, 1: 25}
    assert job.out.count("stage 1 of 0 ends on 15") == 2
    assert "finished 3 stages, of 10, 5, 10 steps" in job.last_line


def test_a_job_that_is_resumed_does_not_train_on_in_a_stage_that_was_stopped(run, tmp_path):
    program = STAGES.replace("OPTIONS", "{}")
    first = run(program.replace("TROUBLE", "once(f'there{RANK}'); hang()"))
    first.await_files("there0", "there1").signal().ends(143)
    folder = first.last_line.split("--checkpoint-dir ")[1].strip('"')

    second = run(program.replace("TROUBLE", "pass"), "--checkpoint-dir", folder).ends()
    assert second.results == {0: 25, 1: 25}
    assert "stage 1 of 0 ends on 15" in second.out
    assert "trained 6 steps, having resumed from step 4 of stage 3" in second.last_line


def test_the_programs_that_a_script_runs_in_turn_are_stages(run):
    job = run(LOOP + "report()", wrap=["sh", "-c", '"$@" && "$@"', "sh"]).ends()
    assert "finished 2 stages, of 20, 20 steps" in job.last_line


def test_a_script_that_goes_on_after_a_killed_program_is_started_again(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(20):
            if RANK == 1 and step.number == 5:
                die_once()
            if step.commit():
                w += int(sys.argv[1])
        report()
        """,
        wrap=["sh", "-c", '"$@" 1; "$@" 2', "sh"],
    ).ends()
    assert job.results == {0: 40, 1: 40}
    assert job.out.count("rank 1 has 20") == 1
    assert "failed behind a wrapper that went on" in job.log


def test_a_run_that_skips_a_saved_stage_does_not_succeed(run):
    run(LOOP * 2, "--checkpoint-dir=saved").ends()
    job = run(LOOP, "--checkpoint-dir=saved").ends(1)
    assert "ended before the stage that is saved in" in job.log


@pytest.mark.parametrize(("state", "status"), [("w", 0), ("np.zeros(4)", 1)])
def test_a_replica_after_an_exception_is_a_new_try_only_on_the_same_state(run, state, status):
    job = run(
        f"""
        for trial in range(2):
            w = {state}
            try:
                for step in muster.Replica({{"w": w}}).steps(10):
                    if trial == 0 and step.number == 4:
                        raise FloatingPointError
                    if step.commit():
                        w += 1
            except FloatingPointError:
                pass
        report()
    """,
        "--max-restarts=0",
    ).ends(status)
    if status == 0:
        assert job.results == {0: 10, 1: 10}
    else:
        assert "may be a new try or the next stage" in job.log


def test_replicas_that_are_all_made_first_run_in_turn(run):
    job = run("""
        for replica in [muster.Replica({"w": w}) for _ in range(2)]:
            for step in replica.steps(5):
                if step.commit():
                    w += 1
        report()
    """).ends()
    assert job.results == {0: 10, 1: 10}


def test_a_replica_of_several_ranks_stops_and_comes_back_as_one(run):
    job = run(
        """
        for step in muster.Replica({"w": w}).steps(1000):
            if step.commit():
                w += 1 + RANK % 2
                if RANK == 3 and step.number == 6:
                    step.stop()
        if RANK == 1:
            die_once()
        report()
        """,
        "--ranks-per-replica=2",
        workers=4,
    ).ends()
    assert job.results == {0: 7, 1: 14, 2: 7, 3: 14}
