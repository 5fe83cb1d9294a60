"""The frameworks' own features keep their meaning through a death."""

import functools

import datasets
import pytest
import torch
import transformers

import jobs
from compare import assert_same, calm, check
from jobs import Kill
from programs import accelerate_loop, lightning_fit, trainer

FEATURES = {
    "a stream": (trainer, {"data": "stream"}),
    "a shuffled stream, with LoRA": (trainer, {"data": "shuffled stream", "lora": True}),
    "a stream of shards": (
        trainer,
        {"data": "shards", "accelerator_config": {"dispatch_batches": False}},
    ),
    "a subclass that gathers": (trainer, {"subclass": True}),
    "the Trainer's early stopping": (trainer, {"stops": True, "max_steps": 40}),
    "epochs, with AdamW in bfloat16": (
        trainer,
        {"max_steps": -1, "num_train_epochs": 2, "optim": "adamw_torch", "bf16": True}
        | {"eval_strategy": "epoch", "save_strategy": "epoch"},
    ),
    "batches by length": (trainer, {"train_sampling_strategy": "group_by_length"}),
    "the Trainer's loader workers": (trainer, {"dataloader_num_workers": 1}),
    "smoothed labels": (trainer, {"label_smoothing_factor": 0.1}),
    "Lightning's early stopping": (lightning_fit, {"patience": 2, "max_epochs": 20}),
    "a loss that gathers": (lightning_fit, {"contrastive": True}),
    "a stream that divides itself": (lightning_fit, {"data": "stream"}),
    "a loader's workers": (lightning_fit, {"data": "workers"}),
    "validation within epochs": (
        lightning_fit,
        {"val_check_interval": 4, "precision": "bf16-mixed", "limit_train_batches": 6},
    ),
    "validation within a step": (
        lightning_fit,
        {"val_check_interval": 2, "accumulate_grad_batches": 5, "contrastive": True},
    ),
    "early stopping within a step": (lightning_fit, {"val_check_interval": 3, "patience": 5}),
    "a gather before the backward pass": (accelerate_loop, {"counts_labels": True}),
    "a log of rank 0's own loss": (accelerate_loop, {"logs_own_loss": True}),
    "a log for each micro-batch": (accelerate_loop, {"logs_each_batch": True}),
    "evaluations within and after steps": (accelerate_loop, {"evaluates_at": [2, 5]}),
    "batches that are split": (accelerate_loop, {"split": True}),
    "batches that rank 0 sends": (accelerate_loop, {"dispatch": True, "data": "plain"}),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(("rank", "replace"), [(0, "at once"), (1, "never")])
def test_through_a_death(feature, rank, replace, tmp_path):
    program, settings = FEATURES[feature]
    kill = Kill(rank, 6, "before the end of a step's")
    check(program, tmp_path, 2, [kill], replace, **settings)


def test_an_evaluation_before_the_training_leaves_the_ranks_in_step(tmp_path):
    """On Gloo they would part, as Accelerate then takes the model for one that has DDP."""
    settings = {"evaluates_first": True, "load_best_model_at_end": False}
    settings["metric_for_best_model"] = "loss"
    kill = Kill(1, 6, "before the end of a step's")
    outcome = jobs.run(functools.partial(trainer, **settings), tmp_path, 2, kills=[kill])
    assert set(outcome.results) == {0, 1}
    assert_same(outcome, calm(trainer, 2, on_muster=True, **settings))


def _count_reads(folder, on_muster, kind):
    from muster.transformers import Trainer

    read = []

    def sample(index):
        read.append(index)
        return {"input_ids": [index % 32] * 4, "labels": [index % 32] * 4}

    class Indexed(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return sample(index)

    stream = datasets.Dataset.from_dict({"index": range(200)}).to_iterable_dataset()
    rows = Indexed() if kind == "indexed" else stream.map(lambda row: sample(row["index"]))
    arguments = transformers.TrainingArguments(
        folder, max_steps=20, per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True
    )
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
    Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
    return len(read)


@pytest.mark.parametrize(("kind", "for_each_step"), [("indexed", 4), ("stream", 8)])
def test_a_replacement_loads_none_of_the_samples_that_it_skips(kind, for_each_step, tmp_path):
    program = functools.partial(_count_reads, kind=kind)
    outcome = jobs.run(program, tmp_path, 2, kills=[Kill(1, 15, "before the end of a step's")])
    assert outcome.results[1] == (5 + 1) * for_each_step  # The loader reads one ahead.


class _Branching(torch.nn.Module):
    """It has several buckets, and a layer that only some samples use."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(1536, 1536) for _ in range(4))

    def forward(self, input_ids, labels):
        for index, layer in enumerate(self.layers):
            if index != 2 or labels[0] % 2:
                input_ids = layer(input_ids).tanh()
        return {"loss": input_ids.square().mean()}


def _counts_tokens_after_uneven_backward_passes(folder, on_muster):
    trainer_class = transformers.Trainer
    if on_muster:
        from muster.transformers import Trainer as trainer_class  # noqa: N813
    torch.manual_seed(0)
    model = _Branching()
    rows = [{"input_ids": torch.randn(1536), "labels": index} for index in range(12)]
    settings = {"max_steps": 5, "per_device_train_batch_size": 1, "optim": "sgd", "use_cpu": True}
    settings |= {"save_strategy": "no", "include_num_input_tokens_seen": "all"}
    arguments = transformers.TrainingArguments(folder, learning_rate=1.0, **settings)
    trainer_class(model, arguments, train_dataset=rows).train()
    return model.state_dict()


def test_a_gather_waits_for_the_reductions_that_the_backward_pass_has_begun(tmp_path):
    program = _counts_tokens_after_uneven_backward_passes
    outcome = jobs.run(program, tmp_path, 2)
    assert "out of step" not in outcome.output
    torch.testing.assert_close(outcome.results[1], calm(program, 2).results[0])
