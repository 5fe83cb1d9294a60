"""Runs a program on two ranks under a launcher, in the testbed: LAUNCHER MUSTER PROGRAM..."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed import HOSTS, TIMEOUT, Testbed, is_real_root, isolate

isolate()
launcher, muster, *program = sys.argv[1:]
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    testbed = Testbed(Path(folder))
    if launcher == "openmpi":
        command = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command += ["--mca", "plm_rsh_agent", str(testbed.remote_shell), "--host", ",".join(HOSTS)]
        command += program
    elif launcher == "slurm":
        if not is_real_root():
            print("Slurm's daemons need root")
            sys.exit()
        testbed.start_slurm()
        command = ["srun", "--kill-on-bad-exit", "--nodes=1", "--ntasks=2", *program]
    else:
        # Rank 0 is not on the coordinator's host, and rank 1 reaches the coordinator over loopback.
        worker = shlex.join(program)
        script = f"""
            export MUSTER_WORLD_SIZE=2
            {shlex.quote(muster)} serve --bind 0.0.0.0:7000 --nodes 2 &
            MUSTER_RANK=0 MUSTER_COORDINATOR={HOSTS[0]}:7000 \\
              {testbed.remote_shell} {HOSTS[1]} {shlex.quote(worker)} &
            MUSTER_RANK=1 MUSTER_COORDINATOR=127.0.0.1:7000 {worker}
            wait $!"""
        command = ["sh", "-ec", script]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=TIMEOUT)
