"""Two hosts and a Slurm cluster on one machine, in namespaces that nothing else can reach."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

TIMEOUT = 600  # Seconds. Only a hang takes this long.
HOSTS = ("host-a", "host-b")  # This process is on the first.
ADDRESSES = ("10.77.0.1", "10.77.0.2")

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=host-a
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MessageTimeout=100
KillWait=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8
NodeName=n[3-4] NodeHostname=host-b NodeAddr=10.77.0.2 Port=[17003-17004] CPUs=8
NodeName=n5 NodeHostname=host-a NodeAddr=10.77.0.1 Port=17005 CPUs=8
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=warned Nodes=n[1-2] GraceTime=10
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
PartitionName=elsewhere Nodes=n[3-4]
PartitionName=apart Nodes=n[4-5]
"""

# Stands in for ssh: `ssh [OPTION...] HOST COMMAND...`.
REMOTE_SHELL = """\
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def await_condition(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.02)


def shell(script: str) -> None:
    subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, check=True, timeout=TIMEOUT)


def isolate() -> None:
    """Starts this program again in its own namespaces. All that it starts there ends with it."""
    if os.environ.get("IN_TESTBED"):
        return
    kept = {
        name: os.environ[name]
        for name in ("HOME", "XDG_CACHE_HOME", "TMPDIR")
        if name in os.environ
    }
    command = ["unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        command.append("--map-root-user")
    # The shell is there to reap orphans, which launchers would take for live processes.
    command += ["bash", "-c", '"$@"; exit', "init", sys.executable, *sys.argv]
    path = "/usr/sbin:/usr/bin:/sbin:/bin"
    os.execvpe(command[0], command, {**kept, "PATH": path, "IN_TESTBED": "1"})


def is_real_root() -> bool:
    return Path("/proc/self/uid_map").read_text().split()[2] != "1"


class Testbed:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.remote_shell = folder / "ssh"
        self.remote_shell.write_text(REMOTE_SHELL)
        self.remote_shell.chmod(0o755)
        names = "".join(f"{ip} {host}\n" for ip, host in zip(ADDRESSES, HOSTS, strict=True))
        names += f"127.0.0.1 localhost n1 n2\n{ADDRESSES[1]} n3 n4\n{ADDRESSES[0]} n5\n"
        (folder / "hosts").write_text(names)
        shell(f"""
            mount --bind '{folder}/hosts' /etc/hosts
            mount -t tmpfs none /run
            hostname {HOSTS[0]}
            ip link set lo up
            ip netns attach {HOSTS[0]} {os.getpid()}
            ip netns add {HOSTS[1]}
            ip link add eth0 type veth peer name eth0 netns {HOSTS[1]}""")
        for address, host in zip(ADDRESSES, HOSTS, strict=True):
            shell(f"""
                ip -n {host} address add {address}/24 dev eth0
                ip -n {host} link set lo up
                ip -n {host} link set eth0 up""")

    def start_slurm(self) -> None:
        """Starts n3 and n4 on the second host and three nodes on the first, unless they are up."""
        folder = self.folder / "slurm"
        if folder.exists():
            return
        folder.mkdir()
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        shell(f"""
            cd '{folder}'
            head -c 128 /dev/urandom >key
            chmod 600 key
            munged --force --key-file="$PWD/key" --socket="$PWD/munge.sock" \\
              --pid-file="$PWD/munged.pid" --log-file="$PWD/munged.log" --seed-file="$PWD/seed"
            slurmctld
            mkdir n1 n2 n3 n4 n5
            for node in n1 n2 n5; do slurmd -N $node; done
            # By this id, Muster tells whether a lock was taken on another machine.
            cat /proc/sys/kernel/random/uuid >boot_id
            # `ip netns exec` would hide /sys/fs/cgroup, which slurmd needs.
            nsenter --net=/run/netns/{HOSTS[1]} unshare --uts --mount sh -ec '
              hostname {HOSTS[1]}
              mount --bind boot_id /proc/sys/kernel/random/boot_id
              slurmd -N n3
              slurmd -N n4'
            """)

        def nodes_are_idle() -> bool:
            command = ["sinfo", "--noheader", "--format=%D %t"]
            return subprocess.run(command, capture_output=True, check=False).stdout == b"5 idle\n"

        await_condition(nodes_are_idle, "Slurm's nodes are up")
