"""Just enough of HTTP/2, gRPC and protobuf to send what no real client would."""

import socket
import struct
from collections import deque
from urllib.parse import unquote

from watched import TIMEOUT

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
MOST_STREAMS, FIRST_WINDOW, LONGEST_FRAME = 3, 4, 5  # Settings.
WIDEST = 2**31 - 1

OK, INVALID_ARGUMENT, NOT_FOUND = 0, 3, 5
RESOURCE_EXHAUSTED, FAILED_PRECONDITION, UNAUTHENTICATED = 8, 9, 16
FINE = (OK, "")


def varint(number):
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, value):
    """An int is a varint."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return field_head(number, len(value)) + value


def field_head(number, length):
    return varint(number << 3 | 2) + varint(length)


def fixed64(number, value):
    return varint(number << 3 | 1) + struct.pack("<Q", value)


def _take_varint(data, at):
    number = shift = 0
    while True:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return number, at


def parse(message):
    """The last value of each field, by its number."""
    fields, at = {}, 0
    while at < len(message):
        tag, at = _take_varint(message, at)
        value, at = (8, at) if tag & 7 == 1 else _take_varint(message, at)
        if tag & 7 != 0:
            value, at = bytes(message[at : at + value]), at + value
        fields[tag >> 3] = value
    return fields


def prefix(length, compressed=False):
    return struct.pack(">?I", compressed, length)


class Call:
    def __init__(self, connection, number):
        self._connection = connection
        self.number = number
        self.credit = 0  # Beyond the first window.
        self.received = bytearray()
        self.headers = {}
        self.ended = False

    def write(self, *pieces, end=False):
        """Sends bytes as flow control allows, and stops if the server ends the call."""
        for piece in pieces:
            rest = memoryview(piece)
            while rest and not self.ended:
                rest = rest[self._connection.send_some(self, rest) :]
        if end and not self.ended:
            self._connection.send_frame(DATA, END_STREAM, self.number)
        return self

    def send(self, *pieces, compressed=False, end=False):
        """One message."""
        return self.write(prefix(sum(map(len, pieces)), compressed), *pieces, end=end)

    def receive(self):
        while len(self.received) < (end := 5 + int.from_bytes(self.received[1:5], "big")):
            assert not self.ended, self.headers
            self._connection.read_frame()
        message = self.received[5:end]
        del self.received[:end]
        return parse(message)

    def outcome(self):
        """Its code and message. The code is None if it was cut off."""
        while not self.ended:
            self._connection.read_frame()
        code = self.headers.get("grpc-status")
        return code and int(code), unquote(self.headers.get("grpc-message", ""))


class Connection:
    def __init__(self, server):
        self._socket = socket.create_connection(("127.0.0.1", server.port), TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = server.rig.stack.enter_context(self._socket.makefile("rb"))
        server.rig.stack.enter_context(self._socket)
        self.calls = {}
        self.settings = {FIRST_WINDOW: 65535, LONGEST_FRAME: 16384}
        self.goaway = None
        self._credit = 65535
        self._table = deque()
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send_frame(SETTINGS, 0, 0, struct.pack(">HI", FIRST_WINDOW, WIDEST))
        self.send_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", WIDEST - 65535))
        self.read_frame()

    def call(self, path, **metadata):
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        headers |= {name.replace("_", "-"): value for name, value in metadata.items()}
        block = b"".join(b"\0" + _text(name) + _text(value) for name, value in headers.items())
        call = Call(self, 2 * len(self.calls) + 1)
        self.calls[call.number] = call
        self.send_frame(HEADERS, END_HEADERS, call.number, block)
        return call

    def ask(self, path, *request):
        """The outcome of a unary call."""
        return self.call(path).send(*request, end=True).outcome()

    def first_outcome(self):
        """That of the next call to end."""
        while True:
            call = self.read_frame()
            if call and call.ended:
                return call.outcome()
            assert self.goaway is None, self.goaway

    def send_frame(self, kind, flags, stream, payload=b""):
        head = struct.pack(">IBBI", len(payload), kind, flags, stream)[1:]
        self._socket.sendall(head, socket.MSG_MORE if payload else 0)
        self._socket.sendall(payload)

    def send_some(self, call, data):
        window = min(self._credit, self.settings[FIRST_WINDOW] + call.credit)
        size = max(0, min(len(data), window, self.settings[LONGEST_FRAME]))
        if size == 0:
            self.read_frame()
        else:
            self._credit -= size
            call.credit -= size
            self.send_frame(DATA, 0, call.number, data[:size])
        return size

    def read_frame(self):
        """Returns the call that it belongs to, unless that had ended."""
        head = self._input.read(9)
        if not head:
            raise ConnectionResetError("the server has closed the connection")
        length, kind, flags, stream = struct.unpack(">IBBI", b"\0" + head)
        payload = self._input.read(length)
        headers = dict(self._decode(payload)) if kind == HEADERS else {}
        if stream == 0:
            return self._on_own_frame(kind, flags, payload)
        call = self.calls[stream]
        if call.ended:
            return None
        call.headers |= headers
        if kind == DATA:
            call.received += payload
        elif kind == WINDOW_UPDATE:
            call.credit += int.from_bytes(payload, "big")
        call.ended = kind == RESET or (kind in (DATA, HEADERS) and bool(flags & END_STREAM))
        return call

    def _on_own_frame(self, kind, flags, payload):
        if kind == WINDOW_UPDATE:
            self._credit += int.from_bytes(payload, "big")
        elif kind == GOAWAY:
            self.goaway = payload[8:].decode()
        elif kind == SETTINGS and not flags & ACK:
            self.settings |= struct.iter_unpack(">HI", payload)
            self.send_frame(SETTINGS, ACK, 0)
        elif kind == PING and not flags & ACK:
            self.send_frame(PING, ACK, 0, payload)

    def _decode(self, block):
        """HPACK as gRPC writes it, which uses Huffman's code only for binary values."""
        at = 0

        def number(bits):
            nonlocal at
            value, at = block[at] & (1 << bits) - 1, at + 1
            if value == (1 << bits) - 1:
                more, at = _take_varint(block, at)
                value += more
            return value

        def text():
            nonlocal at
            length = number(7)
            at += length
            return block[at - length : at].decode("latin-1")

        def entry(index):
            return self._table[index - 62] if index > 61 else ("static", "")

        while at < len(block):
            first = block[at]
            if first & 0x80:
                yield entry(number(7))
            elif first & 0x60 == 0x20:
                number(5)  # The table's size.
            else:
                index = number(6 if first & 0x40 else 4)
                header = (entry(index)[0] if index else text(), text())
                if first & 0x40:
                    self._table.appendleft(header)
                yield header


def _text(text):
    length = bytes([len(text)]) if len(text) < 127 else b"\x7f" + varint(len(text) - 127)
    return length + text.encode()
