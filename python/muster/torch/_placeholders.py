"""Stands in `.grad` between a backward pass and the mean, so that clipping there fails loudly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from muster._errors import FailureError
from muster.torch._buckets import gradient_type
from muster.torch._shards import is_sharded

# What `zero_grad` does.
_HARMLESS = ("zero_", "_foreach_zero_", "detach", "detach_")


class _Placeholder(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, parameter: Tensor) -> Any:
        kind = {"dtype": gradient_type(parameter), "device": parameter.device}
        return Tensor._make_wrapper_subclass(cls, parameter.shape, **kind)

    def __repr__(self) -> str:
        return "<a gradient that Muster has not averaged yet>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _HARMLESS:
            raise FailureError(
                "a gradient was used before the members had averaged it. Clip, unscale or read the "
                "gradients after the loop over micro-batches, step.reduce() or step.commit()"
            )
        return args[0] if isinstance(args[0], Tensor) else None


class Placeholders:
    """Autograd must find `.grad` empty, so a hook takes each away before the next gradient."""

    def __init__(self, parameters: Iterable[nn.Parameter], modules: Iterable[nn.Module]) -> None:
        self._parameters = {id(each): (each, _Placeholder(each)) for each in parameters}
        self._hooks: list[Any] = []
        for parameter, _ in self._parameters.values():
            self._hooks.append(parameter.register_hook(lambda _, p=parameter: self._remove(p)))
        if any(is_sharded(each) for each, _ in self._parameters.values()):
            # FSDP runs no such hook, and adds to what it finds.
            sharded = (
                each for root in modules for each in root.modules() if hasattr(each, "unshard")
            )
            self._hooks += [each.register_forward_hook(self._watch_output) for each in sharded]

    def __contains__(self, parameter: nn.Parameter) -> bool:
        return id(parameter) in self._parameters

    def put(self, parameter: nn.Parameter) -> None:
        """In place of its gradient, if it is one of those watched."""
        parameter.grad = self._parameters.get(id(parameter), (None, None))[1]

    def clear(self, *_: object) -> None:
        for parameter, _placeholder in self._parameters.values():
            self._remove(parameter)

    def close(self) -> None:
        self.clear()
        while self._hooks:
            self._hooks.pop().remove()

    @staticmethod
    def _remove(parameter: nn.Parameter) -> None:
        if isinstance(parameter.grad, _Placeholder):
            parameter.grad = None

    def _watch_output(self, _module: nn.Module, _inputs: object, output: object) -> None:
        for each in tree_leaves(output):
            if isinstance(each, Tensor) and each.requires_grad:
                each.register_hook(self.clear)
