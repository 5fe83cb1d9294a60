"""What a script has left out of its replica, or has kept from DDP."""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from muster import _events
from muster._errors import FailureError, InvalidArgumentError
from muster.torch._names import Stateful, parameters_of
from muster.torch._shards import is_sharded
from muster.torch._weight_samples import WeightSamples

_STRAYS_WATCHED = 16


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InvalidArgumentError("Muster takes the place of DDP; give it the model itself")


def check_others(others: Iterable[object]) -> None:
    for each in others:
        if isinstance(each, DataLoader | IterableDataset):
            raise InvalidArgumentError(
                f"a {type(each).__name__} cannot be part of the state, as each member is at "
                "another place in the data. Leave it out, and read it with step.batches("
                "muster.torch.Stream(loader, micro_batches)), which keeps the positions"
            )
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"a {type(each).__name__} cannot be part of the state, as it has no state_dict() "
                "and load_state_dict()"
            )
        if isinstance(each, nn.Module):
            check_model(each)


def check_no_process_group() -> None:
    """For a replica of one rank."""
    restarts = os.environ.get("MUSTER_RESTARTS", "").strip().lower()
    under_torchrun = not restarts and dist.is_torchelastic_launched()  # Which restarts all.
    if restarts in ("all", "none") or under_torchrun:
        return
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise FailureError(
            "this script has a torch.distributed process group of all workers, which a restarted "
            "worker could never join. Remove init_process_group(), or whatever calls it. If the "
            "group shards the model, say so with `muster run --ranks-per-replica`"
        )


def check_no_sync_batch_norm(layers: Mapping[str, nn.Module]) -> None:
    """For a replica of one rank."""
    for name, layer in layers.items():
        if layer.training:
            raise FailureError(
                f"{name!r} is a SyncBatchNorm, which would see only one micro-batch at a time. Use "
                "BatchNorm with larger micro-batches, or GroupNorm, or keep the layer in eval mode"
            )


def sync_batch_norms(modules: Iterable[nn.Module]) -> dict[str, nn.Module]:
    return {
        name: layer
        for module in modules
        for name, layer in module.named_modules()
        if isinstance(layer, nn.SyncBatchNorm)
    }


def own_memory(modules: Iterable[nn.Module]) -> None:
    """Copies the tensors that could not be healed where they lie, or not by this worker alone."""
    borrowed = []
    for module in modules:
        for each in (*module.parameters(), *module.buffers()):
            if is_sharded(each) or nn.parameter.is_lazy(each) or each.layout != torch.strided:
                continue
            if any(n > 1 and not step for n, step in zip(each.shape, each.stride(), strict=True)):
                each.data = each.data.clone()
            elif (
                type(each) in (nn.Parameter, torch.Tensor)
                and not each.untyped_storage().resizable()
            ):
                borrowed.append(each)
    for line in Path("/proc/self/maps").read_bytes().splitlines() if borrowed else ():
        addresses, rights, *rest = line.split()
        is_shared_file = rights[3:] == b"s" and rest[-1] != b"(deleted)"
        if rights[1:2] != b"w" or is_shared_file:
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            for each in borrowed:
                if start <= each.data_ptr() < end:
                    each.data = each.data.clone()


def _with_subclasses(kinds: Iterable[type]) -> set[type]:
    return {each for kind in kinds for each in (kind, *_with_subclasses(kind.__subclasses__()))}


def alive(*kinds: type) -> list[Any]:
    classes = set(map(id, _with_subclasses(kinds)))
    return [each for each in gc.get_objects() if id(type(each)) in classes]


def _held_by(owner: object, depth: int = 3) -> Iterator[Optimizer]:
    if isinstance(owner, Mapping):
        values = list(owner.values())
    else:
        values = list(
            owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
        )
    for each in values[:100] if depth else ():
        if isinstance(each, Optimizer):
            yield each
        if not isinstance(each, torch.Tensor | LRScheduler):
            yield from _held_by(each, depth - 1)


def _search(model: nn.Module, given: Sequence[Stateful], candidates: list[Any]) -> list[Any]:
    optimizers = [each for each in given if isinstance(each, Optimizer)]
    modules = [model, *(each for each in given if isinstance(each, nn.Module))]
    parameters = {each for module in modules for each in module.parameters()}
    covered = {each for optimizer in optimizers for each in parameters_of(optimizer)}
    found = [
        each
        for each in candidates
        if isinstance(each, Optimizer) and hasattr(each, "param_groups")
        if set(parameters_of(each)) <= parameters and not set(parameters_of(each)) <= covered
    ]
    schedulers = [
        each
        for each in candidates
        if any(getattr(each, "optimizer", None) is owner for owner in optimizers + found)
        if isinstance(each, LRScheduler)
    ]
    inner = [each for outer in schedulers for each in getattr(outer, "_schedulers", ())]
    inner += [each for outer in found for each in _held_by(outer)]
    known = set(map(id, (*given, *inner)))
    return [each for each in found + schedulers if id(each) not in known]


class Survey:
    """Looks once through the process's objects, as the loop starts."""

    def __init__(self) -> None:
        found = alive(Optimizer, LRScheduler, nn.Parameter)
        self._found = [weakref.ref(each) for each in found if not isinstance(each, nn.Parameter)]
        self._parameters = [weakref.ref(each) for each in found if type(each) is nn.Parameter]

    def strays(self, known: Iterable[nn.Parameter]) -> WeightSamples:
        """Of some parameters that are in none of the replica's modules."""
        own = set(map(id, known))
        found = [p for each in self._parameters if (p := each()) is not None and id(p) not in own]
        whole = [
            p
            for p in found
            if p.layout == torch.strided and p.untyped_storage().nbytes() >= p.nbytes
        ]
        samples = WeightSamples(whole[:: len(whole) // _STRAYS_WATCHED + 1])
        samples.take()
        return samples

    def objects(self) -> list[Any]:
        return [each for reference in self._found if (each := reference()) is not None]

    def left_out(self, model: nn.Module, given: Sequence[Stateful]) -> list[Stateful]:
        """The optimizers of the replica's parameters, and their schedulers, that it lacks."""
        if not _search(model, given, self.objects()):
            return []
        gc.collect()  # Some may be garbage, and on some members only.
        return _search(model, given, self.objects())


def warn_of_changes(strays: WeightSamples) -> None:
    """After the first step. It cannot be refused, as such a module may be set anew in each."""
    if changed := strays.changed():
        _events.logger.warning(
            "the step has changed a parameter of shape %s that is not part of the replica, and a "
            "restart would lose that; give the replica its module too, such as a moving average",
            list(changed[0].shape),
        )


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


_watches: list[OptimizerWatch] = []


@functools.cache
def _hook_optimizers() -> None:
    """Once, since torch's hooks must not change while another thread's optimizer steps."""

    def tell_watches(optimizer: Optimizer, *_: object) -> None:
        for each in tuple(_watches):
            each.see(optimizer)

    register_optimizer_step_pre_hook(tell_watches)


class OptimizerWatch:
    """Sees every optimizer's step, and refuses one whose state a restart would lose."""

    def __init__(
        self,
        objects: Sequence[Stateful],
        parameters: Iterable[nn.Parameter],
        before_step: Callable[[Optimizer], None],
        survey: Survey,
    ) -> None:
        self._objects, self._parameters, self._before_step = objects, set(parameters), before_step
        self._owners = {id(held): each for each in objects for held in _held_by(each)}
        self._owners |= {id(each): each for each in objects}
        # One that a step makes for itself, as for an adversarial input, has nothing to lose.
        self._lasting = survey
        self.is_first_step = True
        self._told: set[int] = set()
        self._scheduled: dict[int, bool] = {}
        self._place = os.getpid(), threading.get_ident()

    def __enter__(self) -> None:
        _hook_optimizers()
        _watches.append(self)

    def __exit__(self, *_: object) -> None:
        _watches.remove(self)

    def see(self, optimizer: Optimizer) -> None:
        owner = self._owners.get(id(optimizer))
        if owner is None:
            return self._check_unknown(optimizer)
        # Most schedulers leave this key, and so does a formula of the script's own.
        scheduled = "initial_lr" in optimizer.param_groups[0]
        if self._scheduled.get(id(optimizer)) != scheduled:
            self._check_helpers(optimizer, id(optimizer) in self._scheduled)
            self._scheduled[id(optimizer)] = scheduled
        if isinstance(owner, Optimizer):
            self._before_step(owner)
        return None

    def _check_unknown(self, optimizer: Optimizer) -> None:
        if self._place != (os.getpid(), threading.get_ident()):
            return
        trained = parameters_of(optimizer)
        is_ours = not self._parameters.isdisjoint(trained)
        if not is_ours:
            if id(optimizer) in self._told or optimizer not in self._lasting.objects():
                return
            if not any(isinstance(each, nn.Parameter) for each in trained):
                return
        message = (
            f"a {type(optimizer).__name__} steps that is not part of the replica, so members would "
            "differ and a restart would lose it. Make it before the loop, and give it and the "
            "modules that it trains to the replica"
        )
        if is_ours or self.is_first_step:
            raise FailureError(message)
        self._told.add(id(optimizer))  # By now a refusal would cost work.
        _events.logger.warning("%s", message)

    def _check_helpers(self, optimizer: Optimizer, has_new_scheduler: bool) -> None:
        callers = (frame.f_locals.get("self") for frame in _stack())
        helpers: list[Any] = [
            each for each in callers if isinstance(each, torch.amp.GradScaler) and each.is_enabled()
        ]
        if has_new_scheduler:
            helpers += [s for s in alive(LRScheduler) if getattr(s, "optimizer", None) is optimizer]
        known = {
            id(held)
            for each in self._objects
            for held in (each, *getattr(each, "__dict__", {}).values())
        }
        for each in helpers:
            if id(each) not in known:
                raise FailureError(
                    f"a {type(each).__name__} is in use that is not part of the replica, so a "
                    "restart would lose it. Make it before the loop, and give it to the replica"
                )
