"""Finds a process's place in its job from what its launcher put in the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Protocol

from muster._native import core

if TYPE_CHECKING:
    from muster import _core


@dataclass(frozen=True)
class Placement:
    """A process's place in its job, which `detect` and `Job.placement` give.

    Attributes:
        launcher: The name of the launcher that was detected.
        rank: The process's number in the job.
        world_size: The number of ranks.
        local_rank: The process's number among the ranks on its node.
        coordinator: The coordinator's `"host:port"`. It is None if the process is alone, or if the
            ranks have yet to agree on a port.
        sources: For each value, the environment variables that it came from.
        warnings: What Muster found doubtful in those variables.
        also_matched: The other launchers that matched, which usually started this one.
    """

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    coordinator: str | None
    sources: Mapping[str, list[str]] = field(repr=False, hash=False)
    warnings: list[str] = field(repr=False, hash=False)
    also_matched: list[str] = field(repr=False, hash=False)


@dataclass(frozen=True)
class Reading:
    """What a `Detector` finds. Arguments and `MUSTER_` variables override it, value by value.

    Attributes:
        rank: The process's number in the job.
        world_size: The number of ranks.
        local_rank: The process's number among the ranks on its node.
        host: The coordinator's host name, which is rank 0's unless a coordinator runs elsewhere.
        port: The coordinator's port.
        job_id: A text that is the same on all ranks, and different for another job.
    """

    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    host: str | None = None
    port: int | None = None
    job_id: str = ""


class Detector(Protocol):
    """Recognizes a launcher. Any object with these two members is one."""

    @property
    def name(self) -> str:
        """The launcher's name."""

    def read(self, environment: Mapping[str, str], /) -> Reading | None:
        """Returns what the variables say, or None if this launcher did not start the process."""


def default_detectors() -> list[_core.Detector]:
    """Returns the built-in detectors in order, as a list to edit. Each has a `name`."""
    return core.default_detectors()


def run_detectors(
    detectors: Iterable[Detector | _core.Detector] | None, environment: Mapping[str, str]
) -> list[_core.Detector]:
    def run(detector: Detector) -> _core.Detector:
        reading = detector.read(environment)
        return core.fixed_detector(detector.name, None if reading is None else asdict(reading))

    if detectors is None:
        return default_detectors()
    return [each if isinstance(each, core.Detector) else run(each) for each in detectors]


def detect(
    environment: Mapping[str, str] | None = None,
    *,
    coordinator: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    detectors: Iterable[Detector | _core.Detector] | None = None,
) -> Placement:
    """Returns the `Placement` that `init` would find. It opens no socket.

    Args:
        environment: The variables to read. The default is this process's.
        coordinator: Overrides the launcher's `"host:port"`.
        rank: Overrides the launcher's rank.
        world_size: Overrides the launcher's number of ranks.
        local_rank: Overrides the launcher's local rank.
        detectors: The launchers to look for. The first that matches is used, and the default is
            `default_detectors()`.
    """
    variables = dict(os.environ if environment is None else environment)
    options = {
        "coordinator": coordinator,
        "rank": rank,
        "world_size": world_size,
        "local_rank": local_rank,
        "detectors": run_detectors(detectors, variables),
    }
    return Placement(**core.detect(variables, options))
