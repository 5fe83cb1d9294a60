"""What can be done to the hosts' traffic at their router, which is this process's namespace."""

import random
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from testbed import shell

ALL_PROTOCOLS, ORIGINAL_DESTINATION, RECEIVE_BUFFER = 3, 80, 33


@contextmanager
def capture(hosts):
    """Gives a list that gets every packet to or from the hosts."""
    packets, names, done = [], {host.name for host in hosts}, threading.Event()
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    with suppress(PermissionError):
        tap.setsockopt(socket.SOL_SOCKET, RECEIVE_BUFFER, 1 << 28)
    tap.settimeout(0.1)

    def listen():
        while not done.is_set():
            with suppress(TimeoutError):
                packet, (interface, _, kind, *_) = tap.recvfrom(1 << 17)
                if interface in names and kind != socket.PACKET_OUTGOING:
                    packets.append(packet)

    thread = threading.Thread(target=listen)
    thread.start()
    try:
        yield packets
    finally:
        done.set()
        thread.join()
        tap.close()


class Relay:
    """Takes over every TCP connection between two hosts, records it, and may damage it."""

    def __init__(self, stack, seed=0, kind="flip"):
        self.recordings = []  # Where each connection went, and what its dialler sent.
        self.damaged = 0
        self._kind, self._random, self._lock = kind, random.Random(seed), threading.Lock()
        self._due = {False: 0, True: 0}
        self._front = stack.enter_context(socket.create_server(("0.0.0.0", 0)))
        stack.callback(self._front.shutdown, socket.SHUT_RDWR)
        rule = f"ip daddr 10.78.0.0/16 meta l4proto tcp redirect to :{self._front.getsockname()[1]}"
        chain = f"chain c {{ type nat hook prerouting priority -100; {rule}; }}"
        shell(f"nft 'table ip relay {{ {chain}; }}'")
        stack.callback(shell, "nft delete table ip relay")
        threading.Thread(target=self._accept, daemon=True).start()

    def damage(self, times, of_handshakes=False):
        """Damages so many of the reads to come, or only of a connection's first few."""
        with self._lock:
            self._due[of_handshakes] += times

    def is_done(self):
        return self._due[False] == 0

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._front.accept()[0]
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with near, suppress(OSError):
            original = near.getsockopt(socket.SOL_IP, ORIGINAL_DESTINATION, 16)
            port, number = struct.unpack("!2xH4s8x", original)
            target, recording = (socket.inet_ntoa(number), port), bytearray()
            with socket.create_connection(target) as far:
                self.recordings.append((target, recording))
                back = threading.Thread(
                    target=self._pump, args=[far, near, bytearray()], daemon=True
                )
                back.start()
                self._pump(near, far, recording)
                back.join()

    def _pump(self, source, sink, recording):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 16):
                early = len(recording) < 1000
                recording += data[: max(0, (1 << 18) - len(recording))]
                with self._lock:
                    if self._due[early] and self._random.random() < (0.2 if early else 0.02):
                        self._due[early] -= 1
                        data = self._spoil(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
            return
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _spoil(self, data):
        at, count = self._random.randrange(len(data)), self._random.choice([1, 8, 64, 4096])
        self.damaged += 1
        if self._kind == "flip":
            return data[:at] + bytes([data[at] ^ 1 << self._random.randrange(8)]) + data[at + 1 :]
        return data[:at] + (
            data[at + count :] if self._kind == "cut" else data[at:][:count] + data[at:]
        )


def replay(target, recording, enough=None):
    """What the listener answers, until it hangs up, falls silent or has said `enough`."""
    answer = b""
    with suppress(OSError), socket.create_connection(target, timeout=5) as link:
        link.sendall(bytes(recording))
        while (not enough or enough not in answer) and (data := link.recv(1 << 16)):
            answer += data
    return answer
