"""Trains a CNN with BatchNorm and Adam on Fashion-MNIST, and goes on while workers are killed.

muster run -n 3 --drill kill -- python cnn.py --steps 3000
"""

import torch
from torch.utils.data import DataLoader

import common
import muster.torch


def main() -> None:
    args = common.parser(__doc__).parse_args()
    data = common.fashion_mnist("train")
    model = common.cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    replica = muster.torch.Replica(model, optimizer, scheduler, checkpoint_dir=args.checkpoint_dir)
    loader = DataLoader(data, batch_sampler=muster.torch.Sampler(data, 32, micro_batches=4))
    for step in replica.steps(args.steps):
        for images, labels in step.batches(loader):
            common.loss_of(model, images, labels).backward()
        if step.commit():
            optimizer.step()
            scheduler.step()
    common.report(model)


if __name__ == "__main__":
    common.run(main)
