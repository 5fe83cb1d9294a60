"""Hosts on a slow network, made of network namespaces that reach nothing but each other.

    host -- veth -- router -- veth -- host
                     |  ^
                     v  |
                  delay line

Both ends of each veth pair limit what they send, so a host has the rate in each direction.
"""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from programs import PROGRAMS, BenchError, Command, output_of, running

CLONE_NEWNET = 0x40000000
CLONE_NEWUTS = 0x04000000
DELAYED_TABLE = 100


def call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise BenchError(f"{function}: {os.strerror(ctypes.get_errno())}")


def isolate() -> None:
    """Leaves this script, and what it starts, with loopback alone. It may start the script anew."""
    if os.geteuid() != 0:
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.argv])
    call("unshare", CLONE_NEWNET | CLONE_NEWUTS)
    socket.sethostname("localhost")
    run("ip link set lo up")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> Command:
        """Makes a command run on this host."""
        return ["ip", "netns", "exec", self.namespace]

    def new_socket(self) -> socket.socket:
        """A socket stays in the namespace of the thread that made it."""

        def make() -> socket.socket:
            with open(f"/run/netns/{self.namespace}", "rb") as namespace:
                call("setns", namespace.fileno(), CLONE_NEWNET)
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make).result()


def run(line: str) -> None:
    output_of(*line.split())


def obstacle() -> str | None:
    """Why this process cannot make a network, if it cannot."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    try:
        run("unshare --net ip link add type veth")
    except BenchError as error:
        return f"this host cannot make network namespaces: {error}"
    return None


def add_namespace(stack: ExitStack, role: str) -> str:
    name = f"muster-bench-{os.getpid()}-{role}"
    # First, so that no signal can come between making it and knowing of it.
    stack.callback(subprocess.run, ["ip", "netns", "delete", name], stderr=subprocess.DEVNULL)
    run(f"ip netns add {name}")
    run(f"ip -n {name} link set lo up")
    return name


def add_host(stack: ExitStack, router: str, number: int, megabits: int, burst_kib: int) -> Host:
    host = Host(add_namespace(stack, str(number)), f"10.0.{number}.2")
    port, gateway = f"port{number}", f"10.0.{number}.1"
    run(f"ip -n {router} link add {port} type veth peer name eth0 netns {host.namespace}")
    for name, device, address in ((router, port, gateway), (host.namespace, "eth0", host.address)):
        run(f"ip -n {name} address add {address}/24 dev {device}")
        run(f"ip -n {name} link set {device} up")
        limit = f"tbf rate {megabits}mbit burst {burst_kib}kb latency 50ms"
        run(f"tc -n {name} qdisc add dev {device} root {limit}")
    run(f"ip -n {host.namespace} route add default via {gateway}")
    return host


def add_delay(stack: ExitStack, router: str, hosts: int, milliseconds: int) -> None:
    flags = ["--device=delay", f"--microseconds={milliseconds * 1000}"]
    # Ahead of the ranks, whose work would otherwise lengthen the delay.
    command: Command = ["ip", "netns", "exec", router, "nice", "-n-10", PROGRAMS / "delay_line"]
    line = stack.enter_context(running([*command, *flags], {}, subprocess.PIPE, None))
    if not line.stdout or not line.stdout.readline():
        raise BenchError("the delay line did not start")
    run(f"ip -n {router} link set delay up txqueuelen 10000")
    run(f"ip -n {router} route add default dev delay table {DELAYED_TABLE}")
    for number in range(hosts):
        run(f"ip -n {router} rule add iif port{number} table {DELAYED_TABLE}")


@contextmanager
def network(hosts: int, megabits: int, delay_ms: int, burst_kib: int = 256) -> Iterator[list[Host]]:
    """A packet from one host to another is delayed once, so a round trip takes twice `delay_ms`.

    The usual burst holds a few offloaded packets, which tbf would otherwise cut up.
    """
    with ExitStack() as stack:
        router = add_namespace(stack, "router")
        # Delayed packets come from a device that no route to their source uses.
        script = (
            "cd /proc/sys/net/ipv4 && echo 1 >ip_forward"
            " && echo 0 >conf/all/rp_filter && echo 0 >conf/default/rp_filter"
        )
        output_of("ip", "netns", "exec", router, "sh", "-c", script)
        made = [add_host(stack, router, number, megabits, burst_kib) for number in range(hosts)]
        if delay_ms:
            add_delay(stack, router, hosts, delay_ms)
        yield made
