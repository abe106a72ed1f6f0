"""A scheduler that the user steps once an epoch, beside a guard that goes back."""

import contextlib

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import spikeguard


def parts():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    return model, optimizer, StepLR(optimizer, 1, 0.5)


def rates_of_run(folder, *, blow_at=None, die_at=None, **options):
    """The rate that each batch had last, and the epochs that came to their end."""
    model, optimizer, scheduler = parts()
    loader = [(x, x.sum(1) + 0.3 * torch.randn(8)) for x in torch.randn(40, 8, 4)]
    guard = spikeguard.Guard(
        model, optimizer, directory=folder, extra_state={"scheduler": scheduler}, **options
    )
    rates, epochs = {}, []
    with contextlib.suppress(InterruptedError), guard:
        for epoch in guard.epochs(4):
            verdict = None
            for batch in guard.batches(loader):
                if guard.position.batch == die_at:
                    raise InterruptedError
                rates[guard.position.batch] = optimizer.param_groups[0]["lr"]
                verdict = guard.run(lambda each: (model(each[0])[:, 0] - each[1]) ** 2, batch)
                if verdict.batch == blow_at:
                    model.weight.data.mul_(50)
                    blow_at = None
            scheduler.step()
            if not (verdict and verdict.rollback):
                epochs.append(epoch)
    return rates, epochs


def assert_on_schedule(rates):
    assert max(rates) == 159
    assert rates == {batch: 0.05 * 0.5 ** (batch // 40) for batch in rates}


def test_in_extra_state_it_follows_a_return_into_an_earlier_epoch(tmp_path):
    rates, epochs = rates_of_run(tmp_path, blow_at=79, recover=True)
    assert_on_schedule(rates)
    assert epochs == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("die_at", [75, 85])
def test_in_extra_state_it_follows_a_resume(tmp_path, die_at):
    rates_of_run(tmp_path, die_at=die_at, checkpoint_every=20)
    assert_on_schedule(rates_of_run(tmp_path, checkpoint_every=20)[0])


@pytest.mark.parametrize(
    ("given_as", "options", "warns"),
    [
        (None, {"recover": True}, True),
        (None, {"snapshot_every": 5}, True),
        (None, {}, False),
        ("scheduler", {"recover": True}, False),
        ("extra_state", {"recover": True}, False),
    ],
)
def test_one_that_would_be_left_behind_is_pointed_out(given_as, options, warns, caplog):
    model, optimizer, scheduler = parts()
    given = {"scheduler": scheduler, "extra_state": {"any name": scheduler}}
    more = {given_as: given[given_as]} if given_as else {}
    spikeguard.Guard(model, optimizer, **options, **more).close()
    assert ("a scheduler that the guard was not given" in caplog.text) == warns


def test_the_refusal_of_a_plateau_scheduler_says_where_it_belongs():
    model, optimizer, _ = parts()
    with pytest.raises(spikeguard.InputError, match="extra_state"):
        spikeguard.Guard(model, optimizer, scheduler=ReduceLROnPlateau(optimizer))
