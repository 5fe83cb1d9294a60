"""One worker's own trouble does not end a job that is otherwise healthy."""

import pytest

SICK = """
if RANK == int(os.environ["SICK"]):
    sys.exit("no device")
for step in muster.Replica({"w": w}).steps(20):
    if step.commit():
        w += 1
report()
"""


def test_a_worker_that_never_starts_sits_out(run):
    job = run(SICK, workers=3, SICK=2).ends()
    assert job.results == {0: 20, 1: 20}
    assert "rank 2 did not end with the final state" in job.last_line
    assert job.saved() == [20]


def test_the_job_trains_without_rank_0_but_does_not_claim_a_result(run):
    job = run(SICK, workers=3, SICK=0).ends(1)
    assert job.results == {1: 20, 2: 20}
    assert "which is rank 0's to save" in job.log
    assert job.saved() == [20]


def test_a_worker_that_has_sat_out_comes_back_for_the_result(run):
    program = SICK.replace('["SICK"])', '["SICK"]) and not os.path.exists("mended")')
    job = run(program.replace("w += 1", "w += 1; once('mended')"), SICK=0).ends()
    assert job.results == {0: 20, 1: 20}


def test_a_job_whose_workers_are_all_sick_fails(run):
    assert "5 times in a row" in run("sys.exit('no device')").ends(1).log


@pytest.mark.parametrize("sick", [0, 1])
def test_a_member_that_is_out_of_descriptors_is_restarted(run, sick):
    job = run(
        """
        import resource
        for step in muster.Replica({"w": w}).steps(20):
            if step.number == 10 and RANK == int(os.environ["SICK"]) and once("sick"):
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            if step.number == 11 and RANK == 2:
                die_once()
            if step.commit():
                w += 1
        report()
        """,
        workers=3,
        SICK=sick,
    ).ends()
    assert job.results == {0: 20, 1: 20, 2: 20}
    assert "Too many open files" in job.log


def test_replicas_that_read_one_checkpoint_do_not_depend_on_the_first(run):
    program = """
        calls = []
        def save():
            calls.append(1)
            if RANK == 0 and os.environ["STEPS"] == "20" and len(calls) > 2:
                die_once()
            return {"w": w}
        replica = muster.Replica((save, lambda s: np.copyto(w, s["w"])), checkpoint_dir="saved")
        for step in replica.steps(int(os.environ["STEPS"])):
            if step.commit():
                w += 1
        report()
    """
    run(program, workers=3, STEPS=10).ends()
    job = run(program, "--shrink-only", workers=3, STEPS=20).ends()
    assert job.results == {0: 20, 1: 20, 2: 20}
    assert "rollback" not in job.log
