"""TRL's SFTTrainer with a LoRA adapter: `torchrun --nproc-per-node 2 FILE MODEL`."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from spikeguard.transformers import guarded  # guard

set_seed(0)
sums = [f"{one} and {other} make {one + other}." for one in range(20) for other in range(20)]
trainer = guarded(SFTTrainer)(  # guard, in place of: trainer = SFTTrainer(
    sys.argv[1],
    SFTConfig("run", num_train_epochs=1, learning_rate=1e-3, use_cpu=not torch.cuda.is_available()),
    train_dataset=Dataset.from_dict({"text": sums}),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    guard={"recover": True},  # guard
)
print(f"final loss {trainer.train().training_loss:.6f}")
