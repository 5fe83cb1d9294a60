import faulthandler

import pytest

import stand_in

HANG_SECONDS = 90


@pytest.fixture
def idle_stand_in():
    """Inside a process on the stand-in, a test begins with idle devices and no counts."""
    import torch

    # A thread that waits for a device cannot be interrupted.
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
    stand_in.reset()
    yield
    stand_in.set_latency()
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    faulthandler.cancel_dump_traceback_later()
