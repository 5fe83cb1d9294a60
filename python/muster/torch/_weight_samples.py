"""Tells cheaply whether weights have changed, as when a moving average is swapped in."""

from collections.abc import Iterable

import torch
from torch import Tensor

from muster._arrays import to_bytes
from muster.torch._shards import local

_ELEMENTS = 16


class WeightSamples:
    """A version counter would not do, as programs write through `.data`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [
            each
            for each in tensors
            if each.layout == torch.strided
            and not (each.is_meta or torch.nn.parameter.is_lazy(each))
            and local(each).numel()
        ]
        self._before: list[Tensor] = []

    def _read(self) -> list[Tensor]:
        parts = map(local, self._tensors)
        return [each.as_strided([min(_ELEMENTS, each.numel())], [1]).clone() for each in parts]

    def take(self) -> None:
        self._before = self._read()

    def changed(self) -> list[Tensor]:
        rows = zip(self._tensors, self._before, self._read(), strict=False)
        return [each for each, before, now in rows if to_bytes(before) != to_bytes(now)]
