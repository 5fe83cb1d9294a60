"""Holds a job on Muster to the same script's on Gloo."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch

import jobs
from programs import logs_of

_KEPT = tempfile.TemporaryDirectory()


@functools.cache
def _calm(program, size, on_muster, settings):
    folder = Path(tempfile.mkdtemp(dir=_KEPT.name))
    return jobs.run(functools.partial(program, **json.loads(settings)), folder, size, on_muster)


def calm(program, size, on_muster=False, **settings):
    return _calm(program, size, on_muster, json.dumps(settings))


def _close(row, other):
    return row == pytest.approx(other, rel=1e-4, abs=1e-5)


def assert_same(outcome, expected, repeats=0):
    """`repeats` lines may have been logged twice."""
    print(outcome.output)
    assert outcome.results
    for weights in outcome.results.values():
        torch.testing.assert_close(weights, expected.results[0])
    assert outcome.files() == expected.files()
    rows, once = logs_of(outcome), []
    for row in rows:
        if not any(_close(row, each) for each in once):
            once.append(row)
    assert len(rows) - len(once) <= repeats
    wanted = logs_of(expected)
    assert wanted
    for row, other in itertools.zip_longest(once, wanted):
        assert _close(row, other), f"{row} is not {other}"


def check(program, folder, size=2, kills=(), replace="at once", **settings):
    outcome = jobs.run(functools.partial(program, **settings), folder, size, True, kills, replace)
    assert_same(outcome, calm(program, size, **settings), repeats=3 * len(kills))
    return outcome
