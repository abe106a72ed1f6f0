"""spikeguard.lightning.GuardCallback inside a real Trainer, in one process."""

import math
import pickle
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning_toy import Module, Spoiler, fit, new_trainer, saving
from torch.utils.data import DataLoader, IterableDataset
from toy import LENIENT, assert_same, excluded_in, loss_of, new_data, refused

import spikeguard
from spikeguard.lightning import GuardCallback, TrainingSpikeException

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# With 8 batches of 2 micro-batches in an epoch, these are the batches 8, 13 and 18.
FAULTS = {(1, 0): "nan-loss", (1, 11): "spike", (2, 4): "nan-grad"}


def guard(**options):
    return GuardCallback(**LENIENT | options)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {"gradient_clip_val": 0.5, "accumulate_grad_batches": 3}),
        (partial(torch.optim.LBFGS, max_iter=2), {"accumulate_grad_batches": 1, "max_epochs": 1}),
    ],
)
def test_a_healthy_run_is_bit_equal_to_an_unguarded_one(tmp_path, optimizer, options):
    guarded = fit(tmp_path, guard(), module=Module((), optimizer), **options)
    assert_same(guarded.state(), fit(tmp_path, module=Module((), optimizer), **options).state())


def test_skips_count_as_no_step_and_a_restart_leaves_them_out(tmp_path):
    first = fit(tmp_path, guard(), faults=FAULTS)
    assert excluded_in(tmp_path / "spikeguard") == [8, 13, 18]
    assert first.global_step == first.scheduler.last_epoch == 21
    assert first.net[1].num_batches_tracked == 42

    second = fit(tmp_path, guard(), faults=FAULTS)
    left_out = {(1, 0), (1, 1), (1, 10), (1, 11), (2, 4), (2, 5)}
    assert first.samples.keys() - second.samples.keys() == left_out
    assert_same(second.state(), first.state())


@pytest.mark.parametrize(
    ("when", "step"),
    [
        ({}, 8),
        ({"every_n_train_steps": 1}, 3),
        ({"every_n_train_steps": 1}, 8),
        ({"every_n_train_steps": 1}, 10),
    ],
)
def test_a_resumed_run_meets_the_same_samples_and_ends_bit_equal(tmp_path, when, step):
    whole = fit(tmp_path, guard(), saving(tmp_path, **when), faults=FAULTS)
    resumed = fit(tmp_path, guard(), faults=FAULTS, ckpt_path=tmp_path / f"step={step}.ckpt")
    assert resumed.samples.items() < whole.samples.items()
    assert_same(resumed.state(), whole.state())
    assert excluded_in(tmp_path / "spikeguard") == [8, 13, 18]


class Validating(Module):
    def val_dataloader(self):
        return DataLoader(new_data(8))

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch))


class Stream(IterableDataset):
    def __iter__(self):
        data = new_data()
        return (data[index] for index in torch.randperm(len(data)).tolist())


@pytest.mark.parametrize("step", [8, 10])
@pytest.mark.parametrize("streams", [False, True])
def test_resumes_with_validation_and_on_a_stream(tmp_path, step, streams):
    def run(*callbacks, **options):
        loader = DataLoader(Stream(), batch_size=8) if streams else None
        return fit(
            tmp_path, guard(), *callbacks, module=Validating(FAULTS), loader=loader, **options
        )

    whole = run(saving(tmp_path) if step == 8 else saving(tmp_path, every_n_train_steps=step))
    assert_same(run(ckpt_path=tmp_path / f"step={step}.ckpt").state(), whole.state())


def test_can_be_sent_to_a_spawned_process():
    assert pickle.loads(pickle.dumps(guard())).state_dict() == {"version": 1, "ranks": []}


def test_raise_then_resume_from_the_checkpoint_of_that_moment(tmp_path):
    faults = {(1, 11): "spike"}
    with pytest.raises(TrainingSpikeException, match="batch 13") as caught:
        fit(tmp_path, guard(on_spike="raise"), OnExceptionCheckpoint(tmp_path), faults=faults)
    assert caught.value.verdict.batch == 13
    resumed = fit(tmp_path, guard(), faults=faults, ckpt_path=tmp_path / "on_exception.ckpt")
    assert min(resumed.samples) == (1, 12)
    assert_same(resumed.state(), fit(tmp_path / "other", guard(), faults=faults).state())


def test_joins_a_run_that_was_unguarded_and_refuses_an_outdated_checkpoint(tmp_path):
    fit(tmp_path, saving(tmp_path), max_epochs=1)
    fit(tmp_path, guard(), faults={(2, 4): "nan-grad"}, ckpt_path=tmp_path / "step=8.ckpt")
    assert excluded_in(tmp_path / "spikeguard") == [18]
    spikeguard.exclude(tmp_path / "spikeguard", 2)
    with refused("batch 2, which was excluded later"):
        fit(tmp_path, guard(), ckpt_path=tmp_path / "step=8.ckpt")


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_overflow_is_no_event(tmp_path, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    module = Module({(0, 5): "nan-grad", (1, 11): "spike"}, partial(torch.optim.AdamW, fused=fused))
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    precision.forward_context = torch.enable_grad
    callback = guard()
    fit(tmp_path, callback, module=module, plugins=precision)
    assert (excluded_in(tmp_path / "spikeguard"), scaler.get_scale()) == ([13], 128)
    # Of 24 batches one is skipped. Lightning counts the one that overflows, guarded or not.
    assert module.global_step == 23
    assert callback.verdict.grad_norm < 10


def test_the_loss_is_judged_undivided_and_signals_come_from_training_step(tmp_path):
    callback = guard(signals={"accuracy": {"mode": "max"}})
    module = Module({(2, 3): "accuracy"})
    fit(tmp_path, callback, module=module)
    assert excluded_in(tmp_path / "spikeguard") == [17]

    module.training_step = lambda batch, batch_idx: module.net[0].bias.sum() * 0 + 3
    fit(tmp_path / "other", callback, module=module, max_epochs=1)
    assert callback.verdict.loss == 3


def test_a_second_fit_goes_on_counting_and_the_trainer_is_left_as_it_was(tmp_path):
    callback, module = guard(), Module()
    trainer = new_trainer(tmp_path, callback, max_epochs=1)
    data = [(None, torch.randn(4, 4), torch.ones(4, 1))] * 4
    module.training_step = lambda batch, batch_idx: module.net(batch[1]).square().mean()
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, DataLoader(data, batch_size=None))
    assert callback.verdict.batch == 3
    assert "run" not in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def test_manual_optimization_can_use_the_plain_guard(tmp_path):
    class Manual(Module):
        def on_train_start(self):
            self.guard = spikeguard.Guard(self, self.optimizers(), directory=tmp_path, **LENIENT)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)["loss"]
            self.manual_backward(loss)
            self.guard.step(loss)

    module = Manual({(0, 9): "nan-loss"})
    module.automatic_optimization = False
    fit(tmp_path, module=module, accumulate_grad_batches=1, max_epochs=1)
    assert (excluded_in(tmp_path), module.global_step) == ([9], 15)


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    with refused("inside Lightning"):
        fit(tmp_path, guard(on_spike="rollback"))
    with refused("snapshot_memory need recover"):
        GuardCallback(snapshot_every=5)
    with refused("loss.window"):
        GuardCallback(loss={"window": 0})
    fit(tmp_path, guard(), max_epochs=1)
    with refused("global_batch_size"):
        fit(tmp_path, guard(), accumulate_grad_batches=4)


def is_finite(file):
    weights = torch.load(file, weights_only=False)["state_dict"]
    return all(each.isfinite().all() for each in weights.values())


@pytest.mark.parametrize("weights_only", [False, True])
def test_state_that_is_not_finite_replaces_no_checkpoint(tmp_path, weights_only):
    how = {"save_last": True, "save_on_exception": True, "save_weights_only": weights_only}
    rotating = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, **how)
    with pytest.raises(TrainingSpikeException, match=r"buffer net\.1\.running_var"):
        fit(tmp_path, guard(), Spoiler(5), rotating, OnExceptionCheckpoint(tmp_path))
    files = {file.name: is_finite(file) for file in tmp_path.glob("*.ckpt")}
    assert files == {"step=4.ckpt": True, "last.ckpt": True}
    assert "on_exception" not in vars(rotating)


def test_a_fit_does_not_end_well_with_state_that_is_not_finite(tmp_path):
    with pytest.raises(TrainingSpikeException, match="step 8"):
        fit(tmp_path, guard(), Spoiler(8), max_epochs=1)


def test_a_save_within_a_batch_with_an_infinite_input_leaves_it_an_ordinary_skip(tmp_path):
    class Saving(Module):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 4:
                self.trainer.save_checkpoint(tmp_path / "within.ckpt")

    fit(tmp_path, guard(), module=Saving({(0, 4): "nan-loss"}), max_epochs=1)
    assert excluded_in(tmp_path / "spikeguard") == [2]
    assert is_finite(tmp_path / "within.ckpt")


def test_a_resume_tells_a_nan_that_was_saved_from_one_that_is_meant(tmp_path):
    def with_placeholder():
        module = Module()
        module.register_buffer("placeholder", torch.tensor(math.nan))
        return module

    every_step = saving(tmp_path, every_n_train_steps=1)
    fit(tmp_path, Spoiler(5), every_step, module=with_placeholder(), max_epochs=1)
    sound = fit(tmp_path, guard(), module=with_placeholder(), ckpt_path=tmp_path / "step=4.ckpt")
    assert sound.global_step == 24
    with pytest.raises(TrainingSpikeException, match=r"buffer net\.1\.running_var"):
        fit(tmp_path, guard(), module=with_placeholder(), ckpt_path=tmp_path / "step=5.ckpt")


def test_watching_reports_a_spike_and_trains_as_if_unguarded(tmp_path, caplog):
    faults = {(1, 11): "spike"}
    watched = fit(tmp_path, guard(watch=True), faults=faults)
    assert_same(watched.state(), fit(tmp_path, faults=faults).state())
    assert "batch 13: loss spiked" in caplog.text
    assert excluded_in(tmp_path / "spikeguard") == []


def test_a_change_that_is_announced_is_trained_on(tmp_path):
    callback = guard()

    class Announcing(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                callback.announce_change()

    faults = {(2, index): "spike" for index in range(16)}
    assert fit(tmp_path, callback, module=Announcing(faults)).global_step == 24
    assert fit(tmp_path / "unannounced", guard(), faults=faults).global_step == 16
