"""GuardCallback where a fit does more than one update for each batch, and what it logs."""

import csv
import itertools
import math
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from lightning_toy import Module, fit, saving
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from toy import LENIENT, assert_same, excluded_in, frozen, loss_of, new_data, new_model, refused

from spikeguard.lightning import GuardCallback, TrainingSpikeException

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def guard(**options):
    return GuardCallback(**LENIENT | options)


class TakesIterator(Module):
    def training_step(self, dataloader_iter):
        (first, index, _), (second, _, _) = next(dataloader_iter), next(dataloader_iter)
        return super().training_step(
            [torch.cat(each) for each in zip(first, second, strict=True)], index
        )


def test_a_step_that_takes_the_iterator_loses_no_batch_and_resumes(tmp_path):
    def run(folder, *callbacks, faults=(), **options):
        module = TakesIterator(faults)
        return fit(folder, *callbacks, module=module, accumulate_grad_batches=1, **options)

    assert_same(run(tmp_path / "healthy", guard()).state(), run(tmp_path / "plain").state())
    faults = {(1, 10): "nan-loss"}
    first = run(tmp_path, guard(), saving(tmp_path, every_n_train_steps=11), faults=faults)
    assert excluded_in(tmp_path / "spikeguard") == [13]
    assert_same(run(tmp_path, guard(), ckpt_path=tmp_path / "step=11.ckpt").state(), first.state())


def test_the_last_pass_of_weight_averaging_is_not_judged(tmp_path):
    def run(*callbacks):
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2)
        return frozen(fit(tmp_path, averaging, *callbacks, faults={(3, 9): "spike"}).net)

    assert_same(run(guard()), run())


def test_overflows_and_steps_without_a_loss_leave_a_mixed_run_bit_equal(tmp_path):
    class Sparing(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 5 == 0 else super().training_step(batch, batch_idx)

    def run(*callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
        options = {"plugins": MixedPrecision("16-mixed", "cpu", scaler), "max_steps": 40}
        module = fit(tmp_path, *callbacks, module=Sparing(), accumulate_grad_batches=1, **options)
        return module.state(), scaler.state_dict()

    assert_same(run(guard()), run())


class Counting:
    """A loader with a state of its own, which goes on from one epoch to the next."""

    def __init__(self):
        self.drawn = 0

    def __iter__(self):
        while True:
            self.drawn += 1
            yield self.drawn

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_resume_draws_the_same_after_an_estimate_and_beside_a_stateful_loader(tmp_path, is_mixed):
    class Estimating(Module):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch[0], batch_idx)
            self.samples[self.current_epoch, batch_idx].append(batch[1] if is_mixed else 0)
            return output

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches > 0
            return super().configure_optimizers()

    def run(*callbacks, **options):
        plain = DataLoader(new_data(), 8, shuffle=True)
        loader = CombinedLoader(
            [plain, Counting() if is_mixed else DataLoader(range(99))], "min_size"
        )
        options |= {"limit_train_batches": 16, "max_epochs": 1}
        return fit(tmp_path, guard(), *callbacks, module=Estimating(), loader=loader, **options)

    first = run(saving(tmp_path, every_n_train_steps=3))
    resumed = run(ckpt_path=tmp_path / "step=3.ckpt")
    assert resumed.samples == dict(itertools.islice(first.samples.items(), 6, None))


def test_an_optimizer_that_replaces_the_first_is_guarded(tmp_path):
    class Replacing(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.net[0].requires_grad_(True)
                trainer.optimizers = [torch.optim.SGD(module.parameters(), lr=0.01)]

    module = Module({(2, 4): "nan-grad"}, lambda given, lr: torch.optim.SGD(list(given)[2:], lr))
    module.net[0].requires_grad_(False)
    callback = guard()
    fit(tmp_path, Replacing(), callback, module=module)
    assert excluded_in(tmp_path / "spikeguard") == [18]
    assert all(each.isfinite().all() for each in module.parameters())


class Adversaries(Module):
    """Two losses of very different size, each with its own backward pass and step."""

    def __init__(self, faults=(), is_wrapped=True):
        super().__init__(faults)
        self.automatic_optimization, self.other, self.is_wrapped = False, new_model(1), is_wrapped

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers(use_pl_optimizer=self.is_wrapped)
        for number, (net, optimizer) in enumerate(
            zip((self.net, self.other), optimizers, strict=True)
        ):
            fault = self.faults.get((self.current_epoch, batch_idx, number))
            optimizer.zero_grad()
            self.manual_backward(loss_of(net, batch, fault) * 1000**number)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (self.net, self.other)]


def test_each_step_of_manual_optimization_gets_its_verdict(tmp_path, caplog):
    def run(folder, *callbacks, **options):
        return fit(folder, *callbacks, module=Adversaries(**options), accumulate_grad_batches=1)

    assert_same(frozen(run(tmp_path / "healthy", guard())), frozen(run(tmp_path)))
    first = run(tmp_path, guard(), faults={(1, 3, 0): "nan-loss", (2, 5, 1): "spike"})
    assert excluded_in(tmp_path / "spikeguard") == [2 * 19, 2 * 37 + 1]
    assert_same(frozen(run(tmp_path, guard())), frozen(first))
    run(tmp_path / "recover", guard(recover=True))
    assert caplog.text.count("several losses, so recover only mends sudden damage") == 1
    with refused("steps without a verdict"):
        run(tmp_path / "bare", guard(), is_wrapped=False)


class Logging(Module):
    def __init__(self, faults):
        super().__init__(faults)
        self.mean = torchmetrics.MeanMetric(nan_strategy="disable")

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.mean(output["loss"])
        self.log("loss", output["loss"], on_step=True, on_epoch=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return output

    def on_train_batch_end(self, outputs, *_):
        self.log("later", outputs["loss"], on_step=False, on_epoch=True)


def test_a_skipped_batch_spoils_nothing_that_is_logged_and_is_counted_there(tmp_path):
    module = Logging({(0, 0): "nan-loss", (1, 7): "nan-loss", (2, 10): "spike"})
    logger, stopping = CSVLogger(tmp_path), EarlyStopping("loss_epoch", patience=9)
    fit(tmp_path, guard(), stopping, module=module, logger=logger, log_every_n_steps=1)
    assert module.current_epoch == 3
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, count in {"loss_step": 23, "loss_epoch": 3, "mean": 3, "later": 3}.items():
        values = [float(row[name]) for row in rows if row[name]]
        assert len(values) == count
        assert all(0 < each < 3 for each in values), name
    name = "spikeguard/excluded_batches"
    counts = [(int(row["step"]), float(row[name])) for row in rows if row[name]]
    assert counts == [(0, 1), (11, 2), (21, 3), (24, 3)]


def test_another_experiment_does_not_inherit_the_exclusions_but_a_restart_does(tmp_path, caplog):
    fit(tmp_path, guard(), faults={(0, 6): "nan-loss"}, logger=CSVLogger(tmp_path))
    assert len(fit(tmp_path, guard(), logger=CSVLogger(tmp_path, version=0)).samples) == 46
    assert len(fit(tmp_path, guard(), logger=CSVLogger(tmp_path)).samples) == 48
    assert "the run on record has finished, so this one has the folder" in caplog.text

    fit(tmp_path, guard(), logger=CSVLogger(tmp_path), accumulate_grad_batches=4)

    root = tmp_path / "unnamed"
    fit(root, guard(), faults={(0, 6): "nan-loss"})
    wider = Module()
    wider.extra = torch.nn.Linear(1, 1)
    assert len(fit(root, guard(), module=wider).samples) == 48
    assert len(fit(root, guard(), limit_train_batches=8).samples) == 24
    other = DataLoader(new_data(seed=1), 8)
    saver = saving(root, every_n_train_steps=10)
    fit(root, guard(), saver, loader=other, faults={(2, 0): "nan-loss"})
    assert excluded_in(root / "spikeguard/experiment-2") == [16]
    assert (2, 0) not in fit(root, guard(), loader=other, ckpt_path=root / "step=10.ckpt").samples


class Hasty(Module):
    def __init__(self, doubles_from=math.inf):
        super().__init__()
        self.doubles_from = doubles_from

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.03)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 60 if step >= 70 else 1
        )
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def on_train_batch_end(self, *_):
        if self.global_step >= self.doubles_from:
            self.net[4].weight.data.mul_(2)


def test_a_return_renews_the_checkpoint_that_it_has_outdated(tmp_path):
    class Killer(Callback):
        def on_train_batch_start(self, *_):
            if callback.verdict and callback.verdict.rollback:
                raise KeyError

    options = {"accumulate_grad_batches": 1, "max_epochs": 8}
    callback, saver = (
        guard(recover=True),
        ModelCheckpoint(tmp_path, "newest", every_n_train_steps=5),
    )
    with pytest.raises(KeyError):
        fit(tmp_path, callback, saver, Killer(), module=Hasty(), **options)
    assert callback.verdict.rollback.to_batch < 70
    module = fit(
        tmp_path, guard(recover=True), module=Hasty(), ckpt_path=tmp_path / "newest.ckpt", **options
    )
    assert loss_of(module.net.eval(), new_data().tensors) < 0.3


def test_giving_up_saves_the_best_state(tmp_path):
    callback, options = guard(recover=True, recovery={"max_attempts": 1}), {"max_epochs": 20}
    with pytest.raises(TrainingSpikeException, match="so it is the recipe"):
        fit(tmp_path, callback, module=Hasty(doubles_from=40), **options)
    module = Module()
    module.load_state_dict(torch.load(tmp_path / "spikeguard/best.ckpt")["state_dict"])
    assert loss_of(module.net.eval(), new_data().tensors) < 0.3


def test_a_step_that_cannot_be_run_again_is_judged_by_its_level(tmp_path, caplog):
    class Once(Hasty):
        def training_step(self, batch, batch_idx):
            assert (self.current_epoch, batch_idx) not in self.samples, "only once"
            return super().training_step(batch, batch_idx)

    module = fit(
        tmp_path, guard(recover=True), module=Once(), accumulate_grad_batches=1, max_epochs=9
    )
    assert caplog.text.count("could not be run again (AssertionError: only once") == 1
    assert loss_of(module.net.eval(), new_data().tensors) < 0.3


@pytest.mark.parametrize("change", ["group", "pruning", "nothing"])
def test_late_damage_is_mended_and_a_change_since_the_snapshot_stays(tmp_path, change):
    class Changing(Callback):
        def on_train_batch_start(self, trainer, module, _, index):
            if (trainer.current_epoch, index) == (5, 2) and change == "group":
                module.optimizer.add_param_group({"params": module.net[0].parameters()})
                module.scheduler.base_lrs.append(0.01)
            if (trainer.current_epoch, index) == (5, 2) and change == "pruning":
                prune.l1_unstructured(module.net[4], "weight", 1)
            if (trainer.current_epoch, index) == (5, 4):
                module.net[4].bias.data += 4

    def new_optimizer(parameters, lr):
        return torch.optim.AdamW(list(parameters)[2:], lr)

    module, callback = Module(optimizer=new_optimizer), GuardCallback(recover=True)
    fit(tmp_path, callback, Changing(), module=module, accumulate_grad_batches=1, max_epochs=6)
    assert excluded_in(tmp_path / "spikeguard")[0] <= 80
    assert loss_of(module.net.eval(), new_data().tensors) < 0.5
    assert len(module.optimizer.param_groups) == (2 if change == "group" else 1)
    assert callback.verdict.lr_scale == 1


def test_three_garbage_batches_in_a_row_send_the_run_nowhere(tmp_path):
    faults = {(2, index): "nan-loss" for index in (3, 4, 5)}
    fit(tmp_path, guard(recover=True), faults=faults, accumulate_grad_batches=1)
    assert excluded_in(tmp_path / "spikeguard") == [35, 36, 37]
