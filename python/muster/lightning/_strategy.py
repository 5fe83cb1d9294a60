"""Lightning's strategy for Muster's world."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor
from typing_extensions import override

from muster._errors import InvalidArgumentError
from muster.lightning._loggers import share_loggers
from muster.lightning._loops import Loops
from muster.torch._world import group
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap


class _Environment(LightningEnvironment):
    """The launcher decides how many workers there are, and `devices` does not."""

    creates_processes_externally = True

    @override
    def world_size(self) -> int:
        return the_world().size

    @override
    def global_rank(self) -> int:
        return the_world().shown

    @override
    def local_rank(self) -> int:
        return the_world().shown_local_rank

    @override
    def teardown(self) -> None:
        """Lightning's own would unset WORLD_SIZE."""


def _show() -> None:
    rank_zero_only.rank = the_world().shown


@contextlib.contextmanager
def _barrier_after() -> Any:
    yield
    the_world().exchange("prepare_data", b"")


def _prepare_data(prepare: Any) -> None:
    """Lightning would make a Gloo group for its barrier."""
    with mock.patch.object(data_connector, "_InfiniteBarrier", _barrier_after):
        prepare()


class MusterStrategy(ParallelStrategy):
    """What `strategy="muster"` stands for: DDP, with workers that may die.

    Args:
        options: Options of `muster.Replica`, such as `checkpoint_dir`, and `backend`.
    """

    strategy_name = "muster"
    is_distributed = True

    def __init__(self, **options: Any) -> None:
        super().__init__(cluster_environment=_Environment())
        self._options = options
        self._loops: Loops | None = None
        self.num_nodes = 1
        the_world().on_show["lightning"] = _show
        _show()

    @property
    @override
    def root_device(self) -> torch.device:
        devices, world = self.parallel_devices, the_world()
        if devices[0].type == "cpu":
            return torch.device("cpu")
        if world.local_rank >= len(devices):
            raise InvalidArgumentError(
                f"this node has more workers than the Trainer has devices ({len(devices)})"
            )
        device: torch.device = devices[world.local_rank]
        return device

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": the_world().size, "rank": the_world().current}

    @override
    def setup_environment(self) -> None:
        trainer, world = self.lightning_module.trainer, the_world()
        if world.size == 1 < (count := len(self.parallel_devices)) and not world.is_launched:
            raise InvalidArgumentError(
                f"the Trainer has {count} devices, and this strategy starts no processes; run the "
                f"script with `muster run -n {count} -- python ...`, or give it devices=1"
            )
        super().setup_environment()
        reset_seed()  # As Lightning's DDP does.
        if world.size > 1:
            group.install()
        wrap(trainer._data_connector, "prepare_data", _prepare_data)
        share_loggers(trainer, world)
        if self._loops is None:
            self._loops = Loops(trainer, self._options)
        self._loops.begin()

    @override
    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with the_world().segment():
            return super().training_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._loops is not None
        with self._loops.evaluation.segment():
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._loops is not None
        with self._loops.evaluation.segment():
            return super().test_step(*args, **kwargs)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        module, precision = self.lightning_module, self.precision_plugin
        assert self._loops is not None
        loss = precision.pre_backward(closure_loss, module)
        self._loops.fit.backward(
            lambda: precision.backward(loss, module, optimizer, *args, **kwargs)
        )
        is_own = the_world().current == the_world().rank
        return precision.post_backward(loss, module) if is_own else loss

    @override
    def barrier(self, name: str | None = None) -> None:
        the_world().exchange(f"the barrier {name}", b"")

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Every rank gives its object, so a host's can stand in for that of a lost sender."""
        if not dist.is_initialized():
            return obj
        objects = [None] * self.world_size
        dist.all_gather_object(objects, obj)
        return objects[src]

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor) and dist.is_initialized():
            if isinstance(reduce_op, str):
                reduce_op = getattr(dist.ReduceOp, reduce_op.upper().replace("MEAN", "AVG"))
            dist.all_reduce(tensor, dist.ReduceOp.SUM if reduce_op is None else reduce_op)
        return tensor

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        batch = self._loops and self._loops.fit.paused_batch
        with batch.first_buffers() if batch else contextlib.nullcontext():
            state: dict[str, Any] = super().lightning_module_state_dict()
        return state

    @override
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._on_main(functools.partial(super().save_checkpoint, *args, **kwargs))

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self._on_main(functools.partial(super().remove_checkpoint, filepath))

    def _on_main(self, write: Any) -> None:
        write()
        the_world().if_main_is_lost(write)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._loops is not None:
            self._loops.fit.abandon()

    @override
    def teardown(self) -> None:
        if self._loops is not None and self.lightning_module.trainer.state.fn != TrainerFn.FITTING:
            self._loops.evaluation.warn_of_missing_predictions()
        if self._loops is not None:
            self._loops.end()
        super().teardown()
