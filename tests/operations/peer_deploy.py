"""`muster run` around torch's DDP, and the systemd unit and the Dockerfile of deploy/."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from rig import LONG_HEARTBEAT, TOKEN

PEERS = Path(os.environ["PEERS"])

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


def test_systemd_takes_the_unit_and_its_command_serves(rig, root, hosts):
    text = (root / "deploy/muster-coordinator.service").read_text()
    unit = rig.folder / "muster-coordinator.service"
    unit.write_text(text.replace("/usr/local/bin", str(rig.build / "bin")))
    verify = rig.start("systemd-analyze", "verify", unit)
    assert (verify.wait(), verify.log) == (0, "")
    (rig.folder / "muster").mkdir()
    command = re.sub("%[SL]", str(rig.folder), re.findall("ExecStart=(.*)", unit.read_text())[0])
    # Where systemd would put it. The testbed has its own /run.
    credential = Path("/run/credentials", unit.name, re.findall("LoadCredential=(.*):", text)[0])
    credential.parent.mkdir(parents=True)
    credential.write_text(f"{TOKEN}\n")
    variables = dict(re.findall("Environment=(.*)=(.*)", text.replace("%n", unit.name)))
    rig.start(*hosts[0].enter, *shlex.split(command), MUSTER_TOKEN="", **variables)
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
