"""What one verdict does to a model, in one process."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from toy import (
    LENIENT,
    Run,
    assert_same,
    excluded_in,
    frozen,
    loss_of,
    new_data,
    new_model,
    refused,
)

import spikeguard

BATCH = new_data()[:16]


def guarded(warm=10, optimizer=torch.optim.AdamW, **options):
    model = new_model()
    stepper = optimizer(model.parameters(), lr=0.001)
    guard = spikeguard.Guard(model, stepper, **(LENIENT | options))
    for _ in range(warm):
        assert guard.step(backward(model)).applied
    return model, stepper, guard


def backward(model, fault=None):
    loss = loss_of(model, BATCH, fault)
    loss.backward()
    return loss


def double_norm(tensors):
    return math.hypot(*(float(each.to_dense().double().norm()) for each in tensors))


def test_a_healthy_run_is_bit_equal_to_an_unguarded_one(tmp_path):
    run = Run().train(directory=tmp_path, checkpoint_every=5)
    assert run.events() == []
    assert_same(run.state(), Run().train_unguarded().state())


@pytest.mark.parametrize("fault", ["nan-loss", "nan-grad", "spike"])
def test_a_skip_leaves_everything_as_it_was_when_the_batch_was_drawn(fault, tmp_path):
    run = Run()
    guard = run.new_guard(directory=tmp_path)

    def everything():
        return [run.state(), torch.get_rng_state(), random.getstate(), np.random.get_state()[2]]

    for index, batch in enumerate(guard.batches(run.loader)):
        before = everything()
        random.random(), np.random.rand()
        loss = loss_of(run.model, batch, fault if index == 12 else None)
        loss.backward()
        assert guard.step(loss).applied is (index != 12)
        if index == 12:
            assert_same(everything(), before)
            assert all(each.grad is None for each in run.model.parameters())
    assert excluded_in(tmp_path) == [12]
    assert run.model.eval()(BATCH[1]).isfinite().all()


def test_buffers_are_restored_without_batches_too():
    model, optimizer, guard = guarded()
    before = frozen(model, optimizer)
    assert not guard.step(backward(model, "nan-loss")).applied
    assert_same(frozen(model, optimizer), before)


def test_a_first_skip_keeps_buffers_that_were_loaded_after_the_guard_was_made():
    trained = frozen(guarded()[0])
    model, _, guard = guarded(warm=0)
    model.load_state_dict(trained[0])
    model.eval()
    assert not guard.step(backward(model, "nan-loss")).applied
    assert_same(frozen(model), trained)


def test_a_buffer_that_the_forward_pass_replaces_is_put_back():
    model, _, guard = guarded()
    before = model[1].running_mean.clone()
    model[1].running_mean = model[1].running_mean + 1
    guard.step(backward(model, "nan-loss"))
    assert torch.equal(model[1].running_mean, before)


def test_a_compiled_model_keeps_its_names_and_can_be_searched():
    model = torch.compile(new_model(), backend="eager")
    guard = spikeguard.Guard(model, torch.optim.SGD(model.parameters()))
    model.get_parameter("_orig_mod.4.bias").register_hook(lambda gradient: gradient / 0)
    (event,) = guard.step(lambda: backward(model)).events
    assert event.parameters == "4.bias"
    assert event.origin.endswith("the gradient of 4.bias")


def test_zero_equals_a_step_on_the_cleaned_gradients():
    states = []
    for bad in ([math.inf, math.nan], [0.0, 0.0]):
        model, optimizer, guard = guarded(on_non_finite_gradient="zero")
        loss = backward(model)
        model[0].weight.grad[0, :2] = torch.tensor(bad)
        verdict = guard.step(loss)
        assert (verdict.applied, verdict.action) == (True, "zero" if bad[0] else "observe")
        states.append(frozen(model, optimizer))
    assert_same(*states)


def test_weights_that_zero_spoils_are_caught_and_never_saved(tmp_path, caplog):
    model = nn.Linear(4, 1).half()
    optimizer = torch.optim.Adam(model.parameters())
    guard = spikeguard.Guard(
        model, optimizer, on_spike="zero", directory=tmp_path, checkpoint_every=1
    )
    verdicts = []
    for index in guard.batches(range(2)):
        loss = model(BATCH[1].half()).square().mean()
        loss.backward()
        if index == 0:
            model.weight.grad[0, 0] = math.inf
        verdicts.append(guard.step(loss))
    assert "weights" in [event.signal for event in verdicts[1].events]
    assert verdicts[1].rollback.to_batch == 0
    assert "no checkpoint at step 1" in caplog.text
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("bad", [0, 1, 3])
def test_nan_in_one_micro_batch_drops_the_whole_update(bad):
    model, optimizer, guard = guarded()
    before = frozen(model, optimizer)
    for micro_batch in range(4):
        guard.observe(backward(model, "nan-loss" if micro_batch == bad else None))
    assert guard.step().events[0].micro_batch == bad
    assert_same(frozen(model, optimizer), before)
    assert guard.step(backward(model)).events == []


def test_one_nan_gradient_is_named_before_clipping_spreads_it():
    model, _, guard = guarded(max_grad_norm=0.1)
    loss = backward(model)
    model[4].weight.grad[0, 3] = math.nan
    verdict = guard.step(loss)
    assert (verdict.applied, [event.parameters for event in verdict.events]) == (
        False,
        ["4.weight"],
    )


def test_clipping_matches_torch():
    model, _, guard = guarded(max_grad_norm=0.1)
    guard.observe(backward(model))
    twin = copy.deepcopy(model)
    for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.grad = mine.grad.clone()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
    assert guard.check().grad_norm == pytest.approx(float(norm), rel=1e-6)
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad, rtol=1e-6, atol=0)


def test_a_gradient_spike_is_clipped_to_the_limit_and_its_parameter_named():
    model, _, guard = guarded()
    guard.observe(backward(model))
    model[0].weight.grad *= 1e6
    verdict = guard.check()
    (event,) = verdict.events
    assert (verdict.applied, verdict.action, event.parameters) == (True, "clip", "0.weight (100%)")
    assert double_norm(each.grad for each in model.parameters()) == pytest.approx(event.limit)


def test_raise_records_and_undoes_the_batch_and_the_guard_goes_on(tmp_path):
    model, optimizer, guard = guarded(on_spike="raise", lookback=2, directory=tmp_path)
    before = frozen(model, optimizer)
    with pytest.raises(spikeguard.TrainingSpikeException, match="batch 10") as caught:
        guard.step(backward(model, "spike"))
    assert pickle.loads(pickle.dumps(caught.value)).verdict.action == "raise"
    assert excluded_in(tmp_path) == [8, 9, 10]
    assert_same(frozen(model, optimizer), before)
    assert guard.step(backward(model)).applied


def test_observe_reports_and_steps(caplog):
    model, _, guard = guarded(on_spike="observe")
    assert guard.step(backward(model, "spike")).applied
    assert "batch 10: loss" in caplog.text


@pytest.mark.parametrize("period", [1, 2])
def test_endless_nan_gradients_end_the_run(period):
    run = Run(dict.fromkeys(range(0, 800, period), "nan-grad"), epochs=100)
    with pytest.raises(spikeguard.TrainingSpikeException, match="budget"):
        run.train()
    assert run.events()[0].batch == 0


def test_a_signal_of_your_own_is_judged():
    model, _, guard = guarded(warm=0, signals={"accuracy": {"mode": "max"}})
    applied = [
        guard.step(backward(model), signals={"accuracy": torch.tensor(value)}).applied
        for value in [0.9] * 20 + [0.1]
    ]
    assert applied == [True] * 20 + [False]


def test_the_norm_is_that_of_dense_doubles_whatever_the_layout():
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
            "table": nn.Embedding(9, 4, sparse=True),
            "first": nn.Linear(4, 4).bfloat16(),
            "tied": nn.Linear(4, 4).bfloat16(),
            "unused": nn.Linear(4, 4),
            "empty": nn.ParameterList([torch.empty(0)]),
        }
    )
    model.tied.weight = model.first.weight
    dense = [each for each in model.parameters() if each is not model.table.weight]
    optimizers = [torch.optim.SGD(dense), torch.optim.SparseAdam(model.table.parameters())]
    guard = spikeguard.Guard(model, optimizers, max_grad_norm=0.5)
    hidden = model.tied(model.first(model.table(torch.tensor([1, 1, 5])).bfloat16()))
    loss = hidden.float().sum() + model.conv(torch.ones(1, 3, 5, 5)).sum() + model.empty[0].sum()
    loss.backward()

    def norm():
        return double_norm(each.grad for each in model.parameters() if each.grad is not None)

    assert norm() == pytest.approx(guard.check().grad_norm, rel=1e-6)
    assert norm() == pytest.approx(0.5, rel=0.01)


def test_tensors_that_the_engine_cannot_read_go_through_torch():
    strided = torch.tensor([1e200, 7, math.nan, 7, 1e200, 7], dtype=torch.float64)[::2]
    assert spikeguard.scan([torch.ones(1), strided]) == (pytest.approx(2**0.5 * 1e200), 1, 1)
    assert spikeguard.scan(torch.tensor([3 + 4j]).conj()).norm == 5


def test_a_parameter_group_that_is_added_later_is_guarded():
    model = new_model()
    optimizer = torch.optim.SGD(model[4].parameters())
    guard = spikeguard.Guard(model, optimizer)
    optimizer.add_param_group({"params": model[0].parameters()})
    loss = backward(model)
    model[0].bias.grad[0] = math.nan
    assert guard.step(loss).events[0].parameters == "0.bias"


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_backs_off_and_grows_as_it_does_unguarded(fused, tmp_path):
    def train(use_guard):
        model = new_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16, growth_interval=5)
        guard = spikeguard.Guard(model, optimizer, scaler=scaler, directory=tmp_path, **LENIENT)
        scales, verdicts = [], []
        for index in range(20):
            loss = loss_of(model, BATCH)
            scaler.scale(loss).backward()
            if index in (7, 8, 9):
                model[0].weight.grad[0, 0] = math.inf
            if use_guard:
                verdicts.append(guard.step(loss))
            else:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return frozen(model, optimizer), scales, verdicts

    state, scales, verdicts = train(use_guard=True)
    assert [verdict.batch for verdict in verdicts if verdict.overflow] == [7, 8, 9]
    assert not any(verdict.events for verdict in verdicts)
    assert verdicts[0].grad_norm < 100
    assert scales[9] == scales[6] / 8 == scales[14] / 2
    assert_same((state, scales), train(use_guard=False)[:2])
    assert excluded_in(tmp_path) == []


def test_a_skip_leaves_the_scaler_alone_and_a_stuck_scaler_ends_the_run():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    model, _, guard = guarded(warm=0, scaler=scaler, budget={"in_a_row": 2, "share": 1})

    def step(fault):
        loss = loss_of(model, BATCH, fault)
        scaler.scale(loss).backward()
        return guard.step(loss)

    assert (step("nan-loss").action, scaler.get_scale()) == ("skip", 8)
    assert step(None).applied
    assert [step("nan-grad").overflow for _ in range(5)] == [True] * 3 + [False] * 2
    with pytest.raises(spikeguard.TrainingSpikeException, match="in a row"):
        step("nan-grad")


def test_a_function_is_run_again_to_find_the_origin():
    model, optimizer, guard = guarded()
    before = frozen(model, optimizer)
    (event,) = guard.step(lambda: backward(model, "nan-grad")).events
    assert "SqrtBackward0" in event.origin
    assert event.origin in str(event)
    assert_same(frozen(model, optimizer), before)


def test_a_fault_that_does_not_come_back_is_applied_as_if_it_never_was(tmp_path):
    states = []
    for faults in (["nan-loss", None], [None]):
        model, optimizer, guard = guarded(directory=tmp_path)
        verdict = guard.step(lambda: backward(model, faults.pop(0)))  # noqa: B023
        assert verdict.applied
        assert all(event.transient for event in verdict.events)
        states.append((frozen(model, optimizer), bool(verdict.events)))
    assert_same(states[0][0], states[1][0])
    assert (states[0][1], excluded_in(tmp_path)) == (True, [])


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_one_of_several_processes_refuses_to_decide_alone(variable, monkeypatch):
    monkeypatch.setenv(variable, "2")
    with refused(f"one of 2 .{variable}"):
        guarded()
    guarded(communicator="single")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_spike": "ignore"}, "on_spike"),
        ({"threshold": 3}, "threshold"),
        ({"on_spike": "rollback"}, "needs checkpoint_every"),
        ({"checkpoint_every": 5}, "directory"),
        ({"checkpoint_every": 0.5}, "checkpoint_every is 0.5"),
        ({"directory": 7}, "directory is 7"),
        ({"directory": "/dev/null/run"}, "/dev/null/run"),
        ({"gradients": "mine"}, "gradients is 'mine'"),
        ({"communicator": "nccl"}, "communicator is 'nccl'"),
        ({"deadline": 0}, "deadline is 0"),
        ({"data_order": {"sed": 1}}, "sed"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with refused(message):
        guarded(**options)


def test_misuse_is_named():
    _, _, guard = guarded(warm=0)
    with refused("one number"):
        guard.step(torch.ones(2))
    with refused("'accuracy' is not named"):
        guard.observe(signals={"accuracy": 1})
    with refused("accumulate=n"):
        list(guard.batches(range(3)))
    guard.close()
    with pytest.raises(spikeguard.Error, match="closed"):
        guard.step(1.0)


def test_a_function_that_raises_leaves_the_batch_as_it_is_for_another_try():
    def out_of_memory():
        raise MemoryError

    run = Run()
    guard = run.new_guard()
    batch = next(guard.batches(run.loader))
    drawn = torch.get_rng_state()
    loss_of(run.model, batch).backward()
    with pytest.raises(MemoryError):
        guard.step(out_of_memory)
    assert run.model[0].weight.grad.any()
    assert not guard.step(math.nan).applied
    assert torch.equal(torch.get_rng_state(), drawn)


def test_a_signal_from_a_hook_on_the_step_counts_for_the_next_batch():
    run = Run()
    guard = run.new_guard(signals={"size": {}})
    run.optimizer.register_step_post_hook(lambda *_: guard.observe(signals={"size": math.nan}))
    assert [guard.step(1.0).applied for _ in range(2)] == [True, False]


def test_a_step_that_is_interrupted_has_its_row(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = Run()
    guard = run.new_guard(directory=tmp_path)
    run.optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        guard.step(1.0)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 2


def test_a_guard_can_be_closed_in_the_loop_once_it_has_stopped():
    guard = Run().new_guard()
    guard.request_stop()
    for _ in guard.batches("abc"):
        guard.step(1.0)
        guard.close()
    assert guard.stopped
