"""The guard in Transformers: what it logs, what it refuses, and one call of train after another."""

import math
from statistics import fmean

import pytest
import torch
from toy import LENIENT, excluded_in, refused
from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers_toy import Faulty, new_trainer, train

import spikeguard
from spikeguard.transformers import GuardMixin, guarded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def logged(trainer, name="loss"):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


@pytest.mark.parametrize("is_filtered", [True, False])
def test_a_skipped_step_spoils_no_logged_loss(tmp_path, is_filtered):
    faults = {0: math.nan, 13: 100, 17: math.nan}
    each_step = logged(train(tmp_path / "each", {}, faults))
    assert 1 not in each_step
    applied = {step: loss for step, loss in each_step.items() if step - 1 not in faults}

    trainer = new_trainer(tmp_path, {}, faults, logging_steps=8, logging_nan_inf_filter=is_filtered)
    output = trainer.train()
    rows = logged(trainer)
    assert list(rows) == [8, 14, 16, 18, 24]
    for before, step in zip([0, *rows], rows, strict=False):
        assert rows[step] == pytest.approx(
            fmean(v for k, v in applied.items() if before < k <= step)
        )
    assert (
        output.training_loss
        == output.metrics["train_loss"]
        == pytest.approx(fmean(applied.values()))
    )
    assert logged(trainer, "spikeguard/excluded_batches") == {
        1: 1,
        8: 1,
        14: 2,
        16: 2,
        18: 3,
        24: 3,
    }
    assert 14 not in logged(trainer, "grad_norm")


def test_the_ranks_of_a_tensor_parallel_group_count_their_tokens_once(tmp_path, monkeypatch):
    trainer = new_trainer(tmp_path, {}, average_tokens_across_devices=True)
    monkeypatch.setattr(type(trainer.args), "world_size", 4)
    monkeypatch.setattr(trainer, "get_tp_size", lambda: 2)
    # Two groups of 10 tokens at a loss of 3. The Trainer's share is multiplied by the groups.
    share = torch.tensor(30 / 20 * 2)
    assert trainer._train_call._measuring.per_token(share, torch.tensor(10), 20) == 3


def test_a_signal_comes_from_the_models_output_or_is_refused(tmp_path):
    def add_signal(model, inputs, outputs):
        outputs["z"] = torch.tensor(1e4 if trainer.state.global_step == 20 else 1.0)

    trainer = new_trainer(tmp_path, {"signals": {"z": {}}})
    trainer.model.register_forward_hook(add_signal)
    trainer.train()
    assert excluded_in(tmp_path / "spikeguard") == [20]
    with refused("the signal 'z' has no values"):
        train(tmp_path / "none", {"signals": {"z": {}}})


def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(tmp_path):
    trainer = new_trainer(tmp_path, {})
    trainer.optimizer = LayerWiseDummyOptimizer(optimizer_dict={}, lr=1e-3)
    with refused("changes the weights during the backward pass"):
        trainer.train()

    def step_at_once(parameter):
        parameter.grad = None

    trainer = new_trainer(tmp_path, {})
    for each in trainer.model.parameters():
        each.register_post_accumulate_grad_hook(step_at_once)
    with refused("a verdict found a loss but no gradient"):
        trainer.train()


def test_a_second_call_of_train_has_a_record_of_its_own(tmp_path):
    trainer = train(tmp_path, {}, {5: math.nan})
    trainer.faults, trainer.trained = {9: math.nan}, set()
    trainer.train()
    assert trainer.trained == set(range(24))
    assert excluded_in(tmp_path / "spikeguard") == [5]
    assert excluded_in(tmp_path / "spikeguard/experiment-2") == [9]


def test_a_smaller_batch_after_running_out_of_memory_inherits_no_index(tmp_path):
    trainer = new_trainer(tmp_path, {}, auto_find_batch_size=True)

    def spoil(model, args, inputs):
        if len(inputs["input_ids"]) == 4 and trainer.state.global_step == 4:
            raise RuntimeError("CUDA out of memory.")
        trainer.faults = {2: math.nan} if trainer.state.train_batch_size == 4 else {}

    trainer.model.register_forward_pre_hook(spoil, with_kwargs=True)
    trainer.train()
    assert trainer.state.train_batch_size < 4
    assert excluded_in(tmp_path / "spikeguard") == [2]
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step


def test_the_only_checkpoint_is_refused_with_a_remedy_that_works(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 6, "save_total_limit": 1}
    guard = {"on_spike": "raise", "lookback": 3}
    with pytest.raises(spikeguard.TrainingSpikeException):
        train(tmp_path, guard, {13: 100}, **options)
    with refused("excluded later.*spikeguard include .*save_total_limit above 1"):
        train(tmp_path, guard, resume=tmp_path / "checkpoint-12", **options)
    spikeguard.include(tmp_path / "spikeguard", range(10, 12))
    assert 13 not in train(tmp_path, guard, resume=tmp_path / "checkpoint-12", **options).trained


def test_a_return_is_followed_by_a_checkpoint_and_giving_up_by_the_best_weights(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 500, "num_train_epochs": 20}
    trainer = new_trainer(tmp_path, {"recover": True, "recovery": {"max_attempts": 1}}, **options)

    def spoil(*_):
        if trainer.state.global_step in (40, 50) and torch.is_grad_enabled():
            trainer.model.lm_head.weight.data.fill_(math.nan)

    trainer.model.register_forward_pre_hook(spoil)
    with pytest.raises(spikeguard.TrainingSpikeException, match="so it is the recipe"):
        trainer.train()
    assert (tmp_path / "checkpoint-41").exists()
    best = type(trainer.model).from_pretrained(tmp_path / "spikeguard/best")
    assert best.lm_head.weight.isfinite().all()


def test_one_function_guards_any_trainer(tmp_path):
    plain = new_trainer(tmp_path)
    parts = {"model": plain.model, "args": plain.args, "train_dataset": plain.train_dataset}
    trainer = guarded(Faulty)(**parts, faults={3: math.nan}, guard=LENIENT)
    trainer.train()
    assert excluded_in(tmp_path / "spikeguard") == [3]
    assert isinstance(trainer, GuardMixin)
    assert guarded(guarded(Trainer)) is guarded(Trainer)
    with refused(r"write guarded\(Trainer\)\(model"):
        guarded(plain)
