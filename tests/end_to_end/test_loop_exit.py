"""A `break` is told from an exception, however the loop is written."""

from textwrap import dedent, indent

import pytest

BODY = """
if step.commit():
    w[:] += 1
if w[0] == 3:
    LEAVE
"""

LOOPS = {
    "plain": "for step in steps:",
    "enumerate": "for _, step in enumerate(steps):",
    "progress bar": "for step in wrapped(steps):",
    "held": "held = enumerate(steps)\nfor _, step in held:",
}


@pytest.mark.parametrize("leave", ["break", "raise OSError"])
@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_only_a_break_finishes_the_job(run, loop, in_function, leave):
    code = LOOPS[loop] + indent(BODY.replace("LEAVE", leave), "    ")
    if in_function:
        code = "def train():\n" + indent(code, "    ") + "train()"
    start = """
        def wrapped(items):
            try:
                for item in items:
                    yield item
            finally:
                print("bar closed")

        steps = muster.Replica({"w": w}, checkpoint_dir="saved").steps(100)
    """
    job = run(dedent(start) + code, workers=0).ends(0 if leave == "break" else 1)
    assert job.saved("saved") == ([3] if leave == "break" else [])
