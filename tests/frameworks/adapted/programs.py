"""A script for each framework. Each returns its weights, and writes its logs to `log.jsonl`."""

import collections
import contextlib
import csv
import dataclasses
import json
import os

import accelerate
import lightning
import torch
import torchmetrics
import transformers
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2LMHeadModel
from transformers.trainer_utils import get_last_checkpoint

with contextlib.suppress(ModuleNotFoundError):  # The check on a GPU needs neither.
    import datasets
    import peft
with contextlib.suppress(ModuleNotFoundError):
    import gcsfs  # noqa: F401  Lightning would import it in each fork.

transformers.logging.disable_progress_bar()


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the check on a GPU changes."""

    gpu: bool = False
    half: bool = False  # In float16, with a GradScaler.
    large: bool = False  # Its gradients fill several buckets.


PLAIN = Setup()


def write(folder, **values):
    with open(folder / "log.jsonl", "a") as file:
        print(json.dumps(values), file=file)


def weights_of(model):
    return {name: each.detach().cpu().clone() for name, each in model.state_dict().items()}


def _texts(count):
    """Of several lengths, so that the loss is weighted by tokens."""
    generator = torch.Generator().manual_seed(count)
    for index in range(count):
        tokens = (torch.randint(4, (12,), generator=generator).cumsum(0) % 32).tolist()
        kept = 4 + index % 8
        yield {"input_ids": tokens, "labels": tokens[:kept] + [-100] * (12 - kept)}


class Log(transformers.TrainerCallback):
    """It counts in a plain attribute, which a newcomer must get."""

    def __init__(self, folder, ends_at):
        self.folder, self.ends_at, self.steps = folder, ends_at, 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        control.should_training_stop |= self.steps == self.ends_at

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            kept = {k: v for k, v in logs.items() if not k.endswith(("runtime", "second", "time"))}
            write(self.folder, step=state.global_step, counted=self.steps, **kept)


def _accuracy(evaluated):
    labels = evaluated.label_ids[:, 1:]
    return {"accuracy": (evaluated.predictions[:, :-1] == labels)[labels != -100].mean()}


class Counting(transformers.Trainer):
    """A user's subclass, which gathers in its loss and keeps the results, as TRL's do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens, self.seen = 0, collections.defaultdict(list)

    def compute_loss(self, model, inputs, *args, **kwargs):
        own = (inputs["labels"] >= 0).sum()
        self.tokens += (count := self.accelerator.gather_for_metrics(own).sum().item())
        self.seen["own"].append(own.item())
        result = super().compute_loss(model, inputs, *args, **kwargs)
        return result * (count / 20) if model.training else result

    def log(self, logs, *args):
        super().log(logs | {"tokens": self.tokens}, *args)


def trainer(
    folder,
    on_muster,
    data="list",
    lora=False,
    stops=False,
    subclass=False,
    ends_at=0,
    evaluates_first=False,
    setup=PLAIN,
    **settings,
):
    Trainer = Counting if subclass else transformers.Trainer  # noqa: N806
    if on_muster:
        import muster.transformers

        bases = (muster.transformers.Trainer, *[Counting] * subclass)
        Trainer = type("Trainer", bases, {})  # noqa: N806
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    sizes |= {"n_embd": 768, "n_head": 12} if setup.large else {}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    if lora:
        options = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(model, options)
    rows = list(_texts(48 if data == "shards" else 53))
    if data != "list":
        rows = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)
        rows = rows.shuffle(seed=1, buffer_size=8) if data == "shuffled stream" else rows
    settings = (
        dict(  # noqa: C408
            max_steps=12,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=1e-2,
            warmup_steps=2,
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=4,
            save_total_limit=2,
            load_best_model_at_end=True,
            include_num_input_tokens_seen="all",
            use_cpu=not setup.gpu,
            fp16=setup.half,
            ddp_backend="gloo" if setup.gpu and not on_muster else None,
            disable_tqdm=True,
        )
        | settings
    )
    each = [Log(folder, ends_at), transformers.EarlyStoppingCallback(2, 9.0 if stops else 0.0)]
    one = Trainer(
        model,
        transformers.TrainingArguments(folder, **settings),
        train_dataset=rows,
        eval_dataset=list(_texts(11)),
        callbacks=each,
        compute_metrics=_accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )
    if evaluates_first:
        one.evaluate(metric_key_prefix="first")
    one.train(resume_from_checkpoint=get_last_checkpoint(folder))
    one.evaluate(metric_key_prefix="final")
    one.save_model()
    return weights_of(model)


def images(count):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 6, generator=generator)
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:]).argmax(1))


def _classifier(large=False):
    width = 1536 if large else 16
    layers = [nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)]
    for _ in range(3 * large):
        layers += [nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 3))


class Noisy(torch.utils.data.Dataset):
    """Draws from the global generator, as an augmentation does."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        inputs, label = self.dataset[index]
        return inputs + 0.1 * torch.randn(6), label


class Divided(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return (self.dataset[i] for i in range(rank, len(self.dataset) // size * size, size))


class Classifier(lightning.LightningModule):
    def __init__(self, contrastive=False, large=False):
        super().__init__()
        self.net, self.contrastive = _classifier(large), contrastive
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)
        self.outputs = []

    def training_step(self, batch, _):
        logits = self.net(batch[0])
        loss = functional.cross_entropy(logits, batch[1])
        if self.contrastive:
            loss = (
                loss + (logits @ self.all_gather(logits.detach()).flatten(0, 1).T).square().mean()
            )
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("own_loss", loss, on_step=True, on_epoch=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        logits = self.net(batch[0])
        self.area.update(logits, batch[1])
        self.outputs.append(logits.max())
        self.log("val_loss", functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("area", self.area)

    def on_validation_epoch_end(self):
        self.log("largest", self.all_gather(torch.stack(self.outputs)).mean())
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.log("epochs", float(self.current_epoch), sync_dist=True)
        if self.trainer.is_global_zero:
            assert self.trainer.callback_metrics["epochs"] == self.current_epoch

    def test_step(self, batch, _):
        self.log(
            "test_loss", functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True
        )

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Data(lightning.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def prepare_data(self):
        """Lightning puts a barrier after it."""

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Divided(images(60)), 4)
        if self.kind == "workers":
            return DataLoader(images(60), 4, shuffle=True, num_workers=1)
        return DataLoader(Noisy(images(60)), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(images(41), 8)

    test_dataloader = val_dataloader


def lightning_fit(
    folder, on_muster, data="noisy", contrastive=False, patience=9, setup=PLAIN, **settings
):
    if on_muster:
        import muster.lightning  # noqa: F401
    lightning.seed_everything(0)
    module = Classifier(contrastive, setup.large)
    best = callbacks.ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last=True)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, **settings}
    settings |= {"precision": "16-mixed"} if setup.half else {}
    size = int(os.environ["WORLD_SIZE"])
    one = lightning.Trainer(
        accelerator="cuda" if setup.gpu else "cpu",
        devices=1 if setup.gpu else size,
        num_nodes=size if setup.gpu and not on_muster else 1,
        strategy="muster" if on_muster else DDPStrategy(process_group_backend="gloo"),
        logger=loggers.CSVLogger(folder),
        log_every_n_steps=1,
        enable_model_summary=False,
        callbacks=[best, callbacks.EarlyStopping("val_loss", min_delta=9.0, patience=patience)],
        **settings,
    )
    last = folder / "last.ckpt"
    one.fit(module, Data(data), ckpt_path=last if last.exists() else None)
    weights = weights_of(module)
    one.test(module, Data(data), ckpt_path="best", verbose=False)
    return weights


def accelerate_loop(
    folder,
    on_muster,
    epochs=3,
    counts_labels=False,
    data="noisy",
    split=False,
    dispatch=None,
    logs_own_loss=False,
    logs_each_batch=False,
    evaluates_at=(),
    breaks_at=None,
    setup=PLAIN,
):
    if on_muster:
        from muster.accelerate import Accelerator
    else:
        Accelerator = accelerate.Accelerator  # noqa: N806
    loading = accelerate.DataLoaderConfiguration(split_batches=split, dispatch_batches=dispatch)
    gloo = accelerate.InitProcessGroupKwargs(backend="gloo")
    accelerator = Accelerator(
        cpu=not setup.gpu,
        mixed_precision="fp16" if setup.half else None,
        gradient_accumulation_steps=2,
        dataloader_config=loading,
        kwargs_handlers=[gloo] if setup.gpu and not on_muster else None,
    )
    accelerate.utils.set_seed(0)
    model = _classifier(setup.large)
    accelerate.utils.set_seed(0, device_specific=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.98**step)
    samples = Noisy(images(60)) if data == "noisy" else images(60)
    loaders = DataLoader(samples, 4, shuffle=True), DataLoader(images(41), 8)
    model, optimizer, schedule, train, held_out = accelerator.prepare(
        model, optimizer, schedule, *loaders
    )

    def evaluate():
        model.eval()
        with torch.no_grad():
            rows = [accelerator.gather_for_metrics((model(x)[:, 0], y)) for x, y in held_out]
        scores, labels = map(torch.cat, zip(*rows, strict=True))
        assert evaluates_at or labels.tolist() == images(41).tensors[1].tolist()
        return (scores.cpu() * torch.arange(41)).mean().item()

    first = len(list(folder.glob("epoch-*/random_states_0.pkl")))
    if first:
        accelerator.load_state(folder / f"epoch-{first - 1}")
    steps, best = first * -(-len(train) // 2), -1e9
    for epoch in accelerator.epochs(first, epochs) if on_muster else range(first, epochs):
        model.train()
        total = 0
        for index, (inputs, labels) in (accelerator.enumerate if on_muster else enumerate)(train):
            with accelerator.accumulate(model):
                loss = functional.cross_entropy(model(inputs), labels)
                if counts_labels:
                    loss = loss * accelerator.gather(labels).sum() / 10
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            total += len(labels) // 4
            if index in evaluates_at:
                accelerator.print(json.dumps({"index": index, "score": evaluate()}))
                model.train()
                accelerator.save_state(folder / f"within-{steps}")
            if logs_each_batch:
                mean = accelerator.gather(loss.detach()).mean().item()
                accelerator.print(json.dumps({"epoch": epoch, "index": index, "mean": mean}))
            if accelerator.sync_gradients:
                steps += 1
                own = {"loss": loss.item()} if logs_own_loss else {}
                accelerator.print(
                    json.dumps({"step": steps, "index": index, "batches": total} | own)
                )
            if index == breaks_at:
                break
        best = max(best, score := evaluate())
        accelerator.print(json.dumps({"epoch": epoch, "score": score, "best": best}))
        accelerator.save_state(folder / f"epoch-{epoch}")
    accelerator.print(json.dumps({"final": evaluate(), "steps": steps}))
    return weights_of(accelerator.unwrap_model(model))


def logs_of(outcome):
    """All that a job has logged. A line may come twice, if its writer died just after it."""
    lines = [each for each in outcome.output.splitlines() if each.startswith('{"')]
    if (path := outcome.folder / "log.jsonl").exists():
        lines += path.read_text().splitlines()
    rows = list(map(json.loads, lines))
    for path in sorted(outcome.folder.rglob("metrics.csv")):
        with open(path, newline="") as file:
            rows += [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    return rows
