"""Thousands of clients, more calls than one of gRPC's queues takes, and more than suit a job."""

import signal

from capped import KIB, MIB
from raw_grpc import FINE, Connection, field
from raw_session import BARRIER, REGISTER, Session, key

CROWD = 2200  # Beyond CompletionQueuePool::kCallsPerQueue.


def assert_stops(server):
    server.program.send(signal.SIGTERM)
    assert server.program.wait() == 0


def test_a_crowd_passes_a_barrier(rig):
    server = rig.serve(f"--nodes={CROWD}", room=CROWD * 8 * KIB)
    sessions = [Session(server, node) for node in range(CROWD)]
    for call in ([REGISTER], [BARRIER, key(b"all")]):
        for session in sessions:
            session.post(*call)
        assert [session.answer() for session in sessions] == [FINE] * CROWD
    assert "too many" not in server.program.log
    for session in sessions:
        session.stream.hang_up()
    assert_stops(server)


def test_a_lighthouse_answers_while_a_crowd_waits(rig):
    server = rig.lighthouse(room=128 * MIB)
    connection = Connection(server)
    for number in range(CROWD):
        replica = field(1, b"%d" % number)
        connection.call("/torchft.LighthouseService/Quorum").send(field(1, replica), end=True)
        assert connection.ask("/torchft.LighthouseService/Heartbeat", replica) == FINE
    assert sum(not call.ended for call in connection.calls.values()) == CROWD
    assert_stops(server)


def test_a_heartbeat_timeout_that_is_too_short_for_the_job_is_named(rig):
    server = rig.serve(heartbeat_timeout="50ms")
    for node in range(26):
        Session(server, node)
    server.program.await_log("26 clients are too many for a heartbeat timeout of 50ms")
