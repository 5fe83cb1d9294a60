"""The examples for PyTorch and JAX, under kill drills."""

import re
from pathlib import Path

import pytest


@pytest.fixture
def train(start, root, build, frameworks):
    """Returns each finisher's digest and score."""
    python, variables = frameworks

    def run(example, *flags, ranks=3, per_replica=1, drill=True):
        command = [build / "bin/muster", "run", "-n", ranks, "--heartbeat-timeout=10m"]
        if per_replica > 1:
            command += ["--ranks-per-replica", per_replica]
        if drill:
            # All must be there, so the job cannot finish before a victim has healed.
            command += [
                "--min-replicas",
                ranks // per_replica,
                "--drill=kill",
                "--drill-interval=100ms",
            ]
        command += ["--", python, root / "examples" / example, *flags]
        job = start(*command, **variables, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1)
        status, out, err = job.finish()
        assert status == 0, err
        results = re.findall(r"digest (\w+), \w+ ([\d.]+)", out)
        if drill:
            assert re.search(r"with [1-9]\d* failures? and [1-9]\d* heals?", err), err
            assert len(results) >= ranks - per_replica, out + err
        assert len(set(results)) == 1, out
        return results[0][0], float(results[0][1])

    return run


def test_cnn(train):
    assert train("torch/cnn.py", "--steps=300")[1] > 80


def test_diloco(train):
    assert train("torch/diloco.py", "--steps=400")[1] > 80


def test_language_model(train):
    example = "torch/language_model.py", "--steps=80", "--exact"
    assert train(*example) == (undisturbed := train(*example, ranks=1, drill=False))
    assert undisturbed[1] < 3.5  # It starts at ln 256, or 5.5.


def test_hsdp(train):
    example = "torch/hsdp.py", "--steps=100", "--exact"
    undisturbed = train(*example, ranks=2, per_replica=2, drill=False)
    assert train(*example, ranks=4, per_replica=2) == undisturbed
    assert undisturbed[1] > 70


def test_jax(train):
    example = "jax/classifier.py", "--steps=400", "--exact"
    assert train(*example) == (undisturbed := train(*example, ranks=1, drill=False))
    assert undisturbed[1] > 75


def test_the_plain_ddp_script_trains_too(start, root, frameworks):
    python, variables = frameworks
    run = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    program = ["--local-addr=127.0.0.1", root / "examples/torch/cnn_ddp.py", "--steps=100"]
    output = start(*run, *program, **variables, GLOO_SOCKET_IFNAME="lo").output()
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 75


def test_the_tutorial_ends_as_a_plain_run_does_and_logs_the_same(
    start, root, build, with_torch, tmp_path
):
    """It downloads the model. So little text is soon overfitted, and the run stops early."""
    python, variables = with_torch
    variables = {**variables, "HF_UPDATE_DOWNLOAD_COUNTS": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
    licences = Path("/usr/share/common-licenses")
    (tmp_path / "train.txt").write_text((licences / "Apache-2.0").read_text()[:4000])
    (tmp_path / "valid.txt").write_text((licences / "MPL-2.0").read_text()[:2500])
    flags = [
        "train.txt",
        "valid.txt",
        "--length=32",
        "--batch-size=1",
        "--eval-every=3",
        "--rate=1e-4",
    ]

    plain = start(python, Path(__file__).with_name("fine_tune_plain.py"), *flags, **variables)
    expected = re.findall(r"step (\d+): validation loss ([\d.]+)", plain.output())
    # All must be there, so the job cannot finish before a victim has healed.
    run = [build / "bin/muster", "run", "-n2", "--min-replicas=2", "--heartbeat-timeout=10m"]
    drill = ["--drill=kill", "--drill-interval=5s", "--", python]
    status, out, log = start(
        *run, *drill, root / "examples/torch/fine_tune.py", *flags, **variables
    ).finish()
    assert status == 0, log
    found = re.findall(r"step (\d+): validation loss ([\d.]+)", out)
    print(expected, found, log, sep="\n")

    assert int(re.search(r"with (\d+) failures", log)[1]) >= 2
    assert 3 < len(expected) < 20
    assert [step for step, _ in found] == [step for step, _ in expected]
    assert [float(loss) for _, loss in found] == pytest.approx(
        [float(e) for _, e in expected], abs=2e-4
    )
    compare = Path(__file__).with_name("fine_tune_compare.py")
    print(start(python, compare, "plain", "tuned", **variables).output())
