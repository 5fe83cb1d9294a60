"""Trains the CNN with streaming DiLoCo: every ten steps, the workers average half of the model.

muster run -n 3 --drill kill -- python diloco.py --steps 3000
"""

import functools

import torch
from torch.utils.data import DataLoader

import common
import muster.torch


def main() -> None:
    args = common.parser(__doc__).parse_args()
    data = common.fashion_mnist("train")
    model = common.cnn()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    replica = muster.torch.DiLoCo(
        model,
        functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True),
        sync_every=20,
        scheduler=scheduler,
        fragments=[model[:2], model[2:]],
        delay=2,
        checkpoint_dir=args.checkpoint_dir,
    )
    loader = DataLoader(data, batch_sampler=muster.torch.Sampler(data, 32, micro_batches=3))
    for step in replica.steps(args.steps):
        for images, labels in step.batches(loader):
            common.loss_of(model, images, labels).backward()
        optimizer.step()
        scheduler.step()
    common.report(model)


if __name__ == "__main__":
    common.run(main)
