"""Two ranks whose gradients the guard averages itself, under torchrun and under mpirun."""

import math
import os
import signal
import warnings
from itertools import chain

import numpy as np
import pytest
import torch
from jobs import run_cases
from torch.utils.data import DistributedSampler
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


def weights_of(run):
    return [each.detach() for each in run.inner.parameters()]


def summary(run):
    return [(each.applied, each.action, str(each.events)) for each in run.verdicts.values()]


def check_faults_on_each_rank(job, wrap=None):
    """A loss names its rank. A gradient does too, unless the model has averaged it already."""
    faults = {9: ("nan-loss", 0), 12: ("nan-loss", 1), 15: ("spike", 0), 18: ("spike", 1)}
    faults[21] = ("nan-grad", 1)
    mine = {batch: kind for batch, (kind, rank) in faults.items() if rank == job.rank}
    options = {"directory": job.folder, "communicator": job.communicator}
    run = Run(mine, rank=job.rank, wrap=wrap).train(**options)
    assert excluded_in(job.folder) == sorted(faults)
    assert_same(*job.share(summary(run)))
    for batch, (kind, rank) in faults.items():
        if kind != "nan-grad" or wrap is None:
            assert run.verdicts[batch].events[0].ranks == [rank]

    restarted = Run(mine, rank=job.rank, wrap=wrap).train(**options)
    assert restarted.events() == []
    assert_same(restarted.state(), run.state())
    return run


def check_uneven_streams(job, wrap=None):
    for lengths in ([10, 13], [13, 0], [3, 3]):
        for make in (list, iter):
            run = Run(rank=job.rank, wrap=wrap)
            guard = run.new_guard(communicator=job.communicator)
            for batch in guard.batches(make([new_data()[:8]] * lengths[job.rank])):
                loss = loss_of(run.model, batch)
                loss.backward()
                guard.step(loss)
            assert guard.position == spikeguard.Position(min(lengths), min(lengths), 1, 0)
            guard.close()


def check_rollback(job, wrap=None):
    options = {"communicator": job.communicator, "rollback": {"lookback": 3}}
    run = Run({21: "bad-update"}, epochs=5, rank=job.rank, wrap=wrap)
    run.train(directory=job.folder, checkpoint_every=3, **options)
    assert 21 in excluded_in(job.folder)
    fresh = Run(epochs=5, rank=job.rank, wrap=wrap).train(excluded=job.folder, **options)
    assert_same(fresh.state(), run.state())


def check_sigterm(job, wrap=None):
    options = {"directory": job.folder, "checkpoint_every": 100, "communicator": job.communicator}
    run = Run(rank=job.rank, wrap=wrap)
    with run.new_guard(**options) as guard:

        def terminate(*_):
            if job.rank == 1 and guard.position.batch == 10:
                os.kill(os.getpid(), signal.SIGTERM)

        run.inner[0].register_forward_hook(terminate)
        default = signal.signal(signal.SIGTERM, lambda *_: guard.request_stop())
        run.train_with(guard)
        signal.signal(signal.SIGTERM, default)
    assert (guard.stopped, run.position.batch) == (True, 11)
    assert run.verdicts[10].reason == "rank 1 asked to stop"

    resumed = Run(rank=job.rank, wrap=wrap).train(**options)
    assert min(resumed.samples) == 11
    whole = Run(rank=job.rank, wrap=wrap).train(communicator=job.communicator)
    assert_same(resumed.state(), whole.state())


def case_a_fault_on_each_rank_in_turn(job):
    assert_same(*job.share(weights_of(check_faults_on_each_rank(job))))


def case_uneven_streams(job):
    check_uneven_streams(job)


def case_rollback(job):
    check_rollback(job)


def case_sigterm_to_one_rank(job):
    check_sigterm(job)


def case_ranks_start_equal_and_average_whatever_gradients_they_have(job):
    model = new_model(seed=job.rank)
    model.append(torch.nn.Embedding(3, 2, sparse=True))
    model[4].bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    with spikeguard.Guard(model, optimizer, communicator=job.communicator) as guard:
        assert_same(*job.share(frozen(model)))
        model[4].bias.grad = torch.full((1,), 2.0 + 4 * job.rank).bfloat16()
        if job.rank == 1:
            model[0].bias.grad = torch.full((16,), 1.5)
            model[5](torch.tensor([1])).sum().backward()
        assert guard.check().grad_norm == pytest.approx(math.hypot(4, 3, 0.5, 0.5))
    assert (model[0].weight.grad, model[5].weight.grad.is_sparse) == (None, True)


def case_a_rank_with_every_label_masked_is_no_event(job):
    run = Run(rank=job.rank)
    with run.new_guard(communicator=job.communicator) as guard:
        labels = torch.tensor(float(job.rank))
        loss = loss_of(run.model, new_data()[:8]) * labels / labels
        loss.backward()
        verdict = guard.step(loss, weight=labels)
    assert (verdict.applied, verdict.events) == (True, [])
    assert verdict.loss == job.share(loss.item())[1]
    assert all(each.isfinite().all() for each in weights_of(run))


def case_an_overflow_on_one_rank_backs_off_all_scalers(job):
    run, scaler = Run(rank=job.rank), torch.amp.GradScaler("cpu", init_scale=8.0)
    with run.new_guard(communicator=job.communicator, scaler=scaler) as guard:
        loss = loss_of(run.model, new_data()[:8], "nan-grad" if job.rank else None)
        scaler.scale(loss).backward()
        assert (guard.step(loss).overflow, scaler.get_scale()) == (True, 4)


def case_gradients_of_every_type_are_summed_without_loss(job):
    values = {torch.half: 2**-24, torch.bfloat16: 2**-133, torch.double: 1e-300, torch.cfloat: 1j}
    model = torch.nn.ParameterList(torch.zeros(3, dtype=dtype) for dtype in values)
    for parameter in model:
        parameter.grad = torch.full_like(parameter, values[parameter.dtype])
    optimizer = torch.optim.SGD(model.parameters())
    with spikeguard.Guard(model, optimizer, communicator=job.communicator) as guard:
        assert guard.check().applied
    assert [parameter.grad.tolist() for parameter in model] == [3 * [v] for v in values.values()]


def case_frozen_parameters_of_any_type_start_equal(job):
    model = torch.nn.Linear(2, 1)
    for name, dtype in {"half": torch.half, "codes": torch.int8, "mask": torch.bool}.items():
        value = torch.full((2, 3), job.rank, dtype=dtype).t()
        setattr(model, f"frozen_{name}", torch.nn.Parameter(value, requires_grad=False))
    optimizer = torch.optim.SGD([model.weight])
    spikeguard.Guard(model, optimizer, communicator=job.communicator).close()
    assert_same(*job.share(model.state_dict()))
    assert not model.frozen_codes.any()


def case_frozen_memory_is_never_written_and_a_ranks_own_head_is_left_alone(job):
    job.folder.mkdir(exist_ok=True)
    np.save(file := job.folder / f"{job.rank}.npy", np.full((4, 2), job.rank, np.float32))
    with warnings.catch_warnings(action="ignore"):
        mapped = torch.from_numpy(np.load(file, mmap_mode="r"))
    model = torch.nn.Linear(2, 1)
    model.mapped = torch.nn.Parameter(mapped, requires_grad=False)
    model.expanded = torch.nn.Parameter(torch.full((1,), job.rank).expand(5), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight])
    spikeguard.Guard(model, optimizer, communicator=job.communicator).close()
    assert not model.mapped.any()
    assert not model.expanded.any()

    model.head = torch.nn.Parameter(torch.full((1 + job.rank,), float(job.rank)))
    spikeguard.Guard(model, optimizer, communicator=job.communicator).close()
    assert model.head.tolist() == (1 + job.rank) * [job.rank]


def case_a_closure_that_follows_no_check_is_not_collective(job):
    run, losses = Run(rank=job.rank), []
    with run.new_guard(communicator=job.communicator):
        if job.rank == 0:
            losses.append(run.optimizer.step(lambda: 3.0))
    assert losses == ([] if job.rank else [3.0])


def check_lbfgs(job, wrap):
    """Two ranks with a line search must end where one process with all the data does."""

    def train(ranks, by_hand, **options):
        torch.manual_seed(0)
        inner = torch.nn.Linear(4, 1).double()
        model = wrap(inner) if len(ranks) == 1 else inner
        inputs = torch.cat([new_data(seed=rank).tensors[1] for rank in ranks]).double()
        optimizer = torch.optim.LBFGS(inner.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = (model(inputs) - inputs.sum(1, keepdim=True).tanh()).square().mean()
            loss.backward()
            return loss

        with spikeguard.Guard(model, optimizer, **options) as guard:
            if by_hand:
                guard.observe(closure())
                assert guard.check().applied
                optimizer.step(closure=closure)
            else:
                assert guard.step(closure).applied
        return inner.weight.detach()

    expected = train([0, 1], by_hand=True, communicator="single")
    for by_hand in (False, True):
        weight = train([job.rank], by_hand, communicator=job.communicator)
        assert_same(*job.share(weight))
        assert torch.allclose(weight, expected, rtol=1e-9, atol=0)


def case_lbfgs_steps_on_the_data_of_all_ranks(job):
    check_lbfgs(job, lambda model: model)


def case_a_batch_that_one_rank_drops_is_skipped_on_all(job):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters())
    with spikeguard.Guard(model, optimizer, communicator=job.communicator, recover=True) as guard:
        for batch in guard.batches([new_data()[:8]] * 3):
            if (job.rank, guard.position.batch) == (1, 1):
                guard.drop("out of memory")
            else:
                guard.run(lambda batch: loss_of(model, batch), batch)
        assert (guard.position.batch, guard.position.step) == (3, 2)


def case_all_ranks_raise(job):
    with pytest.raises(spikeguard.TrainingSpikeException, match="on rank 1") as caught:
        Run({9: "spike"} if job.rank else {}, rank=job.rank).train(
            communicator=job.communicator, on_spike="raise"
        )
    assert caught.value.verdict.batch == 9


def case_a_rank_that_keeps_failing_is_pointed_at(job):
    faults = dict.fromkeys((5, 10, 15), "nan-grad") if job.rank else {}
    with pytest.MonkeyPatch.context() as patch:
        told = []
        patch.setattr(spikeguard._errors, "report", told.append)
        run = Run(faults, rank=job.rank).train(communicator=job.communicator)
    assert len(told) == (0 if job.rank else 4)
    assert job.rank or f"rank 1 on host {run.events()[0].host}" in told[-1]


def case_a_bad_start_is_refused_on_all_ranks(job):
    for options, message in [
        ({"loss": {"window": 50 + job.rank}}, "rank 1: the option loss.window"),
        ({"lookback": -job.rank}, "rank 1: lookback is -1"),
        ({"directory": "/dev/null/run"}, "/dev/null/run"),
    ]:
        with refused(message):
            Run().new_guard(communicator=job.communicator, **options)
    model = torch.nn.Linear(1, 1 + job.rank)
    with refused("other parameters than rank 0"):
        spikeguard.Guard(model, torch.optim.SGD(model.parameters()), communicator=job.communicator)


def case_a_checkpoint_of_two_ranks_goes_on_with_the_same_samples_on_one(job):
    def samples_of(ranks, batch_size, stop_at=None, **options):
        sampler = DistributedSampler(new_data(), ranks, job.rank)
        dealing = {"sampler": sampler, "shuffle": False, "batch_size": batch_size}
        run = Run(stop_at=stop_at, loader_options=dealing)
        run.train(communicator=job.communicator if ranks == 2 else "single", **options)
        return {batch: sorted(chain(*parts)) for batch, parts in run.samples.items()}

    options = {"directory": job.folder, "checkpoint_every": 100}
    halves = job.share(samples_of(2, 4, stop_at=10, **options))
    if job.rank == 0:
        with refused("global_batch_size 16"):
            samples_of(1, 4, **options)
        samples = {batch: sorted(halves[0][batch] + halves[1][batch]) for batch in halves[0]}
        assert samples | samples_of(1, 8, **options) == samples_of(1, 8)


def case_every_rank_can_load_the_state_of_rank_zero(job):
    first = Run(rank=job.rank, stop_at=10).train(communicator=job.communicator)
    state = job.share(first.saved)[0]
    second = Run({19: "spike"} if job.rank else {}, rank=job.rank)
    with second.new_guard(communicator=job.communicator) as guard:
        second.model.load_state_dict(first.model.state_dict())
        guard.load_state_dict(state)
        second.train_with(guard)
    assert min(second.samples) == 11
    assert (second.verdicts[19].applied, second.verdicts[19].events[0].ranks) == (False, [1])


def case_pipeline_stages_share_one_norm_and_one_loss(job):
    stage = torch.nn.Linear(1, 1 + job.rank, bias=False)
    stage.weight.grad = torch.full_like(stage.weight, 2)
    options = {"communicator": job.communicator, "gradients": "sharded", **LENIENT}
    with spikeguard.Guard(stage, torch.optim.SGD(stage.parameters()), **options) as guard:
        verdict = guard.step(1.5 if job.rank else None)
    assert (verdict.loss, verdict.grad_norm) == (1.5, pytest.approx(12**0.5))


if __name__ == "__main__":
    run_cases(globals())
