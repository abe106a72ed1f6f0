"""The toy in Lightning's Trainer."""

from functools import partial
from importlib import import_module

import torch
from job import (
    ACCUMULATION,
    BATCHES_IN_EPOCH,
    ROWS,
    ending_of,
    loss_of,
    new_data,
    new_model,
    new_optimizer,
)
from own_loops import new_scaler
from torch.utils.data import DataLoader


def new_module(pl, job, is_manual):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.logged = new_model(), []

        def training_step(self, batch, batch_idx):
            index = self.current_epoch * BATCHES_IN_EPOCH + batch_idx // self.draws
            loss = job.spoil(loss_of(self.net, batch), index)
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def on_train_epoch_end(self):
            self.logged.append(self.trainer.callback_metrics.get("loss", torch.zeros(())).item())

        def configure_optimizers(self):
            optimizer, scheduler = new_optimizer(self.parameters(), job)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Manual(Module):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()

        def configure_optimizers(self):
            halves = [
                new_optimizer(each.parameters(), job) for each in (self.net[:3], self.net[3:])
            ]
            return tuple(map(list, zip(*halves, strict=True)))

    module = Manual() if is_manual else Module()
    module.automatic_optimization, module.draws = not is_manual, 1 if is_manual else ACCUMULATION
    return module


def lightning(job, package="lightning.pytorch", has_scaler=False, is_manual=False, averages=False):
    from spikeguard.lightning import GuardCallback

    pl = import_module(package)
    module = new_module(pl, job, is_manual)
    callbacks = [] if job.guard is None else [GuardCallback(**job.options)]
    if averages:
        average = torch.optim.swa_utils.get_ema_avg_fn(0.8)
        callbacks.append(pl.callbacks.WeightAveraging(avg_fn=average))
    if job.checkpoint_every:
        # Under manual optimization, Lightning counts each optimizer's step.
        every = job.checkpoint_every * (2 if is_manual else 1)
        callbacks.append(
            pl.callbacks.ModelCheckpoint(
                job.folder, "newest", every_n_train_steps=every, enable_version_counter=False
            )
        )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=job.epochs,
        accumulate_grad_batches=module.draws,
        gradient_clip_val=None if is_manual else 2.0,
        plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", new_scaler())] * has_scaler,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=bool(job.checkpoint_every),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(new_data(), ROWS * ACCUMULATION // module.draws, shuffle=True)
    trainer.fit(module, loader, ckpt_path=job.folder / "newest.ckpt" if job.resumes else None)
    return ending_of(module.net.parameters(), module.logged)


STACKS = {
    "lightning": lightning,
    "lightning_mixed": partial(lightning, has_scaler=True),
    "lightning_two_optimizers": partial(lightning, is_manual=True),
    "lightning_averaging": partial(lightning, averages=True),
    "pytorch_lightning": partial(lightning, package="pytorch_lightning"),
}
