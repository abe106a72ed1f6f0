"""spikeguard.transformers.GuardMixin inside a real Trainer, in one process."""

import csv
import math

import pytest
import torch
from toy import assert_same, excluded_in, refused
from transformers import Trainer, TrainerCallback
from transformers_toy import FAULTS, Spoiler, new_examples, new_trainer, train

import spikeguard
from spikeguard.transformers import GuardMixin


def logged_losses(trainer):
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def test_a_healthy_run_is_bit_equal_and_judges_the_loss_that_the_trainer_logs(tmp_path):
    guarded = train(tmp_path, {})
    assert_same(guarded.frozen(), train(tmp_path).frozen())
    with (tmp_path / "spikeguard/metrics.csv").open() as log:
        judged = [float(row["loss"]) for row in csv.DictReader(log)]
    assert judged == pytest.approx(logged_losses(guarded), rel=1e-5)


def test_skips_move_no_schedule_and_a_restart_leaves_them_out(tmp_path):
    first = train(tmp_path, {}, FAULTS)
    assert excluded_in(tmp_path / "spikeguard") == sorted(FAULTS)
    assert first.lr_scheduler.last_epoch == 21
    assert {int(each["step"]) for each in first.optimizer.state.values()} == {21}

    second = train(tmp_path, {}, FAULTS)
    assert first.trained - second.trained == FAULTS.keys()
    assert_same(second.frozen(), first.frozen())
    assert logged_losses(second)[13] == pytest.approx(logged_losses(second)[12])


@pytest.mark.parametrize("step", [8, 12])
def test_a_resumed_run_flags_the_same_batches_and_ends_bit_equal(tmp_path, step):
    whole = train(tmp_path / "whole", {}, FAULTS, save_strategy="steps", save_steps=4)
    (tmp_path / "spikeguard").mkdir()
    spikeguard.exclude(tmp_path / "spikeguard", 7)
    resumed = train(tmp_path, {}, FAULTS, resume=tmp_path / f"whole/checkpoint-{step}")
    lines = spikeguard.read_exclusions(tmp_path / "spikeguard").lines[1:]
    assert [(line["batch"], line["epoch"]) for line in lines] == [(13, 1), (16, 2)]
    assert_same(resumed.frozen(), whole.frozen())


def test_joins_a_run_that_was_unguarded(tmp_path):
    train(tmp_path, save_strategy="steps", save_steps=4, max_steps=4)
    train(tmp_path, {}, {16: "nan-grad"}, resume=tmp_path / "checkpoint-4")
    assert excluded_in(tmp_path / "spikeguard") == [16]


def test_a_micro_batch_with_every_label_masked_is_no_event(tmp_path):
    examples = new_examples()
    for example in examples[:4]:
        example["labels"].fill_(-100)
    train(tmp_path, {}, examples=examples, train_sampling_strategy="sequential")
    assert excluded_in(tmp_path / "spikeguard") == []


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_scaler_overflow_is_no_event(tmp_path, optim):
    def train_scaled(guard, faults):
        trainer = new_trainer(tmp_path, guard, faults, optim=optim)
        # Accelerate makes a scaler only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        trainer.train()
        return trainer

    assert_same(train_scaled({}, {}).frozen(), train_scaled(None, {}).frozen())
    trainer = train_scaled({}, {5: "nan-grad", 13: 100})
    assert excluded_in(tmp_path / "spikeguard") == [13]
    assert (trainer.accelerator.scaler.get_scale(), trainer.lr_scheduler.last_epoch) == (128, 22)


def test_raise_and_refusals(tmp_path):
    with pytest.raises(spikeguard.TrainingSpikeException, match="batch 13"):
        train(tmp_path, {"on_spike": "raise"}, {13: 100})
    with refused("seed"):
        train(tmp_path, {}, seed=7)
    with refused("inside Transformers"):
        train(tmp_path, {"on_spike": "rollback"})
    with refused("before the trainer's class"):
        type("Backwards", (Trainer, GuardMixin), {})
    trainer = new_trainer(tmp_path, {})
    trainer.training_step = lambda *arguments: Trainer.training_step(trainer, *arguments)
    with refused("without a verdict"):
        trainer.train()


@pytest.mark.parametrize(("strategy", "kept"), [("steps", ["checkpoint-4"]), ("no", [])])
def test_state_that_is_not_finite_raises_at_the_next_save_or_at_the_end(tmp_path, strategy, kept):
    saving = {"save_strategy": strategy, "save_steps": 2, "save_total_limit": 1}
    trainer = new_trainer(tmp_path, {}, max_steps=8, **saving)
    trainer.add_callback(Spoiler(5))
    with pytest.raises(spikeguard.TrainingSpikeException, match=r"exp_avg_sq of .*ln_f\.bias"):
        trainer.train()
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == kept


def with_batch_norm(trainer, infinite_at=None):
    def normalize(module, inputs, output):
        factor = math.inf if trainer.state.global_step == infinite_at else 1
        return trainer.model.norm(output * factor)

    trainer.model.norm = torch.nn.BatchNorm1d(8)
    trainer.model.transformer.wte.register_forward_hook(normalize)
    return trainer


def test_an_infinite_input_to_batch_norm_is_an_ordinary_skip(tmp_path):
    trainer = new_trainer(tmp_path, {}, max_steps=4, save_strategy="steps", save_steps=1)
    with_batch_norm(trainer, infinite_at=2).train()
    assert excluded_in(tmp_path / "spikeguard") == [2]
    assert len(list(tmp_path.glob("checkpoint-*"))) == 4


def test_a_nan_in_a_buffer_of_the_checkpoint_is_found_after_the_resume(tmp_path):
    unguarded = with_batch_norm(new_trainer(tmp_path, max_steps=2, save_strategy="steps"))
    unguarded.model.norm.running_var.fill_(math.nan)
    unguarded.train()
    resumed = with_batch_norm(new_trainer(tmp_path, {}))
    with pytest.raises(spikeguard.TrainingSpikeException, match=r"buffer norm\.running_var"):
        resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.trained == {2}


def test_watching_reports_a_spike_and_trains_as_if_unguarded(tmp_path, caplog):
    watched = train(tmp_path, {"watch": True}, {13: 100})
    assert_same(watched.frozen(), train(tmp_path, None, {13: 100}).frozen())
    assert "batch 13: loss spiked" in caplog.text
    assert excluded_in(tmp_path / "spikeguard") == []


def test_a_change_that_is_announced_is_trained_on(tmp_path):
    trainer = new_trainer(tmp_path, {}, dict.fromkeys(range(13, 24), 1e4))

    class Announcer(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 13:
                trainer.announce_change()

    trainer.add_callback(Announcer())
    trainer.train()
    assert (trainer.lr_scheduler.last_epoch, excluded_in(tmp_path / "spikeguard")) == (24, [])
