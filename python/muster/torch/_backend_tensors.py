"""Turns a call's tensors into the flat host arrays that Muster's collectives take."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from muster._errors import InvalidArgumentError

NUMBERS = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)


def lengths(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Of their parts of an array."""
    return [each.numel() * (1 + each.is_complex()) for each in tensors]


class Operands:
    """The arrays of one call, each of which has some tensors end to end.

    A lone contiguous host tensor is used where it lies. Others are copied at once, and copied back
    by `finish`.
    """

    def __init__(self) -> None:
        self.inputs: list[torch.Tensor] = []
        self.results: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._array(tensors, read=True, write=False)

    def write(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._array(tensors, read=False, write=True)

    def update(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._array(tensors, read=True, write=True)

    def _array(self, tensors: Sequence[torch.Tensor], read: bool, write: bool) -> torch.Tensor:
        if not tensors:
            raise InvalidArgumentError("a list of tensors is empty")
        first = tensors[0]
        for each in tensors:
            if each.layout != torch.strided:
                raise InvalidArgumentError(f"the muster backend takes no {each.layout} tensor here")
            if each.dtype != first.dtype:
                raise InvalidArgumentError(f"a list has both {first.dtype} and {each.dtype}")
        if read:
            self.inputs += tensors
        if write:
            self.results += tensors
        lazy = first.is_conj() or first.is_neg()
        if len(tensors) == 1 and first.is_cpu and first.is_contiguous() and not lazy:
            if (flat := first.detach()).stride() != (1,):
                flat = flat.as_strided([first.numel()], [1])
        else:
            flat = self._stage(tensors, read, write)
        if flat.dtype in NUMBERS:
            return flat
        return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat.view(torch.uint8)

    def _stage(self, tensors: Sequence[torch.Tensor], read: bool, write: bool) -> torch.Tensor:
        sizes = [each.numel() for each in tensors]
        flat = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
        for tensor, part in zip(tensors, flat.split(sizes), strict=True):
            if read:
                part.view(tensor.shape).copy_(tensor.detach())
            elif tensor.is_cuda:
                # finish() may write from another thread, which does not follow this stream.
                torch.cuda.current_stream(tensor.device).synchronize()
            if write:
                self._copies.append((tensor, part.view(tensor.shape)))
        return flat

    def finish(self) -> None:
        if self._copies:
            with torch.inference_mode():  # In which any tensor may be written.
                for tensor, part in self._copies:
                    tensor.copy_(part)
