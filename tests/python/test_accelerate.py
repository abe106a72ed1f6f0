"""Guard inside Accelerate, in one process. tests/stacks runs it on two ranks."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from toy import LENIENT, assert_same, excluded_in, frozen, loss_of, new_data, new_model, refused

import spikeguard


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def train(folder, is_prepared, resumes=False, drops_at=None, **options):
    """Three epochs of 17 items, of which three make a batch."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, loader = new_model(), DataLoader(new_data(136), 8, shuffle=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = accelerator.prepare(loader) if is_prepared else loader
    with spikeguard.Guard(model, optimizer, directory=folder, **LENIENT | options) as guard:
        accelerator.register_for_checkpointing(guard)
        if resumes:
            accelerator.load_state(folder / "state")
        for _ in guard.epochs(3):
            for batch in guard.batches(loader):
                with accelerator.accumulate(model):
                    index = guard.position.batch
                    if index == drops_at and accelerator.step % 3 == 1:
                        verdict = guard.drop("out of memory")
                        continue
                    loss = loss_of(model, batch, "nan-loss" if index == 12 else None)
                    accelerator.backward(loss)
                    verdict = guard.step(loss)
                assert (verdict.reason == "accumulating") != accelerator.sync_gradients
                if accelerator.sync_gradients:
                    assert accelerator.optimizer_step_was_skipped != verdict.applied
                if verdict.applied and index == 7 and not resumes:
                    accelerator.save_state(folder / "state")
    return frozen(model, optimizer)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_an_epoch_that_is_no_multiple_of_the_accumulation_resumes(tmp_path, is_prepared):
    first = train(tmp_path, is_prepared)
    assert_same(train(tmp_path, is_prepared, resumes=True), first)
    assert excluded_in(tmp_path) == [12]


def test_one_micro_batch_that_is_dropped_takes_its_batch_along(tmp_path):
    first = train(tmp_path, True, drops_at=3)
    assert excluded_in(tmp_path) == [3, 12]
    assert_same(train(tmp_path, True), first)


def test_what_cannot_be_guarded_is_refused_or_told(tmp_path, caplog):
    with refused("17 items would end within a batch of 3"):
        train(tmp_path, False, checkpoint_every=5)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), new_model()
    guard = spikeguard.Guard(model, torch.optim.SGD(model.parameters()))
    with accelerator.accumulate(model):
        guard.run(lambda batch: loss_of(model, batch), new_data().tensors)
    assert "give it the optimizer that accelerator.prepare has returned" in caplog.text
