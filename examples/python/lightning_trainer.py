"""A Lightning run that meets a broken sample and finishes. A second run leaves its batch out."""

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from spikeguard.lightning import GuardCallback  # guard


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
inputs = torch.randn(6400, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=64)
inputs[4000] = float("nan")

trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    callbacks=[GuardCallback(directory="run", recover=True)],  # guard
)
trainer.fit(Regression(), loader)
