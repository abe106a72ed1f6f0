"""Loops whose data the guard does not draw, cannot read again, or meets under another order."""

import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader
from toy import LENIENT, assert_same, excluded_in, frozen, loss_of, new_data, new_model, refused

import spikeguard


def train_too_fast(folder, form, peak=300, rate=0.01, stop_at=None, **options):
    """From batch 70 on, the schedule is at `peak` times its rate."""
    model, verdicts = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: peak if step >= 70 else 1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5) if form == "scaler" else None
    loader = DataLoader(new_data(320), 16, shuffle=True)
    stream = itertools.chain.from_iterable([loader] * 8)
    options |= {"scheduler": scheduler, "scaler": scaler, "directory": folder, "recover": True}
    with spikeguard.Guard(model, optimizer, **options) as guard:
        for batch in (
            itertools.islice(stream, stop_at) if form == "plain" else guard.batches(stream)
        ):
            if form == "run":
                verdicts.append(guard.run(lambda batch: loss_of(model, batch), batch))
                continue
            loss = loss_of(
                model, batch, "nan-grad" if scaler and guard.position.batch == 68 else None
            )
            (scaler.scale(loss) if scaler else loss).backward()
            verdicts.append(guard.step(loss))
    return frozen(model, optimizer, scheduler), verdicts


@pytest.mark.parametrize("form", ["plain", "generator", "run", "scaler"])
def test_recover_goes_back_in_place_and_its_record_repeats_the_run(tmp_path, form):
    first, verdicts = train_too_fast(tmp_path, form)
    back = [each.rollback for each in verdicts if each.rollback][-1]
    assert [each.batch for each in verdicts] == list(range(160))
    assert back.first == back.to_batch < 71 < back.last
    assert set(range(back.first, back.last + 1)) <= set(excluded_in(tmp_path))
    assert verdicts[-1].loss < 0.3
    assert verdicts[-1].lr_scale < 0.1
    record = (tmp_path / "excluded_batches.jsonl").read_text()
    assert ("overflowed" in record) == (form == "scaler")
    assert_same(train_too_fast(tmp_path, form)[0], first)
    assert (tmp_path / "excluded_batches.jsonl").read_text() == record


def test_another_rate_lets_in_again_what_a_return_had_excluded(tmp_path, caplog):
    train_too_fast(tmp_path, "plain", stop_at=100)
    assert excluded_in(tmp_path)
    again, _ = train_too_fast(tmp_path, "plain", 1, 0.02)
    assert "the run on record had a learning rate of 0.01, so all is judged anew" in caplog.text
    assert excluded_in(tmp_path) == []
    assert_same(again, train_too_fast(None, "plain", 1, 0.02)[0])


def test_giving_up_leaves_the_best_weights_in_the_model():
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = spikeguard.Guard(model, optimizer, recover=True, recovery={"max_attempts": 2})

    def train():
        for batch in itertools.cycle(DataLoader(new_data(320), 16)):
            loss = loss_of(model, batch)
            loss.backward()
            if guard.step(loss).batch >= 70:
                model[4].weight.data.mul_(2)

    with pytest.raises(spikeguard.TrainingSpikeException, match="so it is the recipe"):
        train()
    assert loss_of(model.eval(), new_data().tensors) < 0.3


def train_on_own_draws(folder, fault):
    """As nanoGPT does. The bad batch is known by its draw, and not by its place."""
    model, data, trained = new_model(), new_data(320).tensors, []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with spikeguard.Guard(model, optimizer, directory=folder, **LENIENT) as guard:
        for _ in guard.batches(range(60)):
            rows = torch.randint(320, (8,))
            if guard.position.batch in (30, 45):
                bad = rows
            is_bad = guard.position.batch >= 30 and "bad" in locals() and torch.equal(rows, bad)
            loss = loss_of(model, [each[rows] for each in data], fault if is_bad else None)
            loss.backward()
            trained += [is_bad] * guard.step(loss).applied
    return frozen(model), trained


@pytest.mark.parametrize("fault", ["spike", "nan-loss"])
def test_data_that_the_body_draws_does_not_come_again_and_again(tmp_path, fault):
    first, trained = train_on_own_draws(tmp_path, fault)
    assert not any(trained)
    assert excluded_in(tmp_path) == [30, 31, 45]
    assert_same(train_on_own_draws(tmp_path, fault)[0], first)


def train_with_batch_size(folder, size, **options):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with spikeguard.Guard(model, optimizer, directory=folder, **options) as guard:
        for batch in guard.batches(DataLoader(new_data(), size)):
            guard.run(
                lambda batch: loss_of(model, batch, "nan-loss" if 70 in batch[0] else None), batch
            )


def test_another_batch_size_is_refused_though_no_data_order_was_given(tmp_path):
    train_with_batch_size(tmp_path / "run", 8)
    header = json.loads((tmp_path / "run/excluded_batches.jsonl").read_text().splitlines()[0])
    assert (header["global_batch_size"], header["data_size"]) == (8, 128)
    with refused("written for global_batch_size 8, but this run has 16"):
        train_with_batch_size(tmp_path / "run", 16)
    with refused("written for global_batch_size 8, but this run has 16"):
        train_with_batch_size(None, 16, excluded=tmp_path / "run")


def test_a_step_without_a_verdict_and_a_verdict_without_gradients_are_told(caplog):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = spikeguard.Guard(model, optimizer)
    loss = loss_of(model, new_data().tensors)
    loss.backward()
    optimizer.step()
    assert "steps without a verdict, which is not guarded; call guard.step" in caplog.text
    optimizer.zero_grad()
    guard.step(loss)
    assert "a verdict found a loss but no gradient" in caplog.text
