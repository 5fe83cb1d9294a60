"""Fine-tunes a pretrained language model on streamed text. docs/fine-tuning.md explains it.

muster run -n 2 --drill kill -- python examples/torch/fine_tune.py train.txt valid.txt
"""

import argparse
import math
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import muster.torch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a text file, or a pattern for several")
    parser.add_argument("valid", help="the text to evaluate on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=300, help="the most steps to take")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=2, help="samples in a micro-batch")
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--eval-every", type=int, default=20)
    return parser.parse_args()


def load_text(files: str, args: argparse.Namespace) -> DataLoader[Any]:
    tokenizer, length = AutoTokenizer.from_pretrained(args.model), args.length

    def pack(lines: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = tokenizer("\n".join(lines["text"]), verbose=False)["input_ids"]
        return {"ids": [ids[end - length : end] for end in range(length, len(ids) + 1, length)]}

    text = datasets.load_dataset("text", data_files=files, split="train", streaming=True)
    samples = text.map(pack, batched=True, remove_columns=["text"]).with_format("torch")
    return DataLoader(samples, args.batch_size)


def load_model(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)
    model.eval()  # No dropout, so that a run can be compared with a plain one.
    optimizer = torch.optim.AdamW(model.parameters(), args.rate)
    return model, optimizer, get_linear_schedule_with_warmup(optimizer, 3, args.steps)


class Best:
    loss, step = math.inf, 0

    def state_dict(self) -> dict[str, float]:
        return {"loss": self.loss, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss, self.step = state["loss"], state["step"]


def main() -> None:
    args = parse_arguments()
    model, optimizer, scheduler = load_model(args)
    best = Best()
    replica = muster.torch.Replica(model, optimizer, scheduler, best)
    train = muster.torch.Stream(load_text(args.train, args), micro_batches=4)
    valid = load_text(args.valid, args)

    def loss_of(batch: dict[str, torch.Tensor]) -> Any:
        return model(batch["ids"], labels=batch["ids"]).loss

    for step in replica.steps(args.steps + 1):  # The last one only evaluates.
        if step.number % args.eval_every == 0 or step.number == args.steps:
            loss = torch.stack(step.evaluate(loss_of, valid)).mean().item()
            step.once(print, f"step {step.number}: validation loss {loss:.5f}", flush=True)
            if loss < best.loss:
                best.loss, best.step = loss, step.number
                step.once(model.save_pretrained, "tuned/best")
            if step.number in (args.steps, best.step + 2 * args.eval_every):
                break
        for batch in step.batches(train):
            loss_of(batch).backward()
        if step.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

    if replica.rank == 0:
        model.save_pretrained("tuned/last")


if __name__ == "__main__":
    main()
