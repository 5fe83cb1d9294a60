"""A node's session with the store, without the checks of Muster's own client."""

from raw_grpc import RESOURCE_EXHAUSTED, field, field_head, fixed64, parse
from raw_stream import Stream, header

SESSION = "/muster.v1.Coordination/Session"
NEVER = 2**63 - 1

# The kinds of SessionCall, in proto/muster/v1/coordination.proto.
SET = field(7, field(1, 1))
GET = field(8, field(1, 1) + field(2, NEVER))
TRY_GET = field(8, b"")
BARRIER = field(16, field(2, NEVER))
REGISTER = field(18, b"")


def key(name):
    return field(14, name)


def value(data):
    """As pieces, so that a large one is not copied."""
    return field_head(15, len(data)), data


def following(place):
    """A value that comes as the next message."""
    return field(15, b"") + field(23, place)


class Session:
    def __init__(self, server, node=0):
        self.stream = Stream(server, SESSION)
        self.stream.receive()  # The welcome.
        self.stream.send(field(2, field(1, node) + fixed64(2, node + 1) + field(3, 1)))
        self._last_id = 1
        self.answers_read = 0

    def head(self):
        """What each call begins with."""
        self._last_id += 1
        return field(1, self._last_id) + field(21, self.answers_read)

    def post(self, *pieces):
        self.stream.send(self.head(), *pieces)

    def post_many(self, count, *pieces):
        calls = [b"".join([self.head(), *pieces]) for _ in range(count)]
        self.stream.write(b"".join(header(len(call)) + call for call in calls))

    def answer(self):
        """The code and message of the next."""
        while (answer := self.stream.receive()).get(1, 1) == 1:
            pass  # A long call is answered with heartbeats.
        self.answers_read += 1
        error = parse(answer.get(5, b""))
        return error.get(1, 0), error.get(2, b"").decode()

    def ask(self, *pieces):
        self.post(*pieces)
        return self.answer()


def assert_over(outcome, limit, code=RESOURCE_EXHAUSTED):
    assert (outcome[0], limit in outcome[1]) == (code, True), outcome
