"""Gives the peers the congestion control that Muster selects for itself within a host."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from namespaces import CLONE_NEWNET, call
from programs import BenchError, output_of

DEFAULT = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # Each namespace has its own.


@contextmanager
def own_namespace() -> Iterator[None]:
    """For this thread and what it starts. It has loopback alone, and no name to leave behind."""
    with open("/proc/thread-self/ns/net", "rb") as home:
        call("setns", home.fileno(), CLONE_NEWNET)  # Fails now if there would be no way back.
        call("unshare", CLONE_NEWNET)
        try:
            output_of("ip", "link", "set", "lo", "up")
            yield
        finally:
            call("setns", home.fileno(), CLONE_NEWNET)


@contextmanager
def reno_by_default() -> Iterator[str]:
    """Where that is permitted. Gives a sentence that says what the contenders have."""
    with ExitStack() as stack:
        try:
            stack.enter_context(own_namespace())
            DEFAULT.write_text("reno")
            sentence = "TCP is loopback in a network namespace, where every contender has Reno."
        except (BenchError, OSError) as error:
            stack.close()
            theirs = "unknown"
            with suppress(OSError):
                theirs = DEFAULT.read_text().strip()
            sentence = (
                f"TCP is the host's loopback: the peers have its congestion control ({theirs}),"
                " while Muster and the bare loop select Reno.\nA network namespace with Reno for"
                f" all needs root, and could not be made ({str(error).strip()})."
            )
        yield sentence
