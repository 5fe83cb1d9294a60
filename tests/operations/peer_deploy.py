"""`muster run` under real Slurm and around torch's DDP, and the files of deploy/."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from hosts import ROUTER
from rig import LONG_HEARTBEAT, TOKEN, await_members
from testbed import is_real_root
from watched import Etcd, eventually

PEERS = Path(os.environ["PEERS"])
needs_root = pytest.mark.skipif(not is_real_root(), reason="slurmd needs root")


@needs_root
def test_srun_on_two_nodes_with_a_kill_drill(rig, testbed, training):
    testbed.start_slurm()
    drill = ("--drill=kill", "--drill-interval=200ms", LONG_HEARTBEAT)
    srun = ("srun", "--nodes=2", "--ntasks-per-node=1")
    job = rig.muster("run", "-n2", *drill, "--", *training.pace, *training.command, on=srun)
    job.await_log("recovered in")
    for rank in range(4):
        job.await_record(lambda r, rank=rank: (r["rank"], r.get("members")) == (rank, 4), start=0)
    # A worker that is killed in the last steps is not needed again.
    assert training.finish(job)


@needs_root
@pytest.mark.parametrize("elected", [False, True])
def test_the_sbatch_script(rig, root, testbed, training, elected):
    testbed.start_slurm()
    variables = {"PATH": f"{rig.build / 'bin'}:{os.environ['PATH']}", "WORKERS": 2}
    variables["ETCD"] = Etcd(rig.stack, rig.folder, 1).urls[0] if elected else ""
    sbatch = ("sbatch", "--parsable", "--nodes=2", "--chdir", rig.folder)
    job = rig.start(*sbatch, root / "deploy/train.sbatch", *training.command, **variables)
    assert job.wait() == 0, job.log
    (number,) = job.out
    ask = ["squeue", "--noheader", "--states=all", "--format=%T", "--jobs", number]

    def outcome():
        state = subprocess.check_output(ask, text=True).strip()
        return state in ("COMPLETED", "FAILED") and state

    output, folder = rig.folder / f"muster-{number}.out", rig.folder / f"muster-{number}"
    assert eventually(outcome, "the batch job has ended") == "COMPLETED", output.read_text()
    assert all(training.digest in (folder / f"rank-{rank}.log").read_text() for rank in range(4))
    assert '"finished"' in (folder / "events").read_text()
    assert (folder / "token").read_text() not in output.read_text()
    assert ("leading, in term" in output.read_text()) == elected


DDP = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if (attempt, dist.get_rank()) == (0, 1):
    os.kill(os.getpid(), 9)
model(torch.tensor([1.0 + 2 * dist.get_rank()])).backward()
print(attempt, model.module.weight.grad.item(), flush=True)
dist.barrier()
os._exit(0)
"""


def test_restart_all_runs_a_plain_ddp_script_again(rig, hosts):
    options = {"program": [PEERS / "torch/bin/python", "-c", DDP], "workers": 1}
    flags = (LONG_HEARTBEAT, "--restart=all", "--nnodes=2")
    runs = [
        rig.host("h0:29510", *flags, f"--node-rank={i}", on=hosts[i].enter, **options)
        for i in (0, 1)
    ]
    assert [(run.wait(), run.out) for run in runs] == [(0, ["1 2.0"])] * 2


@pytest.fixture
def validate(rig):
    """Has a real API server check a manifest, and returns its objects."""
    tools, key = PEERS / "kubernetes/bin", rig.folder / "key"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    (rig.folder / "users").write_text("secret,admin,1,system:masters\n")
    port = rig.new_address().split(":")[1]
    rig.start(
        tools / "kube-apiserver",
        *("--etcd-servers", Etcd(rig.stack, rig.folder / "api", 1).urls[0]),
        *("--cert-dir", rig.folder, "--token-auth-file", rig.folder / "users"),
        *("--bind-address=127.0.0.1", "--secure-port", port, "--advertise-address", ROUTER),
        *("--service-account-key-file", key, "--service-account-signing-key-file", key),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.79.0.0/24"),
    )
    kubectl = [tools / "kubectl", f"--server=https://127.0.0.1:{port}", "--token=secret"]
    kubectl += ["--insecure-skip-tls-verify", "--cache-dir", rig.folder / "cache"]

    def succeeds(*arguments):
        return (
            subprocess.run([*kubectl, *arguments], capture_output=True, check=False).returncode == 0
        )

    eventually(lambda: succeeds("get", "service", "kubernetes"), "the API server is up")
    strictly = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-ojson")
    return lambda path: json.loads(subprocess.check_output([*kubectl, *strictly, "-f", path]))[
        "items"
    ]


def test_kubernetes_takes_the_manifests_and_their_commands_train(
    rig, root, hosts, training, validate
):
    def pod(name, kind, host, edits, **variables):
        (found,) = (
            item for item in validate(root / "deploy/kubernetes" / name) if item["kind"] == kind
        )
        (container,) = found["spec"]["template"]["spec"]["containers"]
        variables |= {entry["name"]: entry.get("value", TOKEN) for entry in container["env"]}
        variables["PATH"] = f"{rig.build / 'bin'}:{os.environ['PATH']}"
        words = container["command"] + container.get("args", [])
        command = [new for word in words for new in edits.get(word, [word])]
        return rig.start(*host.enter, *command, KUBERNETES_SERVICE_HOST=ROUTER, **variables)

    with open("/etc/hosts", "a") as names:
        names.write(f"{hosts[3].ip} coordinator-0.coordinator\n")
    etcd = Etcd(rig.stack, rig.folder, 1, host=ROUTER)
    pod("coordinator-etcd.yaml", "StatefulSet", hosts[0], {"etcd:2379": etcd.urls}).await_log(
        "leading"
    )
    pod("coordinator.yaml", "StatefulSet", hosts[3], {"/state/job": [rig.folder / "state"]})

    def workers(index):
        edits = {"--": ["--", *training.pace], "3000": [training.steps, "--json"]}
        return pod("job.yaml", "Job", hosts[index], edits, JOB_COMPLETION_INDEX=index)

    pods = [workers(index) for index in range(3)]
    await_members(pods[1], 6)
    pods[0].kill()
    await_members(pods[1], 4)
    pods[0] = workers(0)
    await_members(pods[0], 6)
    assert training.finish(*pods) == [*range(6)]


def test_systemd_takes_the_unit_and_its_command_serves(rig, root, hosts):
    text = (root / "deploy/muster-coordinator.service").read_text()
    unit = rig.folder / "muster-coordinator.service"
    unit.write_text(text.replace("/usr/local/bin", str(rig.build / "bin")))
    verify = rig.start("systemd-analyze", "verify", unit)
    assert (verify.wait(), verify.log) == (0, "")
    (rig.folder / "muster").mkdir()
    command = re.sub("%[SL]", str(rig.folder), re.findall("ExecStart=(.*)", unit.read_text())[0])
    rig.start(*hosts[0].enter, *shlex.split(command))
    assert rig.finish(rig.host("h0:29510", "--nnodes=1", on=hosts[1].enter)) == [0, 1]


def test_the_dockerfile_installs_every_library_that_its_programs_need(root, build):
    last_stage = (root / "deploy/Dockerfile").read_text().split("\nFROM ")[-1]
    packages = (
        re.findall(r"--no-install-recommends([^&]*)", last_stage)[0].replace("\\", "").split()
    )
    files = subprocess.check_output(["dpkg", "-L", *packages, "libc6", "libgcc-s1"], text=True)
    provided = {Path(line).name for line in files.splitlines()}
    programs = re.findall(r"/source/build/(\S+)", last_stage)
    dynamic = subprocess.check_output(["readelf", "-d", *programs], cwd=build, text=True)
    needed = set(re.findall(r"Shared library: \[(.*)\]", dynamic))
    assert ("libssl.so.3" in needed, needed - provided) == (True, set())
