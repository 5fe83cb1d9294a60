"""Trains a small GPT-2 of Hugging Face's on the bytes of a text, by default Python's own manual.

With --exact the weights are the same whichever workers are killed:

muster run -n 3 --drill kill -- python language_model.py --steps 1000 --exact
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import common
import muster.torch

CONTEXT = 64


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--exact", action="store_true")
    args = parser.parse_args()
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(text) < CONTEXT:
        parser.error(f"the text needs at least {CONTEXT} bytes")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, CONTEXT, CONTEXT)

    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=args.steps)
    replica = muster.torch.Replica(
        model, optimizer, scheduler, exact=args.exact, checkpoint_dir=args.checkpoint_dir
    )
    loader = DataLoader(data, batch_sampler=muster.torch.Sampler(data, 2, micro_batches=4))
    for step in replica.steps(args.steps):
        for tokens in step.batches(loader):
            model(tokens, labels=tokens).loss.backward()
        if step.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

    with torch.no_grad():
        loss = model.eval()(data[:64], labels=data[:64]).loss
    print(f"digest {common.digest(model)}, loss {loss:.3f}")


if __name__ == "__main__":
    common.run(main)
