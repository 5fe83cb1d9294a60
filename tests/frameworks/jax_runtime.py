"""Checks what the processes of jax_process.py print."""

import json
import re


def expect_one_runtime(output, launcher, services, devices):
    found = [json.loads(each) for each in re.findall(r"\{.*?\}", output)]
    assert sorted(each.pop("devices") for each in found) == devices
    shared = {"launcher": launcher, "sum": 3, "ranks": 2, "catches_sigterm": False}
    assert sorted(each.pop("service") for each in found) == services
    assert found == [shared] * 2
