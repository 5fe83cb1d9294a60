"""Trains a torchtitan recipe under Muster. It takes the arguments of `python -m torchtitan.train`.

muster run -n 8 --ranks-per-replica 4 -- python titan.py --module MODULE --config RECIPE

The recipe's parallelism describes one replica. Its `num_tokens_per_train_step` is that of the whole
job, and the members share the micro-batches that make it up.
"""

import copy
import logging
from typing import Any

import torch
from torchtitan.config import ConfigLoader
from torchtitan.distributed.utils import dist_sum_tensor
from torchtitan.observability.logging import init_logger
from torchtitan.trainer import Trainer

import muster.torch

logger = logging.getLogger("torchtitan.muster")


class DataShard:
    """The data of one micro-batch's index. Its position goes to whichever member has that index."""

    def __init__(self, trainer: Any, index: int) -> None:
        config, mesh = trainer.config, trainer.engine.parallelism_context.get_optional_mesh("dp")
        rank, size = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self._loader = config.dataloader.build(
            dp_world_size=trainer.gradient_accumulation_steps * size,
            dp_rank=index * size + rank,
            tokenizer=trainer.tokenizer,
            max_context_length=config.model.max_context_length,
            num_tokens_per_microbatch=config.training.num_tokens_per_microbatch_per_dp_rank,
            vision_processor=trainer.vision_processor,
        )
        self._start, self._batches = copy.deepcopy(self._loader.state_dict()), 0
        self.close = self._loader.close

    def read(self, state: dict[str, Any]) -> Any:
        if (before := state.get("batches", 0)) != self._batches:
            self._loader.load_state_dict(copy.deepcopy(state.get("position", self._start)))
        batch, self._batches = next(iter(self._loader)), before + 1
        state.update(batches=self._batches, position=copy.deepcopy(self._loader.state_dict()))
        return batch


def sum_over_ranks(engine: Any, value: torch.Tensor, mesh_name: str) -> torch.Tensor:
    mesh = engine.parallelism_context.get_optional_mesh(mesh_name)
    return value if mesh is None else dist_sum_tensor(value.to(engine.device), mesh)


def compute_gradients(trainer: Any, step: muster.torch.Step, data: dict[int, DataShard]) -> None:
    """Leaves the gradients and `engine.loss` as torchtitan does: means over the step's tokens."""
    engine, count = trainer.engine, trainer.gradient_accumulation_steps
    # The step's true number of tokens is known only at its end, so this stands in for it.
    nominal = trainer.config.training.num_tokens_per_train_step / count
    sums = torch.zeros(2, dtype=torch.float64, device=engine.device)
    for index in step.micro_batches(count):
        if index not in data:
            data[index] = DataShard(trainer, index)
        batch = data[index].read(step.data_state)
        result = engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=round(nominal),
            global_routing_token_counts=sum_over_ranks(engine, batch.routing_token_counts, "dp"),
        )
        sums[0] += sum_over_ranks(engine, batch.loss_token_counts, "dp")
        sums[1] += sum_over_ranks(engine, result.loss, "loss")
    step.allreduce(sums := sums.cpu())
    scale = round(nominal) / max(sums[0].item(), 1)
    engine.loss = (sums[1] * scale).to(engine.device)
    for parameter in engine.optim.parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(scale * count)


def check(config: Any) -> None:
    unsupported = {
        "pipeline parallelism": config.parallelism.pipeline_parallel_degree > 1,
        "multi-token prediction": config.dataloader.num_mtp_layers > 0,
        "a data balancer": getattr(config.dataloader, "balancer", None) is not None,
        "a validator": config.validator is not None,
        "SDC replay": config.sdc_replayer is not None,
    }
    if found := [name for name, is_used in unsupported.items() if is_used]:
        raise ValueError(f"this loop cannot run a recipe with {' or '.join(found)}")
    if config.training.num_tokens_per_train_step < 0:
        raise ValueError(
            "set training.num_tokens_per_train_step to the tokens of all replicas together"
        )


def run_steps(trainer: Any, data: dict[int, DataShard]) -> None:
    config, engine, optim = trainer.config, trainer.engine, trainer.engine.optim
    engine.load_checkpoint()
    optim.optimizers.state_dict()  # The first call takes an empty step, to make the moments.
    others = [
        each for each in (optim.optimizers, optim.lr_schedulers, optim.ema) if each is not None
    ]
    replica = muster.torch.Replica(
        engine.model_parts[0], *others, initial_step=engine.num_completed_steps
    )
    for step in replica.steps(config.training.steps):
        engine.num_completed_steps = step.number
        compute_gradients(trainer, step, data)
        if step.commit():
            norm = engine.optim_step()
            if (step.number + 1) % config.metrics.log_freq == 0 and replica.shard == 0:
                line = "step: %d  loss: %.5f  grad_norm: %.4f  members: %d"
                logger.info(line, step.number + 1, engine.loss, norm, step.members)
    engine.num_completed_steps = config.training.steps
    if replica.rank < replica.ranks_per_replica:
        engine.save_checkpoint(last_step=True)


def train(config: Any) -> None:
    init_logger()
    check(config)
    # A graph's replay would skip the hooks by which Muster collects the gradients.
    config.training.disable_accelerator_graphs = True
    config.training.accelerator_graph_per_microbatch_group = False
    config.optim.enable_accelerator_graph = False
    trainer = Trainer(config)
    data: dict[int, DataShard] = {}
    try:
        run_steps(trainer, data)
    except muster.Left:
        logger.info("This replica has left, and the job goes on without it")
    finally:  # The loaders' threads would keep the process alive.
        for shard in data.values():
            shard.close()
        trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(ConfigLoader().load())
