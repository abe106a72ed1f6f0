"""The toy regression as a LightningModule."""

import math

import lightning
import torch
from lightning.pytorch.callbacks import Callback, Checkpoint, ModelCheckpoint
from torch.utils.data import DataLoader
from toy import frozen, loss_of, new_data, new_model


class Module(lightning.LightningModule):
    """`faults` maps (epoch, batch_idx) to a kind of fault."""

    def __init__(self, faults=(), optimizer=torch.optim.AdamW):
        super().__init__()
        self.net, self.faults, self.new_optimizer = new_model(), dict(faults), optimizer
        self.samples = {}

    def training_step(self, batch, batch_idx):
        place = self.current_epoch, batch_idx
        self.samples[place] = batch[0].tolist()
        loss = loss_of(self.net, batch, self.faults.get(place))
        return {"loss": loss, "accuracy": 0.1 if self.faults.get(place) == "accuracy" else 0.9}

    def configure_optimizers(self):
        self.optimizer = self.new_optimizer(self.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def state(self):
        return frozen(self.net, self.optimizer, self.scheduler)


class Spoiler(Callback):
    """Makes a running variance NaN after a step, which no loss in training shows."""

    def __init__(self, step, rank=0):
        self.place = step, rank

    def on_train_batch_end(self, trainer, module, *_):
        if (trainer.global_step, trainer.global_rank) == self.place:
            module.net[1].running_var.fill_(math.nan)


def new_trainer(folder, *callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    return lightning.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), **defaults | options
    )


def fit(folder, *callbacks, module=None, faults=(), ckpt_path=None, loader=None, **options):
    module = module or Module(faults)
    trainer = new_trainer(folder, *callbacks, **options)
    torch.manual_seed(100 + trainer.global_rank)
    if loader is None:
        loader = DataLoader(new_data(), batch_size=8, shuffle=True)
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return module


def saving(folder, **when):
    return ModelCheckpoint(folder, filename="{step}", save_top_k=-1, **when)


def check_fabric_case(fabric, detection, exception, folder, value, finite_only, spike_rank):
    """Losses 1/1 ... 1/9, of which one rank's fifth is `value`."""
    callback = detection(exclude_batches_path=folder, finite_only=finite_only)
    fabric._callbacks, raised = [callback], []
    for index in range(9):
        loss = value if (index, fabric.global_rank) == (4, spike_rank) else 1 / (index + 1)
        try:
            fabric.call(
                "on_train_batch_end",
                fabric=fabric,
                loss=torch.tensor(loss),
                batch=None,
                batch_idx=index,
            )
        except exception:
            raised.append(index)
    should_raise = finite_only or value > 0
    assert raised == ([4] if should_raise else []), (value, finite_only, spike_rank)
    if should_raise and fabric.global_rank == 0:
        assert (folder / "skip_batches.json").read_text() == "[\n    3,\n    4\n]"
