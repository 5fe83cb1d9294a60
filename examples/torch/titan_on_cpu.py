"""torchtitan's debug model on the CPU, with FSDP2 and tensor parallelism in each replica.

muster run -n 4 --ranks-per-replica 2 --drill kill -- python titan_on_cpu.py TEXT_FILE --steps 200

torchtitan is written for accelerators, so this stands in for their memory statistics and their
attention kernel. On GPUs, use titan.py alone.
"""

import argparse
import os
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

import tokenizers
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_mask
from torchtitan.tools import utils


def use_cpu() -> None:
    """Before torchtitan's other modules are imported, as they copy the first two names."""
    utils.device_type = "cpu"
    utils.device_module = mock.Mock(
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**40),
        memory_stats=lambda _: {},
        current_device=lambda: 0,
    )
    utils.get_local_device = lambda: torch.device("cpu")
    torch.compiler.set_stance("force_eager")
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(module: FSDPModule, factor: float) -> None:
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_for_gloo
    from torchtitan.models.common.attention import FlexInnerAttention

    FlexInnerAttention._compiled_flex_attn = attend


def attend(
    q: Any, k: Any, v: Any, *, block_mask: Any, scale: Any, enable_gqa: bool, **_: Any
) -> Any:
    """FlexAttention has no backward pass on the CPU."""
    mask = create_mask(block_mask.mask_mod, 1, 1, q.shape[2], k.shape[2], device="cpu")
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


def save_tokenizer(folder: str) -> None:
    """It has a token for each byte. The debug model's own is not in torchtitan's package."""
    names = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.add_special_tokens(names[:2])
    tokenizer.save(f"{folder}/tokenizer.json")
    with open(f"{folder}/tokenizer_config.json", "w") as file:
        file.write('{"bos_token": "<s>", "eos_token": "</s>"}')


def recipe(args: argparse.Namespace, assets: str) -> Any:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    parallelism = ParallelismConfig(tensor_parallel_degree=args.tensor_parallel)
    config = llama3_debugmodel(seq_len=32, parallelism=parallelism, attn_backend="flex")
    config.hf_assets_path, config.dump_folder = assets, args.output_dir
    source = config.dataloader.dataset.dataset.source
    source.path, source.load_dataset_kwargs = "text", {"data_files": args.text}
    config.training.steps = args.steps
    config.training.num_tokens_per_microbatch_per_dp_rank = 64
    config.training.num_tokens_per_train_step = 256
    config.precision.param_dtype = "float32"
    config.checkpointer = CheckpointManager.Config(initial_load_path=args.initial_load_path)
    return config


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file with one document on each line")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=1, help="FSDP2 gets the other ranks")
    parser.add_argument("--output-dir", default="outputs", help="for the final weights")
    parser.add_argument("--initial-load-path", type=os.path.abspath, help="of the first weights")
    return parser


def main() -> None:
    args = parser().parse_args()
    use_cpu()
    import titan

    with tempfile.TemporaryDirectory() as assets:
        save_tokenizer(assets)
        titan.train(recipe(args, assets))


if __name__ == "__main__":
    main()
