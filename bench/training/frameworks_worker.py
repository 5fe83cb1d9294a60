"""One language model under each framework, which saves every 50 steps and resumes from that."""

import argparse
import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

SAVE_EVERY = 50
BATCH = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=["trainer", "lightning", "accelerate"])
parser.add_argument("--folder", type=Path, required=True)
parser.add_argument("--model", metavar="WIDTH,LAYERS,TOKENS", required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--kill-at", type=int, help="the step in which rank 1 dies")
args = parser.parse_args()
ON_MUSTER = "MUSTER_RANK" in os.environ
SAVED = args.folder / "saved"


def note(step: int, is_main: bool) -> None:
    """After each update."""
    if is_main:
        with (args.folder / "steps").open("a") as file:
            print(json.dumps([step, time.monotonic()]), file=file)
    marker = args.folder / "killed"
    if step == args.kill_at and os.environ["RANK"] == "1" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def with_trainer(model: Any, rows: list[Any]) -> None:
    kind = transformers.Trainer
    if ON_MUSTER:
        from muster.transformers import Trainer as kind  # noqa: N813

    def on_step_end(_: Any, __: Any, state: Any, *rest: Any, **more: Any) -> None:
        note(state.global_step, state.is_world_process_zero)

    callback = type("Steps", (transformers.TrainerCallback,), {"on_step_end": on_step_end})
    settings = transformers.TrainingArguments(
        SAVED,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        save_steps=SAVE_EVERY,
        ddp_find_unused_parameters=False,
        optim="adamw_torch_fused",
        use_cpu=True,
        disable_tqdm=True,
    )
    last = transformers.trainer_utils.get_last_checkpoint(SAVED) if SAVED.exists() else None
    kind(model, settings, train_dataset=rows, callbacks=[callback]).train(last)


def with_lightning(model: Any, rows: list[Any]) -> None:
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    if ON_MUSTER:
        import muster.lightning  # noqa: F401

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any, _: int) -> Any:
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            note(self.global_step, self.trainer.is_global_zero)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), fused=True)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        SAVED, "last", every_n_train_steps=SAVE_EVERY, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="muster" if ON_MUSTER else DDPStrategy(gradient_as_bucket_view=True),
        max_steps=args.steps,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saving],
    )
    last = SAVED / "last.ckpt"
    loader = DataLoader(rows, BATCH, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path=last if last.exists() else None)


def with_accelerate(model: Any, rows: list[Any]) -> None:
    from accelerate import DistributedDataParallelKwargs

    if ON_MUSTER:
        from muster.accelerate import Accelerator
    else:
        from accelerate import Accelerator  # type: ignore[no-redef]

    views = [] if ON_MUSTER else [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    accelerator = Accelerator(cpu=True, kwargs_handlers=views)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(rows, BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = max((int(each.name) for each in SAVED.glob("*")), default=0)
    if step:
        accelerator.load_state(SAVED / str(step))
    for _ in accelerator.epochs(1) if ON_MUSTER else range(1):
        for batch in accelerator.skip_first_batches(loader, step):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                note(step, accelerator.is_main_process)
                if step % SAVE_EVERY == 0:
                    accelerator.save_state(SAVED / str(step))


def main() -> None:
    if not ON_MUSTER:
        store, rank, size = next(dist.rendezvous("env://"))
        # Without the prefix, restarted workers dial the addresses of dead ones.
        own = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
    width, layers, tokens = map(int, args.model.split(","))
    torch.manual_seed(0)
    sizes = {"n_embd": width, "n_layer": layers, "n_positions": tokens, "n_head": width // 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, **sizes))
    count = args.steps * BATCH * int(os.environ["WORLD_SIZE"])
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(256, (count, tokens))]
    run: Callable[[Any, list[Any]], None] = globals()[f"with_{args.framework}"]
    run(model, rows)


main()
