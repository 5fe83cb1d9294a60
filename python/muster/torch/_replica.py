"""Data parallelism that survives failures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from muster import _replica
from muster._arguments import choice, flag, seconds
from muster._errors import FailureError, InvalidArgumentError
from muster.torch._buckets import Bucket, ExactBucket, StagedBucket
from muster.torch._buffers import Buffers
from muster.torch._data import BatchSource, at_least
from muster.torch._gradients import Gradients
from muster.torch._reducers import NativeReducer, ProcessGroupReducer
from muster.torch._shards import local
from muster.torch._state import State, Stateful, Trainable, named

_BACKENDS = ("muster", "gloo", "nccl")
_LONGEST_TIMEOUT = 365 * 86400.0


class Step:
    """One attempt at one step. It also has every attribute of `muster.Step`, such as `number`.

    The gradients become the weighted mean over all members' micro-batches. They reach `.grad` when
    the loop over this member's micro-batches ends, or else in `reduce` or `commit`.
    """

    def __init__(
        self, step: _replica.Step, gradients: Gradients, buffers: Buffers, source: BatchSource
    ) -> None:
        self._step, self._gradients, self._buffers, self._source = step, gradients, buffers, source
        self.committed = False
        buffers.remember()
        gradients.begin(step)

    def __repr__(self) -> str:
        return repr(self._step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def share(self, count: int) -> range:
        """Returns what `muster.Step.share` does. In a loop over it, each backward counts once."""
        self._gradients.count_passes(at_least("count", count, 1))
        return self._step.share(count)

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yields this member's part of `range(count)`, and seeds torch's generators for each."""
        step = self._step
        share = step.share(at_least("count", count, 1))
        self._gradients.expect(count)
        for index in share:
            self._gradients.next_micro_batch(last=index == share[-1])
            self._source.seed(step.number, index)
            yield index
            if not step._open:
                return
        self.reduce()
        self._source.seed(step.number, count)  # An update that draws any must draw the same ones.

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yields this member's micro-batches from a loader whose `batch_sampler` is a `Sampler`."""
        return self._source.batches(loader, self._step.number, self._step.share, self.micro_batches)

    def backward(self, loss: Tensor, weight: float) -> None:
        """Runs the backward pass of a loss that is a mean over `weight` items, such as tokens.

        It multiplies the loss by `weight`. A plain `loss.backward()` has a weight of 1.
        """
        self._gradients.backward(loss, float(weight))

    def reduce(self) -> None:
        """Waits for the mean gradient, which means nothing unless `commit` then returns True."""
        self._step._handle("reduce")
        self._gradients.reduce()

    def commit(self) -> bool:
        """Returns whether the step committed. Step the optimizer only if it did."""
        if not self._prepare("commit"):
            return False
        self.committed = self._step.commit()
        if self.committed:
            self._buffers.apply()
        return self.committed

    def skip(self) -> None:
        """Has every member go to the next step with no update."""
        if self._prepare("skip"):
            self._step.skip()

    def veto(self, reason: str) -> None:
        """Has every member redo the step."""
        self._step._handle("veto")
        self._end()
        self._step.veto(reason)

    def _prepare(self, call: str) -> bool:
        self._step._handle(call)
        self._gradients.reduce()
        if veto_reason := self._gradients.veto_reason:
            self.veto(veto_reason)
            return False
        self._buffers.agree(self._step)
        self._end()
        return True

    def _end(self) -> None:
        self._gradients.end()
        self._buffers.restore()


def check_model(model: object) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise InvalidArgumentError("Muster takes the place of DDP; give it the model itself")
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; give a torch.nn.Module")


def refuse_options(options: dict[str, Any], *names: str) -> None:
    for name in names:
        if name in options:
            raise TypeError(f"muster.torch works out {name} by itself")


def _trained_modules(model: nn.Module, others: Sequence[Stateful]) -> list[nn.Module]:
    """Not a module that is only updated after commits, such as a moving average."""
    optimizers = [each for each in others if isinstance(each, Optimizer)]
    optimized = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    modules = [each for each in others if isinstance(each, nn.Module)]
    trained = [model, *(each for each in modules if optimized.intersection(each.parameters()))]
    if strays := optimized.difference(*(each.parameters() for each in trained)):
        raise InvalidArgumentError(
            f"an optimizer has {len(strays)} parameters that are in no module of the replica, and "
            "could not be healed; give their module too, and make the optimizer after sharding"
        )
    return trained


def _bucket_for_links(parameters: list[nn.Parameter]) -> Bucket:
    return (Bucket if local(parameters[0]).is_cpu else StagedBucket)(parameters)


class Replica(_replica.Replica):
    """A `muster.Replica` for a PyTorch model. It takes the place of DistributedDataParallel.

    `exact`, `quantized` and a `backend` other than "muster" cannot be combined.

    Args:
        model: The model itself, not wrapped in DDP.
        *others: Whatever else a step changes: optimizers, schedulers, a `GradScaler`, or any object
            with `state_dict` and `load_state_dict`.
        exact: Adds gradients in fixed point, so that the weights are the same with any number of
            workers and any failures.
        quantized: Sends 8 bits for each element of a gradient.
        backend: What averages the gradients: Muster's own collectives, or a process group of
            torch's, `"nccl"` or `"gloo"`.
        overlap: Whether reductions start during the last backward pass of a step.
        bucket_bytes: The size of the gradients in one reduction. The first bucket has 1 MiB.
        seed: Seeds torch's generators for each micro-batch, together with the step's number and the
            micro-batch's index. None leaves the generators alone.
        **options: The options of `muster.Replica`, apart from `buffers` and `in_place`.
    """

    def __init__(
        self,
        model: nn.Module,
        *others: Stateful,
        exact: bool = False,
        quantized: bool = False,
        backend: Literal["muster", "gloo", "nccl"] = "muster",
        overlap: bool = True,
        bucket_bytes: int = 8 << 20,
        seed: int | None = 0,
        **options: Any,
    ) -> None:
        check_model(model)
        refuse_options(options, "buffers", "in_place")
        modules = _trained_modules(model, others)
        parameters = list(dict.fromkeys(p for each in modules for p in each.parameters()))
        state = State(named(model, [*others, Trainable(parameters)]))
        devices = [local(each).device for each in parameters] or [torch.device("cpu")]
        kind = _BACKENDS[choice("backend", backend, {n: i for i, n in enumerate(_BACKENDS)})]
        if flag("exact", exact) + flag("quantized", quantized) + (kind != "muster") > 1:
            raise InvalidArgumentError("choose at most one of exact, quantized and another backend")
        on_one_gpu = len(set(devices)) == 1 and devices[0].type == "cuda"
        if kind == "nccl" and not (dist.is_nccl_available() and on_one_gpu):
            raise InvalidArgumentError(
                'backend="nccl" needs a model on one GPU, and a torch with NCCL'
            )
        limit = seconds("collective_timeout", options.get("collective_timeout", 300.0))
        timeout = timedelta(seconds=min(limit, _LONGEST_TIMEOUT))
        self._gradients = Gradients(
            parameters,
            ExactBucket if exact else _bucket_for_links if kind == "muster" else Bucket,
            at_least("bucket_bytes", bucket_bytes, 1),
            NativeReducer(quantized)
            if kind == "muster"
            else ProcessGroupReducer(kind, devices[0], timeout),
            flag("overlap", overlap),
        )
        self._buffers = buffers = Buffers(
            [model, *(each for each in others if isinstance(each, nn.Module))], devices
        )
        self._optimizers = [each for each in others if isinstance(each, Optimizer)]
        self._attempt: Step | None = None
        for each in others:
            if isinstance(each, torch.amp.GradScaler):
                # It refuses to step before it has scaled a loss, and a member may have no share.
                each.scale(torch.zeros((), device=devices[0]))
        callbacks = (lambda: state.save(buffers.stand_ins()), state.load)
        super().__init__(callbacks, in_place=True, **options)
        self._source = BatchSource(seed, devices, self.shard, self.ranks_per_replica)

    def steps(self, total: int) -> _replica.Steps[Step]:  # type: ignore[override]
        """Yields attempts as `muster.Replica.steps` does. Each starts with no gradients."""
        return _replica.Steps(lambda: self._with_gradients(total))

    def _with_gradients(self, total: int) -> Iterator[Step]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._source.close)
            stack.callback(self._gradients.close)
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._check_committed))
            stack.callback(setattr, self, "_attempt", None)
            for step in stack.enter_context(contextlib.closing(self._attempts(total))):
                self._attempt = Step(step, self._gradients, self._buffers, self._source)
                yield self._attempt
                self._attempt = None

    def _check_committed(self, *_: object) -> None:
        if self._attempt is not None and not self._attempt.committed and not self._left:
            raise FailureError(
                f"the optimizer may step only once step {self._attempt.number}'s commit() has "
                "returned True"
            )

    def _undo_attempt(self) -> None:
        if self._attempt is not None and self._attempt._open:
            self._attempt._end()

    def leave(self) -> bool:
        """Does the same as `muster.Replica.leave`, after undoing an attempt that is still open."""
        self._undo_attempt()
        return super().leave()
