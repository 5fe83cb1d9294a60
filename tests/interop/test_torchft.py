"""torchft from PyPI with Muster. These use fixed ports, so each has a network of its own."""

import os
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# How many pass in 0.2.0. The nightly has no fewer.
OWN_TESTS = {
    "lighthouse_test": 4,
    "coordination_test": 1,
    "manager_test": 23,
    "manager_integ_test": 7,
    "local_sgd_integ_test": 28,
}


def packages_of(python):
    command = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.fixture(scope="session")
def nightly(root, build, tmp_path_factory):
    """A Python with the newest torchft, which needs the newest torch, and its variables.

    The package is the one that `make build-tests` makes.
    """
    base = subprocess.check_output([root / "scripts/python-env", "--frameworks"], text=True).strip()
    folder = tmp_path_factory.mktemp("nightly")
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    (packages_of(python) / "frameworks.pth").write_text(str(packages_of(base)))
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "-r", HERE / "requirements-torchft-nightly.txt"], check=True)
    return python, {"PYTHONPATH": build.resolve() / "python"}


@pytest.fixture(params=["frameworks", "nightly"], ids=["release", "nightly"])
def torchft(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_pytest(torchft, tmp_path):
    python, variables = torchft

    def run(*arguments, **more):
        isolated = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        if os.geteuid() != 0:
            isolated.append("--map-root-user")
        isolated += ["sh", "-ec", 'ip link set lo up; hostname localhost; "$@"', "sh"]
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": f"{variables['PYTHONPATH']}:{HERE}",
            "OMP_NUM_THREADS": "1",
            **more,
        }
        command = [
            *isolated,
            python,
            "-m",
            "pytest",
            "--quiet",
            "-p",
            "no:cacheprovider",
            *arguments,
        ]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1800
        )
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
        return int(re.search(r"(\d+) passed", result.stdout)[1])

    return run


def test_each_server_works_with_each_client(run_pytest):
    assert run_pytest(HERE / "torchft_pairs.py") == 17


def test_an_unmodified_job_survives_a_kill_and_a_restart_of_the_lighthouse(run_pytest):
    assert run_pytest(HERE / "torchft_job.py") == 2


def test_torchfts_own_tests_pass(run_pytest):
    modules = [f"torchft.{name}" for name in OWN_TESTS]
    assert run_pytest("-p", "use_muster", "--pyargs", *modules) >= sum(OWN_TESTS.values())


def test_diloco_gives_the_values_that_it_does_with_torchfts_module(run_pytest, torchft):
    # The package lacks the files that these tests compare with, so its own module writes them.
    (packages_of(torchft[0]) / "test_fixtures").mkdir(exist_ok=True)
    tests = ["--pyargs", "torchft.diloco_regression_test"]
    assert run_pytest(*tests, WRITE_FIXTURE="true") == 7
    assert run_pytest("-p", "use_muster", *tests) == 7
