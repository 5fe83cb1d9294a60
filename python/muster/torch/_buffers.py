"""The buffers that a forward pass changes, such as BatchNorm's statistics."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from muster._errors import FailureError
from muster._replica import Step
from muster.torch._shards import is_sharded, local, sharded_as


class _Copy:
    """Tensors end to end in host memory, as integers."""

    def __init__(self, tensors: list[Tensor]) -> None:
        # Each starts at a multiple of 16 bytes, the longest element.
        words = [2 * -(-each.numel() * each.element_size() // 16) for each in tensors]
        self.flat = torch.zeros(sum(words), dtype=torch.int64, device="cpu")
        pieces = self.flat.split(words) if words else ()
        self.parts = [
            part.view(each.dtype)[: each.numel()].view(each.shape)
            for each, part in zip(tensors, pieces, strict=True)
        ]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


class Buffers:
    """Puts them back when a step does not commit, and makes them the first member's if it does."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Not the tensors, since a module may replace those.
        self._places = {
            (module, name): f"{path}.{name}".lstrip(".")
            for root in modules
            for path, module in root.named_modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        self._before = self._after = _Copy([])
        self._in_step = False

    def _live(self) -> list[Tensor]:
        buffers = (module._buffers[name] for module, name in self._places)
        return [local(each) if is_sharded(each) else each for each in buffers]

    def _checked(self) -> list[Tensor]:
        live = self._live()
        for name, now, before in zip(self._places.values(), live, self._before.parts, strict=True):
            if now is None or now.shape != before.shape or now.dtype != before.dtype:
                raise FailureError(
                    f"the buffer {name!r} changed its shape or type during a step; give it its "
                    "final ones before the loop, or register it with persistent=False"
                )
        return live

    def remember(self) -> None:
        if self._places and not self._before.parts:
            self._before, self._after = _Copy(self._live()), _Copy(self._live())
        if self._places:
            _copy(self._before.parts, self._checked())
        self._in_step = True

    def stand_ins(self) -> dict[int, Tensor] | None:
        """During a step, each buffer's value as of the last commit, by the buffer's `id`."""
        if not self._in_step:
            return None
        live = (module._buffers[name] for module, name in self._places)
        return {
            id(now): sharded_as(now, before) if is_sharded(now) else before
            for now, before in zip(live, self._before.parts, strict=True)
        }

    def restore(self) -> None:
        if self._places:
            _copy(self._checked(), self._before.parts)
        self._in_step = False

    def agree(self, step: Step) -> None:
        """With zeros from all the others, a sum has the first member's bits."""
        if not self._places:
            return
        self._after.flat.zero_()
        if step.member_index == 0:
            _copy(self._after.parts, self._checked())
        step.allreduce(self._after.flat)

    def apply(self) -> None:
        if self._places:
            _copy(self._live(), self._after.parts)
