"""A run whose device goes ahead of the verdicts must be the run whose host decides first."""

import csv
import math
import threading
from functools import partial, wraps
from itertools import chain, repeat
from types import MethodType
from unittest import mock

import pytest
import torch
from device_toy import DEVICE, Job, counting, fused_adamw, without_tallies
from saving_toy import DATA, STORES, guard_for, harming, train
from torch import nn
from toy import assert_same, excluded_in, frozen

import spikeguard

FAULTS = {0: "nan-grad", 9: "nan-loss", 20: "spike", 31: "nan-grad", 40: "large-grad", 50: "hard"}
# On a GPU, so large that a copy is still under way when the steps go on.
WIDTH = 4096 if DEVICE.type == "cuda" else 512
OPTIMIZERS = {
    "fused AdamW": fused_adamw,
    "fused Adam": partial(torch.optim.Adam, lr=0.01, amsgrad=True, fused=True),
    "fused SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.1, fused=True),
    "AdamW": partial(torch.optim.AdamW, lr=0.01),
}


def compare(job, folder=None, **options):
    """Returns how many steps were queued ahead of their verdicts."""
    with without_tallies():
        job.train(directory=folder and folder / "host", **options)
    expected = job.state(), repr(job.verdicts), job.learnt
    with counting() as counts:
        job.train(directory=folder and folder / "device", **options)
    assert_same((job.state(), repr(job.verdicts), job.learnt), expected)
    return counts["ahead"]


class TestSteps:
    @pytest.mark.parametrize("name", OPTIMIZERS)
    @pytest.mark.parametrize("max_norm", [None, 0.3])
    def test_with_faults_both_give_the_same_bits(self, name, max_norm):
        job = Job(FAULTS, optimizer_of=OPTIMIZERS[name])
        ahead = compare(job, max_grad_norm=max_norm)
        assert {0, 9, 20, 31} <= set(job.refused())
        assert ahead > 50 if "fused" in name else ahead == 0

    @pytest.mark.parametrize(
        "options",
        [
            {"watch": True},
            {"on_non_finite_gradient": "zero"},
            {"grad_norm": {"on_spike": "clip"}},
            {"loss": {"mode": "max"}, "budget": {"in_a_row": 100, "share": 1}},
            {"gradients": "replicated"},
            {"gradients_in_place": True},
        ],
        ids=str,
    )
    def test_so_they_do_under_other_options(self, options):
        faults = {20: "spike", 40: "large-grad"} if "watch" in options else FAULTS
        assert compare(Job(faults), max_grad_norm=0.3, **options) > 20

    def test_and_for_a_caller_that_steps(self):
        assert compare(Job(FAULTS, call="check"), max_grad_norm=0.3) == 0

    def test_a_healthy_run_is_the_unguarded_one(self):
        assert_same(Job().train().state(), Job().train_unguarded().state())

    def test_a_skipped_batch_leaves_no_trace(self):
        guarded = Job({20: "nan-loss"}).train()
        assert_same(guarded.state(), Job().train_unguarded(without=[20]).state())

    def test_an_optimizers_hook_sees_only_the_steps_that_are_made(self):
        calls = []

        def optimizer_of(parameters):
            optimizer = fused_adamw(parameters)
            optimizer.register_step_post_hook(lambda *_: calls.append(None))
            return optimizer

        job = Job({20: "nan-loss"}, optimizer_of=optimizer_of).train()
        assert len(calls) == job.steps - 1

    @pytest.mark.parametrize("is_under_the_scheduler", [False, True])
    def test_so_does_a_wrapper_of_its_step(self, is_under_the_scheduler):
        calls = []

        def wrapped(optimizer):
            step = optimizer.step
            counted = wraps(step)(lambda _: calls.append(step()))
            optimizer.step = MethodType(counted, optimizer)
            return optimizer

        job = Job({20: "nan-loss"})
        if is_under_the_scheduler:
            job.optimizer_of = lambda parameters: wrapped(fused_adamw(parameters))
        job.prepare()
        if not is_under_the_scheduler:
            wrapped(job.optimizer)
        job.new_guard()
        assert sum(job.train_on(batch).applied for batch in job.data) == len(calls) == 59

    def test_an_optimizer_that_fails_does_so_after_the_verdict(self):
        job = Job().prepare()
        guard = job.new_guard()
        for batch in job.data[:6]:
            job.train_on(batch)
        failing = mock.patch.object(torch, "_fused_adamw_", side_effect=RuntimeError("no kernel"))
        with failing, pytest.raises(RuntimeError, match="no kernel"):
            job.train_on(job.data[6])
        assert guard.position.step == 7

    def test_a_parameter_in_anothers_place_is_guarded(self):
        job = Job().prepare()
        guard, new = job.new_guard(), nn.Parameter(torch.ones(3, device=DEVICE))
        job.train_on(job.data[0])
        job.optimizer.param_groups[0]["params"][0], new.grad = new, torch.full_like(new, math.nan)
        assert not guard.step(job.backward(job.data[1])).applied

    def test_logged_tensors_reach_the_rows_of_dropped_and_excluded_batches(self, tmp_path):
        job = Job().prepare()
        spikeguard.exclude(tmp_path / "excluded.jsonl", 4)
        with job.new_guard(
            directory=tmp_path / "run", excluded=tmp_path / "excluded.jsonl"
        ) as guard:
            with pytest.raises(TypeError):
                guard.log({3: torch.ones((), device=DEVICE)})
            for batch in guard.batches(job.data[:7]):
                guard.drop("why") if guard.position.batch == 2 else job.train_on(batch)
                guard.log({"next": torch.tensor(guard.position.batch, device=DEVICE)})
        rows = csv.DictReader((tmp_path / "run/metrics.csv").open())
        assert [row["next"] for row in rows] == ["", "1", "2", "3", "4", "", "6"]

    def test_a_parameters_first_step_is_not_queued_ahead(self):
        job = Job().prepare()
        late = job.model[0].weight.requires_grad_(False)
        guard = job.new_guard()
        for batch in job.data[:6]:
            guard.step(job.backward(batch))
        late.requires_grad_(True)
        assert not guard.step(job.backward(job.data[6]) * math.nan).applied
        assert late not in job.optimizer.state

    @pytest.mark.parametrize(("name", "steps"), [("fused AdamW", 7), ("AdamW", 6)])
    def test_an_interrupt_during_the_wait_leaves_a_whole_step_or_none(self, name, steps):
        job = Job(optimizer_of=OPTIMIZERS[name]).prepare()
        guard = job.new_guard()
        for batch in job.data[:6]:
            guard.step(job.backward(batch))
        scan = guard._guarded.gradients.group_scan
        engine = mock.Mock(wraps=scan.engine)
        engine.finish.side_effect = chain([KeyboardInterrupt], repeat(mock.DEFAULT))
        with mock.patch.object(scan, "_scan", engine), pytest.raises(KeyboardInterrupt):
            guard.step(job.backward(job.data[6]))
        assert guard.position.step == job.scheduler.last_epoch == steps
        assert {int(each["step"]) for each in job.optimizer.state.values()} == {steps}
        job.optimizer.zero_grad()
        loss = job.backward(job.data[7])
        assert guard.step(loss).loss == loss.item()

    def test_a_weight_that_is_refused_spoils_no_later_batch(self):
        job = Job().prepare()
        guard = job.new_guard()
        with pytest.raises(spikeguard.InputError, match="weight of loss is -1"):
            guard.step(job.backward(job.data[0]), torch.tensor(-1, device=DEVICE))
        loss = job.backward(job.data[1])
        assert guard.step(loss).loss == loss.item()

    def test_a_new_thread_can_scan(self):
        values, norms = torch.full((16,), 2.0, device=DEVICE), []
        thread = threading.Thread(target=lambda: norms.append(spikeguard.scan(values).norm))
        thread.start()
        thread.join()
        assert norms == [8]


class TestScaler:
    def test_overflows_are_no_events_and_the_bits_are_the_same(self):
        job = Job({30: "nan-loss"}, half=True)
        assert compare(job, max_grad_norm=0.3) > 40
        overflows = [each for each in job.verdicts if each.overflow]
        assert overflows
        assert job.scaler.get_scale() == 2.0 ** (19 - len(overflows))
        assert [each.batch for each in job.verdicts if each.events and not each.applied] == [30]

    def test_a_healthy_run_is_the_one_that_the_scaler_steps(self):
        job = Job(half=True, optimizer_of=OPTIMIZERS["AdamW"])
        expected = job.train().state()
        for batch in job.prepare().data:
            job.backward(batch)
            scale = job.scaler.get_scale()
            job.scaler.step(job.optimizer)
            job.scaler.update()
            if job.scaler.get_scale() == scale:
                job.scheduler.step()
            job.optimizer.zero_grad()
        assert_same(job.state(), expected)


class TestSnapshots:
    def test_a_rollback_is_exact(self):
        job = Job({26: "bad-update"})
        assert compare(job, snapshot_every=4) > 40
        assert_same(job.state(), Job().train_unguarded(without=job.abandoned()).state())

    def test_a_large_copy_that_is_still_under_way_is_not_overtaken(self):
        def weights_after(spoilt_batch, left_out):
            torch.manual_seed(0)
            model = nn.Linear(WIDTH, WIDTH, bias=False, device=DEVICE)
            inputs = torch.arange(float(WIDTH), device=DEVICE)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            with spikeguard.Guard(model, optimizer, snapshot_every=2) as guard:
                for batch in guard.batches(range(12)):
                    if batch == left_out:
                        guard.step(1.0)
                        continue
                    loss = model(inputs.add(batch).sin()).square().mean()
                    loss.backward()
                    if guard.step(loss).applied and batch == spoilt_batch:
                        model.weight.detach()[5, 7] = math.nan
            return model.weight

        assert torch.equal(weights_after(6, None), weights_after(None, 6))

    @pytest.mark.parametrize("store", [*STORES, "memory"])
    def test_a_rollback_to_any_store_is_exact(self, store, tmp_path):
        def run(store, folder, **options):
            torch.manual_seed(0)
            model = nn.Sequential(
                nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
            ).to(DEVICE)
            optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)
            data = [(inputs.to(DEVICE), targets.to(DEVICE)) for inputs, targets in DATA]
            guard = guard_for(model, optimizer, store, folder, **options)
            train(guard, model, 2, data=data, after=harming(model[2].bias, 17))
            return frozen(model, optimizer)

        assert_same(run(store, tmp_path), run("memory", None, excluded=tmp_path, snapshot_every=0))
        assert 17 in excluded_in(tmp_path)

    def test_a_resume_from_a_checkpoint_is_exact(self, tmp_path):
        options = {"checkpoint_every": 10, "max_grad_norm": 0.3}
        whole = Job(FAULTS).train(directory=tmp_path / "whole", **options)
        job = Job(FAULTS).prepare()
        with job.new_guard(directory=tmp_path / "cut", **options) as guard:
            for batch in guard.batches(job.data):
                if job.train_on(batch).batch == 35:
                    break
        resumed = Job(FAULTS).train(directory=tmp_path / "cut", **options)
        assert resumed.verdicts[0].batch > 30
        assert_same((resumed.state(), resumed.learnt), (whole.state(), whole.learnt))


class TestRecover:
    def test_a_healthy_run_is_the_unguarded_one(self):
        job = Job(call="run", steps=120)
        assert compare(job, recover=True) > 90
        assert_same(job.state(), Job(steps=120).train_unguarded().state())

    def test_a_broken_sample_is_dropped(self, tmp_path):
        job = Job({30: "sample", 45: "hard"}, call="run")
        assert compare(job, tmp_path, recover=True, max_grad_norm=0.3) > 30
        assert (job.verdicts[30].applied, job.verdicts[30].dropped_samples) == (True, 1)

    @pytest.mark.parametrize("call", ["run", "step"])
    def test_a_rate_that_is_too_high_is_capped(self, call, tmp_path):
        job = Job(call=call, steps=160, hot_from=70)
        assert compare(job, tmp_path, recover=True) > 100
        assert any(each.rollback for each in job.verdicts)
        assert job.verdicts[-1].lr_scale < 0.1
        assert job.verdicts[-1].loss < job.verdicts[0].loss / 4
        # A second run follows the record, with its caps.
        state = job.state()
        assert_same(job.train(directory=tmp_path / "device", recover=True).state(), state)
