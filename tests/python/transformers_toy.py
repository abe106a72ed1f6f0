"""A tiny random GPT-2 in the Trainer of Transformers."""

import math

import torch
from toy import LENIENT, frozen
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from spikeguard.transformers import GuardMixin


class Faulty(Trainer):
    """`faults` maps a batch index to a factor on its loss, or to "nan-grad"."""

    def __init__(self, *args, faults=(), **kwargs):
        super().__init__(*args, **kwargs)
        self.faults, self.trained = dict(faults), set()

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.trained.add(self.state.global_step)
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        fault = self.faults.get(self.state.global_step, 1)
        return loss + (loss * 0).sqrt() if fault == "nan-grad" else loss * fault

    def frozen(self):
        return frozen(self.model, self.optimizer, self.lr_scheduler)


class Guarded(GuardMixin, Faulty):
    pass


class Spoiler(TrainerCallback):
    """Makes one of Adam's second moments infinite after a step, which no loss shows."""

    def __init__(self, step, rank=0):
        self.place = step, rank

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if (state.global_step, args.process_index) == self.place:
            optimizer.state[model.transformer.ln_f.bias]["exp_avg_sq"].fill_(math.inf)


def new_examples():
    """60 of them, with from 1 to 7 labels each."""
    tokens = torch.randint(16, (60, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(8) <= torch.arange(60)[:, None] % 7, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def new_trainer(folder, guard=None, faults=(), examples=None, **arguments):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    parts = {
        "model": model,
        "args": TrainingArguments(str(folder), **defaults | arguments),
        "train_dataset": examples or new_examples(),
        "faults": faults,
    }
    return Faulty(**parts) if guard is None else Guarded(**parts, guard=LENIENT | guard)


def train(*args, resume=None, **kwargs):
    trainer = new_trainer(*args, **kwargs)
    trainer.train(resume and str(resume))
    return trainer


# With 8 batches in an epoch, the last of one micro-batch.
FAULTS = {7: math.nan, 13: 100, 16: "nan-grad"}
