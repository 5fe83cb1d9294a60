"""torchtitan's own Trainer on the recipe of examples/torch/titan_on_cpu.py, whose flags it takes.

With --seed-only it saves its first weights. `--distance A B` compares the weights in two folders.
"""

import sys
import tempfile

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def weights_in(folder):
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(folder, file.name)
        return torch.cat([each.flatten() for _, each in sorted(torch.load(file.name).items())])


def train():
    import titan_on_cpu

    parser = titan_on_cpu.parser()
    parser.add_argument("--seed-only", action="store_true")
    args = parser.parse_args()
    titan_on_cpu.use_cpu()
    with tempfile.TemporaryDirectory() as assets:
        titan_on_cpu.save_tokenizer(assets)
        trainer = titan_on_cpu.recipe(args, assets).build()
        try:
            trainer.engine.save_checkpoint(last_step=True) if args.seed_only else trainer.train()
        finally:
            trainer.close()
    torch.distributed.destroy_process_group()


if sys.argv[1] == "--distance":
    print((weights_in(sys.argv[2]) - weights_in(sys.argv[3])).norm().item())
else:
    train()
