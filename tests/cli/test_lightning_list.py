"""Imports a skip_batches.json that Lightning itself wrote."""

import pytest
from cli_support import json_of, spikeguard


@pytest.mark.filterwarnings("ignore")
def test_the_imported_batches_are_the_updates_that_lightning_flagged():
    import lightning
    import torch
    from lightning.fabric.utilities.spike import TrainingSpikeException
    from lightning.pytorch.callbacks import SpikeDetection

    updates = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            updates.append(self.global_step)
            spike = (self.current_epoch, batch_idx) == (2, 4)
            return 0 * self.weight + (1000.0 if spike else 1.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=4,
        callbacks=[SpikeDetection()],
        barebones=True,
    )
    with pytest.raises(TrainingSpikeException):
        trainer.fit(Model(), torch.utils.data.DataLoader(range(10)))

    flags = "--from-lightning skip_batches.json --epoch 2 --accumulate 4 --epoch-length 10"
    spikeguard("exclude", "run", *flags.split())
    assert json_of("inspect", "run")["batches"] == updates[-2:] == [6, 7]
