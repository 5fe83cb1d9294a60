"""Data parallelism that survives failures."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from muster import _replica
from muster._arguments import at_least, flag
from muster._errors import FailureError, InvalidArgumentError
from muster._outline import leaves
from muster.torch import _discovery
from muster.torch._attributes import Attributes
from muster.torch._base import TorchReplica
from muster.torch._buckets import ExactBucket, make_bucket
from muster.torch._buffers import Buffers
from muster.torch._data import BatchSource
from muster.torch._gradients import Gradients
from muster.torch._names import Stateful, buffer_names, by_class, object_names, parameters_of
from muster.torch._objects import Objects
from muster.torch._plane_choice import Backend, data_plane
from muster.torch._shards import local
from muster.torch._state import State
from muster.torch._step import Step, Training
from muster.torch._weight_samples import WeightSamples


def _trained_modules(model: nn.Module, others: Sequence[Stateful]) -> list[nn.Module]:
    """Not a module that is only updated after commits, such as a moving average."""
    optimizers = [each for each in others if isinstance(each, Optimizer)]
    optimized = {p for each in optimizers for p in parameters_of(each)}
    modules = [each for each in others if isinstance(each, nn.Module)]
    trained = [model, *(each for each in modules if optimized.intersection(each.parameters()))]
    if strays := optimized.difference(*(each.parameters() for each in trained)):
        raise InvalidArgumentError(
            f"an optimizer has {len(strays)} parameters that are in no module of the replica, and "
            "could not be healed; give their module too, and make the optimizer after sharding"
        )
    return trained


def _devices_of(modules: Sequence[nn.Module]) -> list[torch.device]:
    devices = [local(p).device for each in modules for p in each.parameters()]
    return devices or [torch.device("cpu")]


def _has_other_weights(each: Stateful) -> bool:
    """As a moving average has, and an optimizer that has weights of its own for evaluations."""
    if isinstance(each, Optimizer):
        return hasattr(each, "eval")
    if isinstance(each, LRScheduler | torch.amp.GradScaler):
        return False
    return any(isinstance(leaf, Tensor) for _, leaf in leaves(each.state_dict()))


def _exact_threads() -> int:
    """A CPU's sums depend on its threads, and launchers limit those only for several workers."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(torch.get_num_threads(), int(given) if given.isdecimal() else 1) or 1


class Replica(TorchReplica):
    """A `muster.Replica` for a PyTorch model. It takes the place of DistributedDataParallel.

    `exact`, `quantized` and a process group as the `backend` cannot be combined.

    Args:
        model: The model itself, not wrapped in DDP.
        *others: Whatever else a step changes: optimizers, schedulers, a `GradScaler`, or any object
            with `state_dict` and `load_state_dict`. Muster adds the model's optimizers and their
            schedulers if they are left out.
        exact: Adds gradients in fixed point, so that the weights are the same with any number of
            workers and any failures.
        quantized: Sends 8 bits for each element of a gradient.
        backend: What averages the gradients: Muster's own collectives, `"muster"`, or a process
            group of torch's, `"nccl"` or `"gloo"`. `"auto"` is NCCL where each member's model is on
            a GPU of its own, and otherwise Muster's.
        overlap: Whether reductions start during the last backward pass of a step.
        bucket_bytes: The size of the gradients in one reduction. The first bucket has 1 MiB.
        seed: Seeds torch, NumPy and `random` for each micro-batch, together with the step's number
            and the micro-batch's index. The default is the one that the program gave
            `torch.manual_seed`. None leaves the generators alone.
        **options: The options of `muster.Replica`, apart from `buffers` and `in_place`.
    """

    def __init__(
        self,
        model: nn.Module,
        *others: Stateful,
        exact: bool = False,
        quantized: bool = False,
        backend: Backend = "auto",
        overlap: bool = True,
        bucket_bytes: int = 8 << 20,
        seed: int | Literal["auto"] | None = "auto",
        **options: Any,
    ) -> None:
        _discovery.check_others(others)
        modules = _trained_modules(model, others) if isinstance(model, nn.Module) else []
        devices = _devices_of(modules)
        exact, quantized = flag("exact", exact), flag("quantized", quantized)
        self._make_plane = functools.partial(
            data_plane, backend, options=options, exact=exact, quantized=quantized
        )
        self._make_plane(devices)  # It checks the arguments.
        self._make_gradients = functools.partial(
            Gradients,
            make_bucket=ExactBucket if exact else make_bucket,
            bucket_bytes=at_least("bucket_bytes", bucket_bytes, 1),
            overlap=flag("overlap", overlap),
        )
        self._model, self._others, self._exact = model, list(others), exact
        self._attempt: Step | None = None
        super().__init__(model, devices, seed, options)

    def steps(self, total: int) -> _replica.Steps[Step]:  # type: ignore[override]
        """Yields attempts as `muster.Replica.steps` does. Each starts with no gradients."""
        return _replica.Steps(lambda: self._with_gradients(total))

    def _prepare(self, survey: _discovery.Survey) -> Training:
        """Not before the loop starts, as the script may set things up until then."""
        model, given = self._model, self._others
        found = survey.left_out(model, given)
        others = [*given, *found]
        objects = Objects(named := object_names(model, others))
        _discovery.own_memory(objects.modules.values())
        buffers = Buffers(buffer_names(named), self._devices, self._exact)
        scalers = [each for each in others if isinstance(each, torch.amp.GradScaler)]
        for each in scalers:
            # It refuses to step before it has scaled a loss, and a member may have no share.
            each.scale(torch.zeros((), device=self._devices[0]))
        optional = frozenset(name for name, each in named.items() if any(each is f for f in found))
        state = State(objects, self._seeds, optional, buffers.stand_ins)
        if self._exact and any(each.type == "cpu" for each in self._devices):
            state.threads = _exact_threads()
        trained = (p for each in _trained_modules(model, given) for p in each.parameters())
        self._use(state, by_class(given, {"model": model}), list(dict.fromkeys(trained)))
        modules = _trained_modules(model, others)
        sampled = [each for each in model.parameters() if each.requires_grad][::-1]
        return Training(
            state,
            self._make_gradients(
                modules, objects.names, plane=self._make_plane(_devices_of(modules))
            ),
            buffers,
            BatchSource(self._seeds, state.data, self._note_progress, self._exact),
            Attributes(objects.modules),
            WeightSamples(sampled[:1] + sampled[len(sampled) // 2 :][:1]),
            scalers,
            _discovery.sync_batch_norms(modules) if self.ranks_per_replica == 1 else {},
            has_phases=sum(isinstance(each, Optimizer) for each in others) > 1,
            may_swap=any(map(_has_other_weights, others)),
        )

    def _with_gradients(self, total: int) -> Iterator[Step]:
        self._check_not_finished()
        training = self._prepare(survey := _discovery.Survey())
        state, order = training.state, None
        watch = _discovery.OptimizerWatch(
            list(state.objects.objects.values()), state.parameters(), self._before_optimizer, survey
        )
        strays = survey.strays(state.parameters()) if self.ranks_per_replica == 1 else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._seeds.preserved())
            if state.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(training.source.close)
            stack.callback(training.gradients.close)
            stack.enter_context(watch)
            stack.callback(setattr, self, "_attempt", None)
            for step in stack.enter_context(contextlib.closing(self._attempts(total))):
                if order is not state.order:  # It has been loaded.
                    order = state.order
                    training.gradients.set_order(state.parameters())
                    training.attributes.note_load()
                if state.threads and state.threads != torch.get_num_threads():
                    torch.set_num_threads(state.threads)
                state.log_notes(step.member_index == 0 and self.shard == 0)
                self._attempt = Step(step, training)
                yield self._attempt
                watch.is_first_step &= not self._attempt.committed
                if self._attempt.committed and strays:
                    _discovery.warn_of_changes(strays)
                    strays = None
                elif not (step._open or self._left or self.closed) and self._handle.redone():
                    state.rollback.undo_rates()
                self._attempt = None
            if order is None:
                self._log_idle_run(state)

    def _before_optimizer(self, optimizer: Optimizer) -> None:
        if self._attempt is not None and not self._left:
            self._attempt._before_optimizer(optimizer)

    def _begin_quorum(self) -> None:
        assert self._attempt is not None
        self._attempt._begin_quorum()

    def _can_serve_state(self) -> bool:
        assert self._attempt is not None
        return self._on_all_shards(not self._attempt._training.samples.changed())

    def _undo_attempt(self, by_break: bool = False) -> None:
        if self._attempt is not None and self._attempt._open:
            self._attempt._end()
            self._attempt._undo(keep_settings=by_break)
            if not by_break and self._attempt._training.samples.changed():
                raise FailureError("the weights have changed since the last commit")

    def leave(self) -> bool:
        """Does the same as `muster.Replica.leave`, after undoing an attempt that is still open."""
        self._undo_attempt()
        return super().leave()
