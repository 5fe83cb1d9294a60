"""Measures what plain TCP, with the system's settings, achieves between hosts."""

import socket
import statistics
import struct
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from cases import MIB
from namespaces import Host

TIMEOUT = 10  # Seconds.
RAMP_SECONDS = 1.0
MEASURED_SECONDS = 2.0


def connect(stack: ExitStack, source: Host, sink: Host) -> tuple[socket.socket, socket.socket]:
    with sink.new_socket() as listener:
        listener.bind((sink.address, 0))
        listener.listen()
        near = stack.enter_context(source.new_socket())
        near.settimeout(TIMEOUT)
        near.connect(listener.getsockname())
        far = stack.enter_context(listener.accept()[0])
        far.settimeout(TIMEOUT)
        return near, far


def round_trip_ms(first: Host, second: Host) -> float:
    times = []
    with ExitStack() as stack:
        near, far = connect(stack, first, second)
        for _ in range(9):
            began = time.perf_counter()
            for sender, receiver in ((near, far), (far, near)):
                sender.send(b".")
                receiver.recv(1)
            times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


class Flow:
    """Runs until it is stopped."""

    def __init__(self, sender: socket.socket, receiver: socket.socket):
        self.received = 0
        self._sender = sender
        self._receiver = receiver

    def send(self) -> None:
        block = bytes(MIB)
        with suppress(OSError):
            while True:
                self._sender.sendall(block)

    def receive(self) -> None:
        block = bytearray(MIB)
        with suppress(OSError):
            while count := self._receiver.recv_into(block):
                self.received += count

    def stop(self) -> None:
        for end in (self._sender, self._receiver):
            with suppress(OSError):
                # No linger, so that what is unsent does not load the next measurement's link.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)


def megabits(links: Sequence[tuple[Host, Host]], connections: int) -> float:
    """The steady rate of payload on a link, averaged over `links`, which all send at once."""
    with ExitStack() as stack:
        flows = [Flow(*connect(stack, *link)) for link in links for _ in range(connections)]
        threads = stack.enter_context(ThreadPoolExecutor(2 * len(flows)))
        for flow in flows:
            stack.callback(flow.stop)
            threads.submit(flow.send)
            threads.submit(flow.receive)
        time.sleep(RAMP_SECONDS)
        began, before = time.perf_counter(), sum(flow.received for flow in flows)
        time.sleep(MEASURED_SECONDS)
        moved = sum(flow.received for flow in flows) - before
        return 8e-6 * moved / (time.perf_counter() - began) / len(links)
