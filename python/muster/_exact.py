"""Sums of gradients whose bits do not depend on which member added what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from muster._native import core

if TYPE_CHECKING:
    from muster._step import Step


class ScaledSum:
    """An exact sum for each of several tensors, over the whole range of float32.

    `max_terms` is the most that all members together add to one tensor. The bits depend on it.
    """

    def __init__(self, sizes: Sequence[int], max_terms: int) -> None:
        self.max_terms = max_terms
        self.native = core.create_scaled_sum(list(sizes), max_terms)

    def add(self, tensor: int, values: object) -> None:
        """`values` are of float32, and as many as that tensor has."""
        self.native.add(tensor, values)

    def aligned(self, step: Step) -> memoryview:
        """Agrees on the scales with the other members. Returns the integers for `allreduce`."""
        scales = bytearray(own := memoryview(self.native.scales()))
        step.allreduce(scales, "max")
        if not step._call_failed:  # Otherwise they may be anything.
            own[:] = scales
        return memoryview(self.native.aligned_sums()).cast("q")

    def read(self, out: object, divisor: float) -> None:
        """Fills float32 or float64 with all tensors end to end, each sum over `divisor`."""
        self.native.read(out, divisor)

    def clear(self) -> None:
        self.native.clear()
