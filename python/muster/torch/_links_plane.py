"""The data plane of Muster's own collectives, which work in host memory."""

from __future__ import annotations

import array
from collections import deque
from collections.abc import Sequence

import torch

from muster._step import Step
from muster.torch._buckets import Bucket, pin_host_memory
from muster.torch._data_plane import DataPlane

_LARGE_BYTES = 4 << 20  # Beside the reduction of so many, a barrier costs nothing.


class LinksPlane(DataPlane):
    def __init__(self, quantized: bool = False) -> None:
        self._quantized = quantized
        self.begin([])

    def begin(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._copying: deque[Bucket] = deque()  # To the host.
        self._started: list[Bucket] = []
        self._is_first = True
        self._keeps = False

    def keep(self, keeps: bool) -> None:
        self._keeps = keeps

    def start(self, step: Step, bucket: Bucket) -> None:
        self._send_to_host(bucket)
        self._start_arrived(step, wait=False)

    def flush(self, step: Step) -> None:
        self._start_arrived(step, wait=True)

    def finish(self, step: Step, rest: Sequence[Bucket]) -> None:
        for bucket in rest:
            self._send_to_host(bucket)
        # Those that are done go back to their device while the next is reduced.
        if any(each.is_staged for each in self._started):
            step.wait()
            self._send_back(step)
        while self._copying:
            self._started.append(bucket := self._copying.popleft())
            host = bucket.on_host(step, wait=True)
            self._prepare(step, bucket, host)
            # It also waits for those that were started.
            step.allreduce(host, order="fast", quantized=self._is_lossy(bucket))
            self._send_back(step)

    def undo(self, step: Step) -> bool:
        return all(each.is_whole for each in self._buckets) and (
            step._handle("reduce").restore_inputs()
        )

    def _send_to_host(self, bucket: Bucket) -> None:
        if bucket.lacks_host_memory:
            pin_host_memory(self._buckets)
        bucket.to_host()
        self._copying.append(bucket)

    def _start_arrived(self, step: Step, wait: bool) -> None:
        while self._copying and (host := self._copying[0].on_host(step, wait)) is not None:
            self._started.append(bucket := self._copying.popleft())
            self._prepare(step, bucket, host)
            step.start_allreduce(host, order="fast", quantized=self._is_lossy(bucket))

    def _prepare(self, step: Step, bucket: Bucket, host: object) -> None:
        # A large bucket may get no copy, so a member that is gone already must not spoil it.
        if self._is_first and bucket.flat.nbytes >= _LARGE_BYTES:
            step.start_allreduce(array.array("b", [0]))
        self._is_first = False
        if self._keeps:
            bucket.keep(step, host)

    def _send_back(self, step: Step) -> None:
        for each in () if step._call_failed else self._started:
            each.to_device()
        self._started.clear()

    def _is_lossy(self, bucket: Bucket) -> bool:
        return self._quantized and bucket.flat.dtype != torch.float64
