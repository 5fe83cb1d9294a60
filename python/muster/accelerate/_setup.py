"""Has Accelerate, and so Hugging Face's Trainer, run on Muster's world."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import accelerate
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, parse_flag_from_env
from torch import nn

from muster.torch._world import group
from muster.torch._world.refusals import refuse
from muster.torch._world.world import the_world
from muster.torch._world.wrapping import wrap

_SHARDING = {
    "DeepSpeed": ("deepspeed", "deepspeed_plugin", "deepspeed_plugins"),
    "FSDP": ("fsdp", "fsdp_plugin"),
    "Megatron_LM": ("megatron_lm_plugin",),
    "parallelism_config": ("parallelism_config", "torch_tp_plugin"),
}


def enter_world() -> None:
    """Before Accelerate first looks for a process group, which `TrainingArguments` has it do."""
    world = the_world()
    if world.size == 1 and "LOCAL_RANK" not in os.environ:
        return
    places = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": world.local_rank}
    os.environ.update({name: str(value) for name, value in places.items()})
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # It is asked for, and never used.
    if not torch.accelerator.is_available():  # Or each worker would train alone, on all the data.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    group.install()
    world.on_show["accelerate"] = _show


def _show() -> None:
    world = the_world()
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(process_index=world.shown, local_process_index=world.shown_local_rank)


def refuse_sharding(setting: Callable[[str], object]) -> None:
    """Before Accelerate acts on it. `setting` gives the script's, by its name."""
    for what, names in _SHARDING.items():
        if any(map(setting, names)) or parse_flag_from_env(f"ACCELERATE_USE_{what.upper()}"):
            raise refuse(what.replace("_LM", "-LM"), "; each worker must hold the whole model")


def adapt(accelerator: accelerate.Accelerator) -> None:
    world = the_world()
    if accelerator.distributed_type == DistributedType.XLA:
        raise refuse("XLA")
    if accelerator.num_processes != world.size:
        raise refuse(
            f"{world.size} workers of which Accelerate sees {accelerator.num_processes}",
            "; to train on the CPU, say so with cpu=True or use_cpu=True",
        )
    if accelerator.use_stateful_dataloader:
        raise refuse("use_stateful_dataloader", "; resume with skip_first_batches")
    wrap(accelerator, "prepare_model", _without_ddp)
    wrap(accelerator, "prepare_data_loader", _with_whole_dataset)


def _without_ddp(
    prepare: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    return prepare(model, device_placement, evaluation_mode=True)


def _with_whole_dataset(prepare: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate keeps only this rank's shard of some streams."""
    with the_world().as_current_rank():
        prepared = prepare(loader, *args, **kwargs)
    vars(prepared).setdefault("whole_dataset", loader.dataset)
    return prepared
