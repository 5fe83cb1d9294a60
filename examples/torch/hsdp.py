"""FSDP2 shards a model within each replica, and Muster keeps the replicas equal.

muster run -n 4 --ranks-per-replica 2 --drill kill -- python hsdp.py --steps 1000 --exact
"""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import common
import muster.torch


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--exact", action="store_true")
    args = parser.parse_args()
    data = common.fashion_mnist("train")

    # `muster run` sets torchrun's variables for each replica, so this group has its ranks alone.
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 127), nn.ReLU(), nn.Linear(127, 10))
    fully_shard(model[1], mesh=mesh)
    fully_shard(model, mesh=mesh)

    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    replica = muster.torch.Replica(
        model, optimizer, exact=args.exact, checkpoint_dir=args.checkpoint_dir
    )
    loader = DataLoader(data, batch_sampler=muster.torch.Sampler(data, 32, micro_batches=2))
    for step in replica.steps(args.steps):
        for images, labels in step.batches(loader):
            common.loss_of(model, images, labels).backward()
        if step.commit():
            optimizer.step()
    common.report(model)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    common.run(main)
