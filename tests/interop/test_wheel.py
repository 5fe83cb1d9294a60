"""The package as users install it, alone and beside the frameworks."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

STEPS = 400
# Muster before and after every subset of the others.
OTHERS = ("torch", "jax", "grpc")
ORDERS = [
    (*before, "muster", *(name for name in reversed(OTHERS) if name not in before))
    for count in range(len(OTHERS) + 1)
    for before in itertools.combinations(OTHERS, count)
]


def fresh_environment(folder, *packages):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *packages], check=True, cwd=folder, env={"CXX": "c++", **os.environ})
    return folder / "bin"


def expect_a_drill_to_change_nothing(start, root, programs):
    example = [programs / "python", root / "examples/python/fashion_mnist.py", "--steps", STEPS]
    alone = start(*example).output()
    assert float(re.search(r"accuracy ([\d.]+)%", alone)[1]) > 78
    drill = [programs / "muster", "run", "-n3", "--drill=kill", "--drill-interval=100ms", "--"]
    status, out, err = start(*drill, *example).finish()
    assert (status, set(out.splitlines())) == (0, {alone.strip()}), err
    assert "killed by SIGKILL" in err


def test_the_wheel_trains_through_kills_with_its_own_libraries(start, root, wheel, tmp_path):
    programs = fresh_environment(tmp_path / "venv", wheel, "numpy")
    expect_a_drill_to_change_nothing(start, root, programs)

    package = next(programs.parent.glob("lib/*/site-packages/muster"))
    for binary in (next(package.glob("_core*.so")), package / "bin/muster"):
        paths = re.findall(r"=> (\S+)", start("ldd", binary).output())
        outside = {path.split("/")[-1].split(".")[0] for path in paths if str(tmp_path) not in path}
        assert outside <= {"libc", "libm", "libstdc++", "libgcc_s", "libz", "libatomic"}


def test_an_installation_from_the_repository_trains_through_kills(start, root, tmp_path):
    # A repository of the files as they are now, committed or not.
    listing = ["git", "-C", root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in start(*listing).output().split("\0"):
        if (root / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, tmp_path / "source" / name)
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        start(*git, *command).output()
    programs = fresh_environment(tmp_path / "venv", f"git+file://{tmp_path}/source", "numpy")
    expect_a_drill_to_change_nothing(start, root, programs)


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_real_calls_succeed_in_each_import_order(start, root, frameworks, order):
    python, variables = frameworks
    script = root / "tests/interop/beside_frameworks.py"
    assert start(python, script, *order, **variables).output() == "ok\n"


@pytest.mark.parametrize("order", [("muster", "torch"), ("torch", "muster")], ids="-".join)
def test_and_when_libraries_are_loaded_globally(start, root, frameworks, order):
    python, variables = frameworks
    script = root / "tests/interop/beside_frameworks.py"
    assert start(python, script, "global", *order, **variables).output() == "ok\n"
