from contextlib import ExitStack

import pytest

from rig import TOKEN, Rig


@pytest.fixture
def rig(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A job that is killed leaves its checkpoints there.
    with ExitStack() as stack:
        made = Rig(stack, build, tmp_path)
        yield made
        for program in made.started:
            print(" ".join(program.command), program.log, sep="\n", end="\n\n")  # If it has failed.
    assert not any(TOKEN in program.log for program in made.started)
