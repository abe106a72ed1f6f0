"""Fine-tunes a pretrained language model through a batch of garbage and a NaN gradient.

python fine_tune.py               # distilgpt2, on the text of the licence
python fine_tune.py --no-guard    # the same faults, unguarded
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from spikeguard.transformers import GuardMixin

LENGTH, BATCH_SIZE = 32, 4
GARBAGE_BATCH, NAN_BATCH = 20, 30


class Faulty(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self.state.global_step if model.training else None
        if batch == GARBAGE_BATCH:
            garbage = torch.randint_like(inputs["input_ids"], vocabulary_size)
            inputs = {"input_ids": garbage, "labels": garbage}
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        # The slope of the root at 0 is infinite: a finite loss, with NaN in the backward pass.
        return loss + (loss * 0).sqrt() if batch == NAN_BATCH else loss


class Guarded(GuardMixin, Faulty):
    pass


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "LICENSE")
parser.add_argument("--out", default="run")
parser.add_argument("--no-guard", action="store_true")
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model)
vocabulary_size = model.config.vocab_size
text = " ".join(options.text.read_text(encoding="utf-8").split())
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH).clone()]

trainer = (Faulty if options.no_guard else Guarded)(
    model=model,
    args=TrainingArguments(
        options.out,
        max_steps=40,
        per_device_train_batch_size=BATCH_SIZE,
        save_strategy="no",
        disable_tqdm=True,
    ),
    train_dataset=[each for index, each in enumerate(examples) if index % 8],
    eval_dataset=examples[::8],
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
