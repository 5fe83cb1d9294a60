"""A coordinator whose disk stalls."""

import os

from rig import LONG_HEARTBEAT, connect


def test_the_store_is_served_while_the_quorum_is_being_written(rig):
    address, state = rig.new_address(), rig.folder / "state"
    rig.serve(address, "--state-dir", state, "--nodes=1", LONG_HEARTBEAT)
    os.mkfifo(state / "quorum.new")  # Opening it waits for a reader, and none comes.
    with connect(address) as client:
        worker = rig.by_hand(address, 0, 1)
        rig.await_status(address, lambda status: status["members"])
        for count in range(1, 101):
            assert client.store.add("count", 1) == count
            client.barrier("alone")
        assert worker.out == []
