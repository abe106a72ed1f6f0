"""Restore points in memory, in one process."""

import math

import pytest
import torch
from saving_toy import guard_for, linear, train
from stateful_toy import StatefulRun
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import spikeguard


def test_restore_points_in_memory_need_no_folder_and_say_what_they_take(caplog):
    run = StatefulRun(faults={21: "bad-update"}).train(snapshot_every=2)
    assert [each.rollback.to_batch for each in run.verdicts if each.rollback] <= [19]
    assert run.verdicts[-1].loss < 1
    assert "restore points in memory: up to 4 of" in caplog.messages[0]


def test_snapshots_keep_within_their_limit_and_allocate_only_at_first(caplog):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.empty_like.default and result.numel() == 4 * 5000:
                allocated.append(batch)
            return result

    allocated, batch = [], 0
    model = nn.Linear(4, 5000, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    guard = spikeguard.Guard(model, optimizer, snapshot_every=2, snapshot_memory=3e5)
    with Counting():
        for batch in guard.batches(range(1, 40)):  # noqa: B007
            guard.step(1.0)
    assert allocated == [0, 2, 4]
    assert "up to 3 of" in caplog.text
    assert "snapshot_memory allows 293 KiB" in caplog.text


def test_memory_that_runs_out_gives_fewer_points(monkeypatch, caplog):
    def refusing(*args, **kwargs):
        if "pin_memory" in kwargs and len(run.verdicts) >= 8:
            return torch.empty(2**60, dtype=torch.uint8)
        return empty_like(*args, **kwargs)

    empty_like, run = torch.empty_like, StatefulRun()
    monkeypatch.setattr(torch, "empty_like", refusing)
    assert len(run.train(snapshot_every=4).verdicts) == 36
    assert "memory has run out" in caplog.text


@pytest.mark.parametrize("spoilt", ["moment", "buffer"])
def test_a_snapshot_finds_state_that_is_not_finite(spoilt, caplog):
    model, optimizer = linear()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("mean", torch.zeros(2))

    def spoil(batch):
        if batch == 14:
            (model.mean if spoilt == "buffer" else optimizer.state[model.bias]["exp_avg_sq"]).fill_(
                math.inf
            )

    applied = train(guard_for(model, optimizer, "memory", None), model, epochs=2, after=spoil)
    assert "no restore point at step 16" in caplog.text
    assert applied[-1] == 23
    assert model.mean.isfinite().all()
    assert optimizer.state[model.bias]["exp_avg_sq"].isfinite().all()
