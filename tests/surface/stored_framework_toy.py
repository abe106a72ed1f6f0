"""The toy in the trainers of Lightning and Transformers. As a script, it writes their fixtures."""

import sys
import tempfile
from pathlib import Path

import lightning
import torch
import transformers
from stored_toy import (
    STOPPED_AT,
    Net,
    Shuffled,
    curve,
    facts_of,
    new_optimizer,
    record,
    seed_all,
    state_of,
    wave,
)

from spikeguard.lightning import GuardCallback, SpikeDetection, TrainingSpikeException
from spikeguard.transformers import GuardMixin

OPTIONS = {"grad_norm": {"on_spike": "observe"}}


class Module(lightning.LightningModule):
    """With `save_to`, it saves a checkpoint there before batch STOPPED_AT and stops."""

    def __init__(self, save_to=None):
        super().__init__()
        self.net, self.save_to, self.verdicts = Net(), save_to, []
        self.callback = GuardCallback(**OPTIONS)

    def training_step(self, x, batch_idx):
        return self.net(x, self.current_epoch * 12 + batch_idx)

    def configure_optimizers(self):
        self.optimizer, self.scheduler = new_optimizer(self.net)
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def on_train_batch_end(self, outputs, x, batch_idx):
        verdict = self.callback.verdict
        if verdict.batch >= STOPPED_AT:
            self.verdicts.append(facts_of(verdict))
        if self.save_to and verdict.batch + 1 == STOPPED_AT:
            self.trainer.save_checkpoint(self.save_to)
            self.trainer.should_stop = True


def fit_lightning(folder, save_to=None, ckpt_path=None):
    module = Module(save_to)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=[module.callback],
        accelerator="cpu",
        precision="64-true",
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, Shuffled(), ckpt_path=ckpt_path)
    state = state_of(module.net, module.optimizer, module.scheduler)
    return {"verdicts": module.verdicts, "state": state, "steps": trainer.global_step}


def new_spike_detection(folder):
    return SpikeDetection(window=5, rtol=1.0, exclude_batches_path=folder)


def spikes_in(callback, losses):
    """The indices at which the callback raises. `losses` maps indices to values."""
    fabric, raised = lightning.Fabric(accelerator="cpu", callbacks=[callback]), []
    for index, value in losses.items():
        loss = torch.tensor(value, dtype=torch.float64)
        try:
            fabric.call("on_train_batch_end", fabric=fabric, loss=loss, batch=None, batch_idx=index)
        except TrainingSpikeException:
            raised.append(index)
    return raised


class Guarded(GuardMixin, transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return model(inputs["x"], self.state.global_step)

    def _get_train_sampler(self, *args):
        # The Trainer's shuffling may change from one of its versions to the next.
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Watcher(transformers.TrainerCallback):
    def __init__(self, trainer, stops):
        self.trainer, self.stops, self.verdicts = trainer, stops, []

    def on_step_end(self, args, state, control, **kwargs):
        if self.trainer.verdict.batch >= STOPPED_AT:
            self.verdicts.append(facts_of(self.trainer.verdict))
        if self.stops and state.global_step == STOPPED_AT:
            control.should_save = control.should_training_stop = True


def fit_transformers(folder, stops=False, resume=None):
    net = Net()
    optimizer, scheduler = new_optimizer(net)
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=4,
        per_device_train_batch_size=16,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Guarded(
        model=net,
        args=arguments,
        train_dataset=[{"x": x} for x in wave(12 * 16, 3, phase=0)],
        optimizers=(optimizer, scheduler),
        guard=OPTIONS,
    )
    watcher = Watcher(trainer, stops)
    trainer.add_callback(watcher)
    trainer.train(resume and str(resume))
    return {"verdicts": watcher.verdicts, "state": state_of(net, optimizer, scheduler)}


def make():
    for name in ("lightning", "transformers"):
        Path(name).mkdir()
    seed_all(0)
    fit_lightning("lightning", save_to="lightning/guard-callback.ckpt")
    fit_transformers("transformers", stops=True)
    # It holds nothing of spikeguard's, and a resume does not read it.
    Path(f"transformers/checkpoint-{STOPPED_AT}/training_args.bin").unlink()
    with tempfile.TemporaryDirectory() as unbroken:
        seed_all(0)
        record("lightning/later.json", fit_lightning(Path(unbroken, "lightning")))
        record("transformers/later.json", fit_transformers(Path(unbroken, "transformers")))

    callback = new_spike_detection("lightning")
    spikes_in(callback, {index: curve(index) for index in range(90, 110)})
    torch.save(callback.state_dict(), "lightning/spike-detection.pt")


if __name__ == "__main__":
    # Lightning would start MPI to look for a launcher.
    sys.modules["mpi4py.MPI"] = None
    make()
