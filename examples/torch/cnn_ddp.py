"""A plain DDP script, which ends when a worker dies. cnn.py is the same, and goes on.

torchrun --nproc-per-node 2 cnn_ddp.py --steps 1000
"""

import itertools

import torch
from torch.utils.data import DataLoader

import common


def main() -> None:
    args = common.parser(__doc__).parse_args()
    data = common.fashion_mnist("train")
    model = common.cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    loader = DataLoader(data, 32, sampler=torch.utils.data.DistributedSampler(data))
    for images, labels in itertools.islice(itertools.cycle(loader), args.steps):
        optimizer.zero_grad()
        common.loss_of(model, images, labels).backward()
        optimizer.step()
        scheduler.step()
    common.report(model)


if __name__ == "__main__":
    common.run(main)
