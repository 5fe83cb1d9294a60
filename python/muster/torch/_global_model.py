"""The model that DiLoCo's members share, which each keeps in host memory beside its own."""

from __future__ import annotations

import array
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster._errors import FailureError, InvalidArgumentError
from muster._shared_array import shared_array
from muster._step import Step
from muster.torch._names import parameter_names, plain_name
from muster.torch._shards import local


class _Pair(NamedTuple):
    own: Callable[[], Tensor]  # A module may replace a buffer.
    shared: Tensor  # A Parameter, if the outer optimizer steps it.


def _host_copy(tensor: Tensor) -> Tensor:
    """Outer steps are too small for 16 bits."""
    short = tensor.is_floating_point() and tensor.element_size() < 4
    dtype = torch.float32 if short else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class Fragment:
    """Tensors that are averaged together."""

    def __init__(self, pairs: list[_Pair]) -> None:
        self.weight = 0  # The micro-batches that this member has had since the last average.
        self._pairs = pairs  # The parameters first.
        sizes = [pair.shared.numel() for pair in pairs]
        self._flat = shared_array(sum(sizes), torch.float32)
        parts = zip(self._flat.split(sizes), pairs, strict=True)
        self._distances = [part.view(pair.shared.shape) for part, pair in parts]
        self._trained = sum(p.shared.numel() for p in pairs if isinstance(p.shared, nn.Parameter))
        self._total = array.array("q", [0])
        self._aside: tuple[Tensor, int] | None = None  # The weighted distances of other shares.

    @torch.no_grad()
    def _measure(self) -> int:
        """Puts the weighted distances in `_flat`, and returns their weight."""
        if self.weight:
            for (own, shared), distance in zip(self._pairs, self._distances, strict=True):
                now = own().cpu()
                # From where it started: rounding to 16 bits is no training.
                start = shared.to(now.dtype).to(shared.dtype)
                distance.copy_(start - now)
                if not isinstance(shared, nn.Parameter):
                    distance.masked_fill_(start == now, 0)  # A mask's infinities.
            self._flat.mul_(self.weight)
        else:
            self._flat.zero_()
        if self._aside is None:
            return self.weight
        self._flat.add_(self._aside[0])
        return self.weight + self._aside[1]

    def set_aside(self) -> None:
        """Keeps what has been learnt for the average, and goes back to the global values."""
        weight = self._measure()
        self.overwrite_local()
        self._aside = self._flat.clone(), weight

    def send(self, step: Step, quantized: bool) -> None:
        self._total[0] = self._measure()
        step.start_allreduce(self._total)
        step.start_allreduce(self._flat[: self._trained], order="fast", quantized=quantized)
        if self._trained < len(self._flat):  # Beside a counter, 8 bits would leave no statistics.
            step.start_allreduce(self._flat[self._trained :])

    @torch.no_grad()
    def update(self, outer: Optimizer, alpha: float) -> None:
        """After a commit."""
        if self._total[0] == 0:
            return
        self._flat.div_(self._total[0])
        for (_, shared), distance in zip(self._pairs, self._distances, strict=True):
            if isinstance(shared, nn.Parameter):
                shared.grad = distance.to(shared.dtype)
            else:
                shared -= distance if shared.is_floating_point() else distance.round().to(shared)
        outer.step()
        outer.zero_grad()
        self.overwrite_local(alpha if self.weight else 0.0)

    @torch.no_grad()
    def overwrite_local(self, alpha: float = 0.0) -> None:
        self.weight, self._aside = 0, None
        for own, shared in self._pairs:
            tensor = own()
            mixes = alpha and isinstance(shared, nn.Parameter)
            tensor.copy_(shared.lerp(tensor.to(shared), alpha) if mixes else shared)


class GlobalModel:
    """Buffers take their plain mean, with the last fragment. What is frozen has no second copy."""

    def __init__(
        self, model: nn.Module, fragments: Sequence[nn.Module | Iterable[nn.Parameter]]
    ) -> None:
        self._model = model
        names = parameter_names({"model": model})
        trained = {each: name for each, name in names.items() if each.requires_grad}
        partition = _partition(trained, fragments)
        self.partition = _Partition([[trained[each] for each in members] for members in partition])
        shared = {each: nn.Parameter(_host_copy(local(each))) for each in trained}
        groups = [
            [_Pair(lambda p=p: local(p), shared[p]) for p in members]  # type: ignore[misc]
            for members in partition
        ]
        self.parameters = list(shared.values())
        self.names = {shared[each]: name for each, name in trained.items()}
        self._frozen = {n: each for n, each in model.named_parameters() if each not in trained}
        copies: dict[Tensor, Tensor] = dict(shared)
        saved = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
        persistent = set(saved.values())
        for name, buffer in sorted(model.named_buffers(), key=lambda each: each[0]):
            has_mean = buffer.dtype != torch.bool and not buffer.is_complex()
            if has_mean and (buffer in persistent or name in saved):
                copies[buffer] = _host_copy(buffer)
                groups[-1].append(_Pair(lambda n=name: model.get_buffer(n), copies[buffer]))  # type: ignore[misc]
        # A wrapper may rename what it saves, and a hook may save a copy.
        named = itertools.chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
        entries = [*saved.items(), *((n, each) for n, each in named if each not in persistent)]
        self._shared = {name: copies[each] for name, each in entries if each in copies}
        self.fragments = [Fragment(pairs) for pairs in groups]

    def check_frozen(self) -> None:
        for name, each in self._frozen.items():
            if each.requires_grad:
                raise FailureError(
                    f"{name} was frozen when the replica was made, so it would never be averaged; "
                    "leave it trainable, with a learning rate of 0 until it is to be trained"
                )

    def state_dict(self) -> dict[str, Tensor]:
        own = {k: v for k, v in self._model.state_dict().items() if isinstance(v, Tensor)}
        entries = {plain_name(name): local(each) for name, each in (own | self._shared).items()}
        return dict(sorted(entries.items()))

    @torch.no_grad()
    def load_state_dict(self, state: Any) -> None:
        own, state = self.state_dict(), {plain_name(name): each for name, each in state.items()}
        if odd := set(own) ^ set(state):
            raise FailureError(f"only one of this replica's model and the job's has {min(odd)!r}")
        for name, tensor in own.items():
            tensor.copy_(state[name])
        self.overwrite_local()

    def overwrite_local(self) -> None:
        for fragment in self.fragments:
            fragment.overwrite_local()

    def set_aside(self) -> None:
        for fragment in self.fragments:
            fragment.set_aside()

    @property
    def weights(self) -> list[int]:
        return [each.weight for each in self.fragments]

    @weights.setter
    def weights(self, weights: list[int]) -> None:
        for fragment, weight in zip(self.fragments, weights, strict=True):
            fragment.weight = weight


class _Partition:
    """Members that gave their fragments in another order would average unlike parameters."""

    def __init__(self, names: list[list[str]]) -> None:
        self._names = names

    def state_dict(self) -> str:
        return json.dumps(self._names)

    def load_state_dict(self, text: str) -> None:
        for number, (own, theirs) in enumerate(zip(self._names, json.loads(text), strict=False)):
            if len(self._names) > 1 and (odd := set(own) ^ set(theirs)):
                raise FailureError(
                    f"only one of this replica's fragment {number} and the job's has {min(odd)!r}; "
                    "give the same fragments, in the same order"
                )


def _partition(
    names: dict[nn.Parameter, str], fragments: Sequence[nn.Module | Iterable[nn.Parameter]]
) -> list[list[nn.Parameter]]:
    """A parameter that several fragments have, as a tied weight, goes with the first."""
    left = dict(names)
    groups = []
    for number, fragment in enumerate(fragments):
        given = fragment.parameters() if isinstance(fragment, nn.Module) else fragment
        members = [each for each in given if left.pop(each, None) is not None]
        groups.append(sorted(members, key=names.__getitem__))
        if not groups[-1]:
            raise InvalidArgumentError(f"fragment {number} has no trained parameter of its own")
    if left or not groups:
        raise InvalidArgumentError(f"no fragment has {next(iter(left.values()), 'a parameter')}")
    return groups
