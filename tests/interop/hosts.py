"""Hosts behind a router, which is this process's network namespace. See testbed.isolate()."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from testbed import ADDRESSES, shell

ROUTER = ADDRESSES[0]

_tables = itertools.count()


class Host:
    def __init__(self, number: int) -> None:
        self.name = f"h{number}"
        self.ip = f"10.78.{number}.2"
        named = ("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name)
        self.enter = ("ip", "netns", "exec", self.name, *named)
        shell(f"""
            echo 1 >/proc/sys/net/ipv4/ip_forward
            ip netns add {self.name}
            ip link add {self.name} type veth peer name eth0 netns {self.name}
            ip address add 10.78.{number}.1/24 dev {self.name}
            ip link set {self.name} up
            ip -n {self.name} address add {self.ip}/24 dev eth0
            ip -n {self.name} link set lo up
            ip -n {self.name} link set eth0 up
            ip -n {self.name} route add default via 10.78.{number}.1
            echo {self.ip} {self.name} >>/etc/hosts""")

    @contextmanager
    def throttled(self, megabits: int = 20, queue_ms: int = 50) -> Iterator[None]:
        """What is sent to it waits in a queue."""
        shaping = f"tbf rate {megabits}mbit burst 64kb latency {queue_ms}ms"
        shell(f"tc qdisc add dev {self.name} root {shaping}")
        try:
            yield
        finally:
            shell(f"tc qdisc delete dev {self.name} root")

    @contextmanager
    def cut_off(self, other: "Host | None" = None, percent: int = 100) -> Iterator[None]:
        """Its packets, or those between it and `other`, vanish. So does all word of that."""
        near, far = self.ip, other.ip if other else "0.0.0.0/0"
        some = f"numgen random mod 100 lt {percent}" if percent < 100 else ""
        rules = "".join(
            f"ip saddr {a} ip daddr {b} {some} drop; " for a, b in ((near, far), (far, near))
        )
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {rules}}}; "
            for hook in ("prerouting", "output")
        )
        table = f"ip cut{next(_tables)}"
        shell(f"nft 'table {table} {{ {chains}}}'")
        try:
            yield
        finally:
            shell(f"nft delete table {table}")
