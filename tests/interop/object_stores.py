"""Checkpoints in SeaweedFS's S3 server and its FUSE mount, and in an emulator of Google's storage.

object_stores_test runs this where nothing else can be reached, so the ports are free.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import fsspec
import pytest

from testbed import await_condition

PROGRAM = Path(__file__).parents[1] / "end_to_end/large_state.py"
S3, GOOGLE, FILER = "http://127.0.0.1:8333", "http://127.0.0.1:9023", "127.0.0.1:8888"
os.environ |= {
    "AWS_ENDPOINT_URL": S3,
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": GOOGLE,
    "FSSPEC_GS": json.dumps({"token": "anon", "project": "dummy"}),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would call an API that the emulator lacks.
    "OPENBLAS_NUM_THREADS": "1",
}
fsspec.config.set_conf_env(fsspec.config.conf)


@contextlib.contextmanager
def running(folder, *command):
    with (folder / "log").open("a") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def succeeds(call):
    try:
        call()
    except OSError:
        return False
    return True


def request(url, method="GET", body=None):
    headers = {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method)).close()


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    flags = ["-ip=127.0.0.1", "-dir=.", "-s3", "-volume.max=100", "-master.volumeSizeLimitMB=1000"]
    with running(folder, os.environ["WEED"], "server", "-master.telemetry=false", *flags) as server:
        await_condition(lambda: succeeds(lambda: request(f"{S3}/healthz")), "S3 is up")
        fsspec.filesystem("s3").mkdir("bucket")
        await_condition(
            lambda: succeeds(lambda: fsspec.filesystem("s3").pipe_file("bucket/up", b"up")),
            "S3 takes files",
        )
        yield server


@pytest.fixture
def s3(seaweed, request):
    return f"s3://bucket/{request.node.originalname}"


@pytest.fixture
def gs(tmp_path):
    flags = ["--host=127.0.0.1", "--port=9023", "--default-bucket=bucket", "--in-memory"]
    with running(tmp_path, sys.executable, "-m", "gcp_storage_emulator", "start", *flags):
        await_condition(lambda: succeeds(lambda: request(GOOGLE)), "the emulator is up")
        yield "gs://bucket/run"


@pytest.fixture
def mounted(seaweed, tmp_path):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("this host lets nobody mount FUSE")
    (place := tmp_path / "mounted").mkdir()
    with running(tmp_path, os.environ["WEED"], "mount", f"-filer={FILER}", f"-dir={place}"):
        await_condition(place.is_mount, "it is mounted")
        yield str(place / "run")
    subprocess.run(["umount", "--lazy", place], check=True)


@pytest.fixture
def muster(start):
    return lambda *words, **variables: start(sys.executable, "-m", "muster", *words, **variables)


@pytest.fixture
def train(muster):
    def call(folder, steps, every=1, **variables):
        flags = ["-n2", "--heartbeat-timeout=10m", "--max-restarts=0", "--"]
        variables = {"FROZEN": 4, "TRAINED": 4, **variables}
        return muster("run", *flags, sys.executable, PROGRAM, folder, steps, every, **variables)

    return call


def listed(muster, folder):
    lines = muster("checkpoint", "list", folder).finish()[1].splitlines()[1:]
    return [int(line.split()[0]) for line in lines if "MiB" in line]


@pytest.mark.parametrize("kind", ["s3", "gs", "mounted"])
def test_a_job_resumes_after_kills_and_a_signal(train, muster, request, tmp_path, kind):
    folder, reached = request.getfixturevalue(kind), 0
    for number in (signal.SIGKILL, signal.SIGTERM):
        job = train(folder, 10**6)
        assert [job.line(), job.line()] == [f"began at {reached}"] * 2, job.finish()
        await_condition(lambda: max(listed(muster, folder), default=0) > reached, "one is there")  # noqa: B023
        job.send_signal(number)
        assert "passes over" not in job.finish()[2]
        reached = max(listed(muster, folder))
    for steps in (reached + 1, reached + 2):
        train(folder, steps).output()
    assert listed(muster, folder) == [reached, reached + 1, reached + 2]
    assert muster("checkpoint", "verify", folder).output().count(": ok\n") == 3
    assert "8 tensors" in muster("checkpoint", "export", folder, tmp_path / "all").output()

    system, path = fsspec.url_to_fs(folder, use_listings_cache=False)
    files = system.ls(max(system.ls(path, detail=False)), detail=True)
    # What each writer sent is its half of the trained arrays. The frozen ones were there already.
    assert sorted(each["size"] >> 20 for each in files)[:4] == [0, 0, 16, 16]
    assert len(system.ls(path, detail=False)) == 3


def test_a_second_job_is_refused(train, s3):
    first = train(s3, 10**6, 10**6, FROZEN=0, TRAINED=1)
    assert first.line() == "began at 0"
    status, _, log = train(s3, 1, FROZEN=0, TRAINED=1).finish()
    assert (status, "another job is running" in log) == (1, True), log


@pytest.mark.parametrize(
    ("folder", "variables", "message"),
    [
        ("s3://nothing-here/run", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "PermissionError"),
        ("s3://bucket/run", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Could not connect"),
        ("nonsense://bucket/run", {}, "Protocol not known"),
    ],
)
def test_a_store_that_is_of_no_use_fails_the_job_at_once(
    train, seaweed, folder, variables, message
):
    status, out, log = train(folder, 1, FROZEN=0, TRAINED=1, **variables).finish()
    assert (status, out, message in log, folder in log) == (1, "", True, True), log
