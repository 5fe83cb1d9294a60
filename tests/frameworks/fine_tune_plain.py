"""examples/torch/fine_tune.py as one process with no Muster. It saves in "plain"."""

import itertools
import math
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2] / "examples/torch"))
import fine_tune

args = fine_tune.parse_arguments()
model, optimizer, scheduler = fine_tune.load_model(args)
train, valid = (fine_tune.load_text(files, args) for files in (args.train, args.valid))


def loss_of(batch):
    return model(batch["ids"], labels=batch["ids"]).loss


def steps():
    while True:
        epoch = iter(train)
        while batches := list(itertools.islice(epoch, 4)):
            yield batches


best, misses = math.inf, 0
for number, batches in enumerate(steps()):
    if number % args.eval_every == 0:
        with torch.no_grad():
            loss = torch.stack([loss_of(batch) for batch in valid]).mean().item()
        print(f"step {number}: validation loss {loss:.5f}")
        best, misses = min(best, loss), 0 if loss < best else misses + 1
        if misses == 0:
            model.save_pretrained("plain/best")
        if misses == 2:
            break
    optimizer.zero_grad()
    for batch in batches:
        (loss_of(batch) / len(batches)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
model.save_pretrained("plain/last")
