"""`muster doctor`, on loopback. peer_network.py has the links that are blocked."""

import json
import selectors
import socket
import threading
from contextlib import suppress


def doctor(rig):
    return rig.build / "bin/muster", "doctor"


def test_it_measures_both_directions_of_every_link(rig):
    hosts = rig.hosts(2, rig.new_address(), program=[*doctor(rig), "--json"])
    assert [host.wait() for host in hosts] == [0, 0]
    (report,) = map(json.loads, hosts[0].out + hosts[1].out)
    assert report["healthy"]
    pairs = [(a, b) for a in range(4) for b in range(4) if a != b]
    assert sorted((link["from"], link["to"]) for link in report["links"]) == pairs
    assert all(
        link["round_trip_seconds"] > 0 < link["bytes_per_second"] for link in report["links"]
    )
    topics = {finding["topic"] for finding in report["findings"] if finding["level"] == "ok"}
    assert topics == {
        "launcher",
        "names",
        "memory",
        "descriptors",
        "coordinator",
        "link",
        "collectives",
    }


def forward(listener, port):
    """A port mapping, until the listener is closed."""
    with selectors.DefaultSelector() as sockets, suppress(OSError, ValueError):
        sockets.register(listener, selectors.EVENT_READ)
        while listener.fileno() >= 0:
            for key, _ in sockets.select(0.1):
                if key.data is None:
                    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                    for near, far in (ends, ends[::-1]):
                        sockets.register(near, selectors.EVENT_READ, far)
                elif data := key.fileobj.recv(1 << 20):
                    key.data.sendall(data)
                else:
                    sockets.unregister(key.fileobj)
                    key.data.shutdown(socket.SHUT_WR)


def test_behind_a_port_mapping_it_names_both_ranks_the_address_and_the_setting(rig):
    def examine(**settings):
        address = rig.new_address()
        first = rig.by_hand(address, 0, 2, *doctor(rig), MUSTER_HOSTING="hosted")
        second = rig.by_hand(address, 1, 2, *doctor(rig), MUSTER_LISTEN_PORT=inner, **settings)
        return first.wait(), second.wait(), "\n".join(first.out)

    inner, closed = (int(rig.new_address().split(":")[1]) for _ in range(2))
    *codes, report = examine(MUSTER_ADVERTISED_PORT=closed)
    assert codes == [1, 1]
    assert f"rank 0 cannot connect to rank 1 at 127.0.0.1:{closed}: Connection refused" in report
    assert "if rank 1 is behind NAT or a port mapping" in report
    assert "MUSTER_ADVERTISED_PORT" in report

    mapping = rig.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=forward, args=(mapping, inner), daemon=True).start()
    *codes, report = examine(MUSTER_ADVERTISED_PORT=mapping.getsockname()[1])
    assert codes == [0, 0], report


def test_under_muster_run_a_problem_is_shown_once_with_its_remedy(rig):
    limited = ("sh", "-c", 'ulimit -n 100; exec "$@"', "sh")
    code, out, _ = rig.ask("run", "-n3", *doctor(rig), on=limited)
    assert code == 1
    assert out.count("problem  descriptors  ranks 0-2: the limit on open files is 100") == 1
    assert "raise the hard limit" in out


def test_what_keeps_a_rank_from_the_others_has_its_remedy(rig):
    absent = {"MUSTER_RANK": 1, "MUSTER_WORLD_SIZE": 2, "MUSTER_COORDINATOR": rig.new_address()}
    for variables, topic, remedy in [
        ({"MUSTER_RANK": 1}, "launcher", "set it to the number of processes"),
        (absent, "coordinator", "let TCP from each through"),
    ]:
        code, out, _ = rig.ask("doctor", "--json", "--timeout=100ms", **variables)
        (problem,) = (found for found in json.loads(out)["findings"] if found["level"] == "problem")
        assert (code, problem["topic"], remedy in problem["remedy"]) == (1, topic, True), problem
    code, out, _ = rig.ask("doctor")
    assert (code, "none was found" in out) == (0, True)
