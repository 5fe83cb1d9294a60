"""A plugin for pytest that gives torchft's own tests Muster's module."""

import pytest

import muster.torchft

muster.torchft.install()

# These can fail with either module.
RACY = (
    # One thread draws from the global generator while the other makes its model from it.
    "test_ddp_skip_init_sync",
    # They time a call.
    "test_join_timeout_behavior",
    "test_heartbeat_round_trip",
    "test_quorum_timeout",
    # Nothing keeps two replicas from finishing before the third has asked for its first quorum.
    "test_streaming_diloco_upscale",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith(RACY):
            item.add_marker(pytest.mark.flaky(reruns=5))
