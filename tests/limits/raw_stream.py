"""A stream of Muster's own, as src/rpc/stream/frames.h has it, without the checks of its client."""

import hmac
import re
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path

from raw_grpc import parse

from watched import TIMEOUT

PREFACE = b"MUSTER\r\n\r\n"
OPEN, OTHER_RELEASE, MESSAGE, PACKED, END = range(1, 6)
HEADER = struct.Struct("<BII")

OWN_TOKEN = Path("~/.muster/token").expanduser()
_PROJECT = (Path(__file__).resolve().parents[2] / "CMakeLists.txt").read_text()
RELEASE = re.search(r"project\(Muster VERSION (\S+)", _PROJECT)[1]


def header(size, kind=MESSAGE, length=None):
    return HEADER.pack(kind, size if length is None else length, size)


class Stream:
    def __init__(self, server, method, release=RELEASE, key=None):
        self.socket = socket.create_connection(("127.0.0.1", server.port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.rig.stack.enter_context(self.socket)
        self.messages = []  # Those that have come, and have not been taken.
        self.last = None  # The kind and the body of the server's last frame.
        self.ended = False
        self._input = bytearray()
        self._greeted = False
        if key is None:
            token = server.rig.variables.get("MUSTER_TOKEN") or OWN_TOKEN.read_text().strip()
            key = hmac.digest(token.encode(), b"muster calls without tls", "sha256").hex()
        opening = f"{release}\n{method}\n{key}\n".encode()
        self.write(PREFACE + header(len(opening), OPEN) + opening)

    def write(self, *pieces):
        """Takes in what comes meanwhile, and stops if the server ends the stream."""
        waits = select.poll()
        waits.register(self.socket, select.POLLIN | select.POLLOUT)
        for piece in pieces:
            rest = memoryview(piece)
            while rest and not self.ended:
                [(_, events)] = waits.poll(TIMEOUT * 1000)
                if events == select.POLLOUT:
                    with suppress(ConnectionError):
                        rest = rest[self.socket.send(rest[: 1 << 20]) :]
                else:
                    self._read()
        return self

    def send(self, *pieces):
        """One message."""
        return self.write(header(sum(map(len, pieces))), *pieces)

    def hang_up(self):
        self.socket.shutdown(socket.SHUT_WR)
        return self

    def receive(self):
        while not self.messages:
            assert not self.ended, self.last
            self._read()
        return parse(self.messages.pop(0))

    def outcome(self):
        """Its code and message. The code is None if it was cut off."""
        while not self.ended:
            self._read()
        kind, body = self.last or (None, b"")
        return (body[0], body[1:].decode()) if kind == END else (None, "")

    def _read(self):
        data = b""
        with suppress(ConnectionError):
            data = self.socket.recv(1 << 20)
        self.ended = not data
        self._input += data
        if not self._greeted:
            if not self._input.startswith(PREFACE):
                return
            self._greeted = True
            del self._input[: len(PREFACE)]
        while len(self._input) >= HEADER.size:
            kind, length, _ = HEADER.unpack_from(self._input)
            if len(self._input) < (end := HEADER.size + length):
                return
            body = bytes(self._input[HEADER.size : end])
            del self._input[:end]
            if kind == MESSAGE:
                self.messages.append(body)
            else:
                self.last, self.ended = (kind, body), True
