"""The option recover on one rank: each cause, the record, and what a user may get wrong."""

import copy
import json
import math
import shutil
import subprocess
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from recovery_toy import GOOD_LOSS, Job, hard_batches, lines_of
from torch import nn
from torch.utils.data import DataLoader
from toy import assert_same, frozen, new_data, new_model, refused

import spikeguard

BROKEN = {17: math.nan, 300: math.inf, 411: "target"}


def record_text(folder):
    return (folder / "excluded_batches.jsonl").read_text()


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "per_sample": False}, {"half": True}])
def test_experiments_leave_no_trace(tmp_path, options):
    job = Job(before_batch=hard_batches, **options).train(tmp_path)
    state, causes, calls = job.state(), job.causes(), job.calls
    plain = Job(before_batch=hard_batches, **options).train_unguarded()
    assert_same(state, plain.state())
    assert set(causes) == {"data"}
    assert plain.calls < calls < 1.1 * plain.calls


def test_run_without_recover_is_backward_and_step(tmp_path):
    job = Job().train(tmp_path, recover=False, loss={"threshold": 30}, grad_norm={"threshold": 30})
    assert_same(job.state(), Job().train_unguarded().state())
    assert job.calls == 128


@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.parametrize("loader", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_broken_samples_are_dropped_and_named_by_their_index(tmp_path, per_sample, loader):
    job = Job(BROKEN, per_sample=per_sample, loader_options=loader).train(tmp_path)
    record = spikeguard.read_exclusions(tmp_path)
    assert (record.samples, len(record)) == ([17, 300, 411], 0)
    assert sum(verdict.dropped_samples for verdict in job.verdicts) == 3 * job.epochs
    assert all(verdict.applied for verdict in job.verdicts)
    assert job.final_loss() < GOOD_LOSS
    inspect = ["spikeguard", "inspect", str(tmp_path)]
    assert json.loads(subprocess.check_output([*inspect, "--json"]))["samples"] == [17, 300, 411]
    assert "they are 17, 300, 411" in subprocess.check_output(inspect, text=True)


def one_guarded_batch(loss_of, batch, model, **arguments):
    """After sound batches, which `loss_of` makes from a batch of None."""
    with spikeguard.Guard(model, torch.optim.SGD(model.parameters(), 0), recover=True) as guard:
        for each in guard.batches([None] * 20 + [batch]):
            if each is None:
                guard.run(lambda _: model(torch.ones(1, 2)).mean(), each)
            else:
                return guard.run(loss_of, each, **arguments)
    raise AssertionError


Pair = namedtuple("Pair", "inputs names")


@dataclass(frozen=True)
class Fields:
    inputs: object
    names: object


class Opaque:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


KINDS = {
    "tensor": (lambda x, names: x, lambda batch: batch, None),
    "nested": (lambda x, names: [names, {"x": (x,)}, 3], lambda batch: batch[1].pop("x")[0], None),
    "named": (Pair, lambda batch: batch.inputs[: len(batch.names)], None),
    "dataclass": (Fields, lambda batch: batch.inputs[: len(batch.names)], None),
    "numpy": (lambda x, names: {"x": x.numpy()}, lambda batch: torch.tensor(batch["x"]), None),
    "opaque": (
        lambda x, names: Opaque(x),
        lambda batch: batch.rows,
        lambda batch, places: Opaque(batch.rows[places]),
    ),
    "list_of_samples": (
        lambda x, names: [{"x": row} for row in x],
        lambda batch: torch.stack([each["x"] for each in batch]),
        lambda batch, places: [batch[place] for place in places],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_batch_is_taken_apart(kind):
    pack, unpack, select = KINDS[kind]
    model, inputs = nn.Linear(2, 1), torch.randn(7, 2)
    inputs[5] = math.nan
    batch = pack(inputs, list("abcdefg"))
    verdict = one_guarded_batch(
        lambda each: model(unpack(each)).mean(), batch, model, select=select
    )
    assert (verdict.cause, verdict.dropped_samples) == ("samples", 1)
    assert verdict.loss == pytest.approx(model(inputs[[0, 1, 2, 3, 4, 6]]).mean().item(), abs=1e-6)


def test_a_batch_that_cannot_be_taken_apart_is_skipped():
    model = nn.Linear(2, 1)
    batch = Opaque(torch.full((4, 2), math.nan))
    verdict = one_guarded_batch(lambda each: model(each.rows).mean(), batch, model)
    assert (verdict.action, verdict.cause) == ("skip", "samples")
    assert verdict.events[0].origin


def test_a_loss_that_takes_derivatives_itself_is_tried_with_a_graph():
    def penalty(inputs):
        inputs = inputs.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return slopes.square().sum(1)

    model, inputs = nn.Linear(2, 1), torch.randn(6, 2)
    inputs[2] = math.inf
    assert one_guarded_batch(penalty, inputs, model).dropped_samples == 1


def test_one_bad_update_costs_a_return_and_nothing_else(tmp_path):
    def strike(job, batch, items):
        if batch == 75 and not struck:
            struck.append(job.inner[-1].weight.data.mul_(1e4))

    struck = []
    job = Job(before_batch=strike).train(tmp_path)
    (line,) = lines_of(tmp_path, "return")
    assert (line["batch"], line["cause"], line["layer"]) == (75, "state", "4.weight")
    assert "cap" not in line
    back = next(verdict.rollback for verdict in job.verdicts if verdict.rollback)
    assert back.last < back.first == back.to_batch < 75
    assert_same(job.state(), Job().train_unguarded().state())


def test_a_rate_that_is_too_high_is_capped_in_every_group_and_the_schedule_is_left(tmp_path):
    job = Job(hot_from=70).train(tmp_path)
    cap = lines_of(tmp_path, "return")[-1]["cap"]
    rates = [group["lr"] for group in job.optimizer.param_groups]
    assert rates == pytest.approx([5 * 0.999**128, 10 * 0.999**128])
    assert 0.5 * cap < rates[1] * job.verdicts[-1].lr_scale <= cap < 0.011
    assert job.final_loss() < GOOD_LOSS
    assert len(spikeguard.read_exclusions(tmp_path)) == 0


def test_the_cap_is_lifted_when_the_run_has_long_been_well(tmp_path):
    Job(hot_from=40, epochs=12).train(tmp_path)
    assert lines_of(tmp_path, "cap")[0]["cap"] == 2 * lines_of(tmp_path, "return")[0]["cap"]


class KilledError(Exception):
    pass


@pytest.mark.parametrize("calls", [None, 3, 72, 76, 90, 130])
def test_the_record_repeats_the_run_also_after_a_kill(tmp_path, calls):
    def kill(job, batch, items):
        if len(job.verdicts) == calls:
            raise KilledError

    settings = {"broken": BROKEN, "hot_from": 70}
    if calls:
        with pytest.raises(KilledError):
            Job(before_batch=kill, **settings).train(tmp_path / "run", checkpoint_every=10)
    state = Job(**settings).train(tmp_path / "run", checkpoint_every=10).state()
    assert lines_of(tmp_path / "run", "return")
    again = Job(**settings).train(tmp_path / "again", excluded=tmp_path / "run")
    assert_same(again.state(), state)
    assert again.calls < 128 + 10
    assert record_text(tmp_path / "again") == record_text(tmp_path / "run")


def test_a_stored_run_of_format_version_3_goes_on_under_its_cap(tmp_path):
    folder = shutil.copytree(Path(__file__).parent.parent / "fixtures/v3/recover", tmp_path / "run")
    assert spikeguard.read_exclusions(folder).samples == sorted(BROKEN)
    job = Job(BROKEN, hot_from=70, epochs=5).train(folder, checkpoint_every=10)
    assert job.verdicts[0].batch == 128
    assert job.verdicts[0].lr_scale == pytest.approx(1e-3, rel=0.1)
    assert job.final_loss() < GOOD_LOSS


def test_a_record_of_another_recipe_does_not_switch_the_guard_off(tmp_path, caplog):
    Job(BROKEN).train(tmp_path)
    job = Job(BROKEN, rate=0.02, hot_from=70).train(tmp_path)
    assert "this is another run" in caplog.text
    assert job.final_loss() < GOOD_LOSS


def test_samples_on_record_are_not_dropped_from_a_batch_that_holds_others(tmp_path, caplog):
    Job({411: math.nan}, epochs=1).train(tmp_path)
    record = tmp_path / "excluded_batches.jsonl"
    record.write_text(record.read_text().replace('"index":411', '"index":412'))
    job = Job(epochs=1).train(tmp_path)
    assert "does not hold the samples" in caplog.text
    assert not any(verdict.dropped_samples for verdict in job.verdicts)


@pytest.mark.parametrize("stop", [9, 37, 68])
def test_a_run_that_is_resumed_just_before_its_trouble_is_still_rescued(tmp_path, stop):
    def stop_once(job, batch, items):
        if batch == stop:
            job.guard.request_stop()

    Job(hot_from=stop + 3, before_batch=stop_once).train(tmp_path)
    job = Job(hot_from=stop + 3).train(tmp_path)
    assert job.verdicts[0].batch == stop + 1
    assert job.final_loss() < 1.5 * GOOD_LOSS
    assert spikeguard.read_exclusions(tmp_path).samples == []


@pytest.mark.parametrize("rows", [1, 2])
def test_a_short_batch_with_no_sound_sample_is_skipped(rows):
    model = nn.Linear(2, 1)
    verdict = one_guarded_batch(model, torch.full((rows, 2), math.nan), model)
    assert (verdict.action, verdict.cause) == ("skip", "samples")


@pytest.mark.parametrize("per_sample", [True, False])
def test_targets_that_all_grow_a_hundredfold_lose_no_sample(tmp_path, per_sample):
    def grow(job, batch, items):
        items[0][2] *= 100 if batch >= 64 else 1

    job = Job(before_batch=grow, per_sample=per_sample).train(tmp_path)
    assert all(each.applied and not each.dropped_samples for each in job.verdicts)


def test_classes_that_come_in_turn_are_no_damage(tmp_path):
    torch.manual_seed(0)
    labels = torch.arange(6).repeat_interleave(20 * 16)
    inputs = torch.randn(6, 10)[labels] + 1.5 * torch.randn(len(labels), 10)
    batches = list(zip(inputs.split(16), labels.split(16), strict=True))
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 6))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with spikeguard.Guard(model, optimizer, recover=True, directory=tmp_path) as guard:
        for _ in guard.epochs(5):
            for batch in guard.batches(batches):
                guard.run(lambda each: nn.functional.cross_entropy(model(each[0]), each[1]), batch)
    assert lines_of(tmp_path, "return") == []


def test_a_switch_that_was_mended_applies_after_the_guard_gave_up(tmp_path):
    def train(maximize):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, maximize=maximize)
        with spikeguard.Guard(model, optimizer, recover=True, directory=tmp_path) as guard:
            for batch in guard.batches(list(DataLoader(new_data(2048), 16))):
                verdict = guard.run(lambda each: (model(each[1]) - each[2]).square(), batch)
        return verdict.loss

    with pytest.raises(spikeguard.TrainingSpikeException, match="the recipe"):
        train(maximize=True)
    assert train(maximize=False) < 0.3


def test_a_record_with_caps_or_samples_needs_recover(tmp_path):
    Job(BROKEN, epochs=1).train(tmp_path)
    with refused("only a run with the option recover"):
        Job().train(tmp_path, recover=False)


class Ascending(Job):
    def loss_of(self, batch):
        losses = super().loss_of(batch)
        return 2 * losses.detach() - losses if self.guard.position.batch >= 64 else losses


@pytest.mark.parametrize("recovery", [{"max_attempts": 3}, {"budget": 0, "max_attempts": 99}])
def test_when_nothing_helps_the_best_state_is_saved_and_all_is_told(tmp_path, recovery):
    job = Ascending(epochs=30, rate=0.05)
    if "budget" in recovery:
        job.before_batch = lambda job, batch, _: batch == 99 and job.inner[0].bias.data.div_(0)
    with pytest.raises(spikeguard.TrainingSpikeException) as raised:
        job.train(tmp_path, recovery=recovery)
    assert raised.value.verdict.cause == "recipe"
    for words in (f"recovery.{next(iter(recovery))} allows", "tried: back from", "moved first"):
        assert words in str(raised.value)
    best = frozen(job.inner)
    resumed = Job(epochs=0).train(tmp_path)
    assert_same(frozen(resumed.inner), best)
    assert resumed.final_loss() < 2 * GOOD_LOSS


def test_step_alone_goes_back_and_says_what_it_leaves_out(tmp_path, caplog):
    job = Job(hot_from=70)
    job.prepare()
    options = {"scheduler": job.scheduler, "directory": tmp_path, "recover": True}
    with spikeguard.Guard(job.model, job.optimizer, **options) as guard:
        for _ in guard.epochs(5):
            for batch in guard.batches(job.loader):
                loss = job.loss_of(batch).mean()
                loss.backward()
                guard.step(loss)
    assert caplog.text.count("drops no single samples") == 1
    assert job.final_loss() < GOOD_LOSS
    assert len(spikeguard.read_exclusions(tmp_path)) == 0


def test_a_signal_of_the_users_stands_in_for_a_loss_that_says_little(tmp_path):
    def reward(job, batch, items):
        with torch.no_grad():
            error = (copy.deepcopy(job.inner).eval()(items[0][1]) - items[0][2]).abs().mean()
        job.guard.observe(signals={"reward": -error.clamp(max=3)})

    class Silent(Job):
        def loss_of(self, batch):
            losses = super().loss_of(batch)
            return losses - losses.detach()

    options = {"signals": {"reward": {"mode": "max", "on_spike": "observe"}}}
    job = Silent(hot_from=70, epochs=6, before_batch=reward)
    job.train(tmp_path, recovery={"signal": "reward"}, **options)
    assert lines_of(tmp_path, "return")[0]["signal"] == "reward"
    assert job.final_loss() < GOOD_LOSS


@pytest.mark.parametrize(
    ("loss_of", "error", "words"),
    [
        (lambda out: out.expand(8, 3), spikeguard.InputError, r"shape \(8, 3\).*8 samples"),
        (lambda out: out[:5], spikeguard.InputError, "give select"),
        (lambda out: 1.5, spikeguard.InputError, "returned float"),
        (lambda out: out.detach(), spikeguard.InputError, "no gradient"),
        (lambda out: {}["labels"], KeyError, "labels"),
    ],
)
def test_a_bad_loss_function_costs_nothing_but_its_error(loss_of, error, words):
    model = new_model()
    with spikeguard.Guard(model, torch.optim.Adam(model.parameters()), recover=True) as guard:
        batch = next(guard_batches := guard.batches(DataLoader(new_data(), 8)))
        before = [*frozen(model), torch.get_rng_state()]
        with pytest.raises(error, match=words):
            guard.run(lambda each: loss_of(model(each[1])), batch)
        assert_same([*frozen(model), torch.get_rng_state()], before)
        assert guard.position.batch == 0
        guard_batches.close()


def test_an_error_under_older_weights_leaves_the_present_ones(tmp_path):
    class Failing(Job):
        def loss_of(self, batch):
            if torch.is_grad_enabled():
                self.weights = [each.clone() for each in self.inner.parameters()]
                return super().loss_of(batch)
            raise KilledError

    job = Failing({411: math.nan})
    with pytest.raises(KilledError):
        job.train(tmp_path)
    assert job.verdicts
    assert_same(list(job.inner.parameters()), job.weights)


def test_what_cannot_be_guarded_is_refused():
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters())
    with refused("recovery.signal is reward, but must be named"):
        spikeguard.Guard(model, optimizer, recover=True, recovery={"signal": "reward"})
    guard = spikeguard.Guard(model, optimizer, recover=True)
    with refused("use step or run"):
        guard.check()
    guard = spikeguard.Guard(model, optimizer, recover=True, on_spike="rollback")
    with refused("rollback must read the data again"):
        guard.run(model, torch.ones(2, 4))
    guard = spikeguard.Guard(model, optimizer, snapshot_every=5)
    with refused("not an iterator"):
        next(guard.batches(iter([1])))
