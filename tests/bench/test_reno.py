"""The congestion control that the benchmark gives to the peers."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "collectives"))

import reno
from programs import BenchError, output_of

CONGESTION_CONTROL_OF_A_LINK = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    with socket.create_connection(server.getsockname()) as link:
        print(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).decode().strip("\\0"))
"""


def network():
    return os.readlink("/proc/thread-self/ns/net"), reno.DEFAULT.read_text().strip()


def test_programs_get_reno_and_the_host_keeps_its_own():
    before = network()
    with reno.reno_by_default() as sentence:
        if "could not be made" in sentence:
            pytest.skip(sentence)
        assert "every contender has Reno" in sentence
        assert output_of(sys.executable, "-c", CONGESTION_CONTROL_OF_A_LINK) == "reno\n"
    assert network() == before


@pytest.mark.parametrize("refused", ["call", "output_of"])
def test_a_refusal_leaves_the_hosts_network_and_says_so(monkeypatch, refused):
    def refuse(*_):
        raise BenchError("not permitted")

    monkeypatch.setattr(reno, refused, refuse)
    before = network()
    with reno.reno_by_default() as sentence:
        assert network() == before
        assert f"({before[1]})" in sentence and "could not be made" in sentence
