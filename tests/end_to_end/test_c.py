"""The C interface, which Julia uses too."""

import pytest

PROGRAM = """
    import ctypes as c
    library = c.CDLL(os.environ["LIBRARY"])

    def call(name, *args):
        assert getattr(library, "muster_" + name)(*args) == 0, name

    replica, step, active, committed = c.c_void_p(), c.c_int64(), c.c_int32(), c.c_int()
    call("replica_create", None, c.c_size_t(0), None, c.byref(replica))
    while call("replica_next", replica, c.c_int64(100), c.byref(step)) or step.value >= 0:
        call("step_active_members", replica, c.byref(active))
        call("step_commit", replica, c.byref(committed))
        w[0] += active.value * committed.value
        if step.value == 4:
            {end}
    report()
    library.muster_replica_free(replica)
"""


@pytest.mark.parametrize(
    "end", ['RANK == 1 and call("step_stop", replica)', 'call("replica_break", replica); break']
)
def test_a_program_sees_the_spares_and_ends_early(run, build, end):
    library = build.resolve() / "lib/libmuster.so"
    job = run(PROGRAM.format(end=end), "--max-replicas=2", workers=3, LIBRARY=library).ends()
    assert job.results == {0: 10, 1: 10, 2: 10}
    assert "stopped at step 5 of 100" in job.last_line
