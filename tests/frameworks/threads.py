"""Runs replicas on threads, for the checks of the framework integrations."""

from concurrent.futures import ThreadPoolExecutor

import muster


def on_ranks(count, program):
    """The results of `program(rank, place)`, where `place` has a replica's options."""
    with muster.CoordinationService(node_count=count, heartbeat_timeout=600) as service:

        def run(rank):
            place = {"coordinator": service.address, "rank": rank, "world_size": count}
            return program(rank, {**place, "quorum_timeout": 100})

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
