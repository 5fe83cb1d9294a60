"""Notices members that all compute the same gradient, as when each has its own iterator."""

import torch
from torch import Tensor

from muster import _events
from muster.torch._batches import checksum
from muster.torch._shards import local

_ELEMENTS = 256
_CHECKSUM_BITS = 20  # So that the members' squares add up within 64 bits.


class Sameness:
    """A checksum of each parameter's first gradient, whatever order they come in."""

    def __init__(self) -> None:
        self._checksums: dict[int, int] = {}

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if id(parameter) not in self._checksums and gradient.layout == torch.strided:
            self._checksums[id(parameter)] = checksum(local(gradient).flatten()[:_ELEMENTS])

    def terms(self) -> tuple[int, int, int]:
        """To be summed over the members."""
        value = sum(self._checksums.values()) % 2**_CHECKSUM_BITS
        return (1, value, value**2) if self._checksums else (0, 0, 0)


def warn_if_same(count: int, total: int, squares: int) -> None:
    """It cannot be refused, as a test may well give every micro-batch the same data."""
    if count > 1 and count * squares == total**2:
        _events.logger.warning(
            "all members have computed the same gradient, so they seem to have the same batches. "
            "Take those from step.batches(), or choose them by the micro-batch's index, and not "
            "from an iterator or a generator of the script's own"
        )
