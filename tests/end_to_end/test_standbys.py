"""A restart is warm, and the program cannot tell."""

import json
import sys

import pytest

# The first process dies once its standby is ready, and the second says what it finds.
REST = """
import json, os, sys, time
with open("runs", "a") as runs:
    print(os.getpid(), file=runs)
if not os.path.exists("died"):
    while not os.path.exists("go"):
        time.sleep(0.01)
    open("died", "w").close()
    os._exit(1)
print(json.dumps({
    "pid": os.getpid(),
    "view": [__name__, __file__, sys.argv, sys.orig_argv, sys.path, sys.stdin.read(), dir()],
    "score": open("/proc/self/oom_score_adj").read(),
    "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"],
}))
"""


@pytest.fixture
def restart(start, build, tmp_path):
    """Returns the standby's last word, and the launcher, whose worker then dies."""

    def call(head, *words, meanwhile=lambda: None, flags=()):
        (tmp_path / "train.py").write_text(head + REST)
        command = [build / "bin/muster", "run", "-n1", "--restart=all", *flags, "--"]
        job = start(*command, sys.executable, *(words or ["train.py"]), MUSTER_LOG="debug")
        news = next(line for line in job.stderr if "stands by" in line or "standby is" in line)
        assert len((tmp_path / "runs").read_text().split()) == 1
        meanwhile()
        (tmp_path / "go").touch()
        return news, job

    return call


@pytest.mark.parametrize("words", [["-u", "train.py", "a b"], ["-m", "train", "--x"]], ids=str)
def test_the_standby_becomes_the_program_as_python_would_start_it(restart, start, build, words):
    news, job = restart("import numpy\n", *words)
    warm = json.loads(job.output())
    assert f"process {warm['pid']} stands by" in news
    assert warm["restarts"] == "1"
    cold = json.loads(
        start(build / "bin/muster", "run", "-n1", "--", sys.executable, *words).output()
    )
    assert (warm["view"], warm["score"]) == (cold["view"], cold["score"])


def test_nothing_is_imported_ahead_of_the_programs_own_settings(restart):
    news, job = restart("import os\nos.environ['OPENBLAS_NUM_THREADS'] = '1'\nimport numpy\n")
    assert "does not begin by importing" in news
    assert json.loads(job.output())["restarts"] == "1"


def test_an_edit_since_the_standby_started_counts(restart, tmp_path):
    edited = "import sys\nprint('numpy' in sys.modules)\n"
    _, job = restart("import numpy\n", meanwhile=lambda: (tmp_path / "train.py").write_text(edited))
    assert job.output() == "False\n"


def test_a_module_of_the_programs_is_read_and_not_run(restart, tmp_path):
    (tmp_path / "model.py").write_text("import numpy\nopen('imports', 'a').write('x')\n")
    news, job = restart("import model\n")
    assert f"process {json.loads(job.output())['pid']} stands by" in news
    assert (tmp_path / "imports").read_text() == "xx"


def test_a_traceback_has_only_the_programs_frames(restart):
    _, job = restart("import numpy, os\n1 / (not os.path.exists('died'))\n")
    assert "<standby>" not in (log := job.finish()[2])
    assert "ZeroDivisionError" in log
