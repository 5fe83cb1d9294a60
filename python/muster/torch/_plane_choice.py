"""Chooses between a process group and Muster's links: for a job, a quorum and a step."""

from __future__ import annotations

import array
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from muster import _events
from muster._arguments import choice, seconds
from muster._errors import InvalidArgumentError
from muster._shared_work import exchange
from muster._step import Step
from muster.torch._buckets import Bucket
from muster.torch._data_plane import DataPlane
from muster.torch._group_plane import GroupPlane
from muster.torch._links_plane import LinksPlane

Backend = Literal["auto", "muster", "gloo", "nccl"]

_BACKENDS = ("auto", "muster", "gloo", "nccl")
_LONGEST_TIMEOUT = 365 * 86400.0


def data_plane(
    backend: Backend,
    devices: Iterable[torch.device],
    options: Mapping[str, Any],
    *,
    exact: bool = False,
    quantized: bool = False,
    has_learners: bool = True,
) -> DataPlane:
    """`devices` are those of the parameters, and `options` are the replica's."""
    name = _BACKENDS[choice("backend", backend, {n: i for i, n in enumerate(_BACKENDS)})]
    if exact + quantized + (name in ("gloo", "nccl")) > 1:
        raise InvalidArgumentError("choose at most one of exact, quantized and another backend")
    if exact or quantized or name == "muster":
        return LinksPlane(quantized)
    device, *others = list(dict.fromkeys(devices)) or [torch.device("cpu")]
    suits_nccl = not others and device.type == "cuda" and dist.is_nccl_available()
    if name == "nccl" and not suits_nccl:
        raise InvalidArgumentError('backend="nccl" needs a model on one GPU, and a torch with NCCL')
    if name == "auto" and not suits_nccl:
        return _AutoPlane(None, None, has_learners)
    limit = seconds("collective_timeout", options.get("collective_timeout", 300.0))
    group = GroupPlane("gloo" if name == "gloo" else "nccl", device, min(limit, _LONGEST_TIMEOUT))
    if name != "auto":
        return _SwitchingPlane(group, has_learners)
    # NCCL takes workers whose NCCL_HOSTID differs for different hosts.
    gpu = f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"
    return _AutoPlane(group, gpu, has_learners)


class _SwitchingPlane(DataPlane):
    """The process group, except in the steps that only the links can serve.

    A learner replays the results of calls on the links. And in the step in which it joins, the
    members have no group yet, as connecting one would wait for it.
    """

    def __init__(self, group: GroupPlane | None, has_learners: bool) -> None:
        self._links, self._group = LinksPlane(), group
        self._asks = has_learners and group is not None  # Only a learner's sources know of it.
        self._sources = array.array("i", [0])
        self._asked: tuple[int, int] | None = None  # In which quorum and step.
        self._chosen: DataPlane | None = None

    def enter(self, step: Step) -> bool:
        in_use = self._enter_group(step)
        # A member that drops its kept work enters again, while the others go on.
        if self._asks and (step.learner or self._asked != (step.quorum, step.number)):
            self._asked = None if step.learner else (step.quorum, step.number)
            self._sources = array.array("i", [step._has_learners])
            (step.allreduce if step._resumed else step.start_allreduce)(self._sources)
        return in_use

    def _enter_group(self, step: Step) -> bool:
        return self._group is not None and self._group.enter(step)

    def _plane(self, step: Step) -> DataPlane:
        if self._chosen is None:
            self._chosen = self._links
            if self._group is not None and not step.learner and self._group.has_group:
                if self._asks and not step.failed:
                    step.wait()
                if not (self._sources[0] or step._call_failed):
                    self._chosen = self._group
        return self._chosen

    def begin(self, buckets: Sequence[Bucket]) -> None:
        self._chosen = None
        self._links.begin(buckets)
        if self._group is not None:
            self._group.begin(buckets)

    def keep(self, keeps: bool) -> None:
        self._links.keep(keeps)

    def start(self, step: Step, bucket: Bucket) -> None:
        self._plane(step).start(step, bucket)

    def flush(self, step: Step) -> None:
        self._plane(step).flush(step)

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        self._plane(step).finish(step, rest)

    def zero_if_failed(self) -> None:
        if self._chosen is not None:
            self._chosen.zero_if_failed()

    def undo(self, step: Step) -> bool:
        return self._plane(step).undo(step)

    def wait(self, step: Step) -> None:
        self._plane(step).wait(step)

    def close(self) -> bool:
        return self._group is not None and self._group.close()


class _AutoPlane(_SwitchingPlane):
    """NCCL in each quorum whose members all have a GPU of their own, if it connects."""

    def __init__(self, group: GroupPlane | None, gpu: str | None, has_learners: bool) -> None:
        super().__init__(group, has_learners)
        self._gpu = gpu
        self._has_failed = False  # To connect, with all members alive.
        self._reason: str | None = None  # That the log last gave for the links.
        self._has_learners = has_learners

    def _enter_group(self, step: Step) -> bool:
        in_use = self._group is not None and self._group.leave(step)
        if not step._starts_quorum:
            return in_use
        members = exchange(step, "the choice of a backend", (self._gpu, self._has_failed))
        if members is None:
            return in_use
        gpus = [gpu for gpu, _ in members]
        self._asks = self._has_learners and all(gpus)
        if self._group is None:
            return in_use
        if not all(gpus):
            self._use_links(step, "a member's model is not on one GPU")
        elif len(set(gpus)) < len(gpus):
            self._use_links(step, "several members share a GPU")
        elif not all(has_failed for _, has_failed in members):  # It is tried with each newcomer.
            self._group.enter(step)
            if not step._call_failed:
                self._has_failed = self._group.error is not None
                if self._has_failed:
                    self._use_links(step, str(self._group.error))
        return in_use

    def _use_links(self, step: Step, reason: str) -> None:
        self.close()
        if reason != self._reason and step.member_index == 0:
            self._reason = reason
            _events.logger.warning(
                'the gradients go through host memory and not NCCL, as %s; backend="muster" '
                "chooses that without this warning",
                reason,
            )
