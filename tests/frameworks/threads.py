"""Runs replicas on threads, for the checks of the framework integrations."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import muster


def on_ranks(count, program):
    """The results of `program(rank, place)`, where `place` has a replica's options."""
    # A port may come again, and its replicas would then count as later stages of the earlier job.
    token = secrets.token_hex()
    with muster.CoordinationService(
        node_count=count, heartbeat_timeout=600, token=token
    ) as service:

        def run(rank):
            place = {"coordinator": service.address, "rank": rank, "world_size": count}
            return program(rank, {**place, "token": token, "quorum_timeout": 100})

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
