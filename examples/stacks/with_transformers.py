"""The Trainer of Transformers: `torchrun --nproc-per-node 2 FILE`."""

import torch
from regression import new_loader, new_model, report
from transformers import Trainer, TrainingArguments

from spikeguard.transformers import guarded  # guard


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = new_model()

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.mse_loss(self.model(inputs), labels)}


module = Regression()
trainer = guarded(Trainer)(  # guard, in place of: trainer = Trainer(
    module,
    TrainingArguments(
        "run",
        per_device_train_batch_size=32,
        num_train_epochs=1,
        learning_rate=0.01,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"inputs": x, "labels": y} for x, y in iter(new_loader().dataset)],
    guard={"recover": True},  # guard
)
trainer.train()
report(module.model)
