"""The option recover on two ranks under torchrun: with no wrapper, DDP, FSDP2 and FSDP."""

import copy
import math

import pytest
import torch
from recovery_toy import GOOD_LOSS, Job, hard_batches, lines_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from toy import assert_same, frozen

import spikeguard


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def on(job, wrap, **settings):
    return Job(rank=job.rank, ranks=2, wrap=wrap, **{"epochs": 3} | settings)


def state_of(run):
    return [[each.detach().clone() for each in run.model.parameters()], frozen(run.optimizer)]


def check_no_trace(job, wrap, **settings):
    run = on(job, wrap, before_batch=hard_batches, **settings).train(job.folder)
    assert "data" in run.causes()
    state = run.state()
    assert_same(
        state, on(job, wrap, before_batch=hard_batches, **settings).train_unguarded().state()
    )


def case_ddp_experiments_leave_no_trace(job):
    check_no_trace(job, DistributedDataParallel, accumulate=2, half=True)


def case_fsdp2_experiments_leave_no_trace(job):
    check_no_trace(job, fsdp2)


def check_all_causes_and_the_record(job, wrap, **settings):
    broken = {17: math.nan, 300: math.inf, 411: "target", 1000: math.nan}
    settings |= {"broken": broken, "hot_from": 50}
    run = on(job, wrap, **settings).train(job.folder / "run")
    assert_same(
        *job.share(
            [(each.cause, each.loss, each.lr_scale) for each in run.verdicts if each.applied]
        )
    )
    assert spikeguard.read_exclusions(job.folder / "run").samples == sorted(broken)
    assert len(spikeguard.read_exclusions(job.folder / "run")) == 0
    assert lines_of(job.folder / "run", "return")
    again = on(job, wrap, **settings).train(job.folder / "again", excluded=job.folder / "run")
    assert_same(state_of(again), state_of(run))
    assert run.final_loss() < GOOD_LOSS


def case_recovery_without_a_wrapper(job):
    check_all_causes_and_the_record(job, None)


def case_recovery_under_ddp(job):
    check_all_causes_and_the_record(job, DistributedDataParallel, accumulate=2, per_sample=False)


def case_recovery_under_fsdp2(job):
    check_all_causes_and_the_record(job, fsdp2)


def case_recovery_under_fsdp1(job):
    check_all_causes_and_the_record(job, fsdp1)


def step_once(job, wrap, items, loss_of):
    """The change of the weights in a last batch, and the verdict."""
    torch.manual_seed(0)
    inner = nn.Linear(3, 1)
    before, model = copy.deepcopy(inner), wrap(inner) if wrap else inner
    optimizer = torch.optim.SGD(model.parameters(), 0)
    sound = [torch.ones(4, 3)] * len(items)
    with spikeguard.Guard(
        model, optimizer, recover=True, directory=job.folder / str(bool(wrap))
    ) as guard:
        for batch in guard.batches(sound * 3 + items, accumulate=len(items)):
            optimizer.param_groups[0]["lr"] = float(guard.position.batch == 3)
            verdict = guard.run(lambda rows: loss_of(model, rows), batch)
    return before, (before.weight - inner.weight).detach(), verdict


def case_each_sound_sample_of_any_rank_counts_the_same(job):
    rows = torch.randn(2, 2, 4, 3, generator=torch.Generator().manual_seed(1))
    # One sample of rank 0, and a whole micro-batch and one more of rank 1.
    rows[0, 0, 1] = rows[1, 0] = rows[1, 1, 3] = math.nan
    for wrap in (None, DistributedDataParallel):
        before, change, verdict = step_once(
            job, wrap, list(rows[job.rank]), lambda model, each: model(each).square()[:, 0]
        )
        sound = rows.flatten(0, 2)[rows.flatten(0, 2).isfinite().all(1)]
        loss = before(sound).square().mean()
        loss.backward()
        assert (verdict.dropped_samples, verdict.loss) == (6, pytest.approx(loss.item())), verdict
        torch.testing.assert_close(change, before.weight.grad)


def case_a_gradient_that_ddp_has_spread_is_traced_to_its_sample(job):
    rows = torch.ones(4, 3)
    rows[2] = 1 - job.rank
    _, change, verdict = step_once(
        job,
        DistributedDataParallel,
        [rows],
        lambda model, each: (0 * model(each) + each[:, :1]).sqrt() + model(each),
    )
    assert verdict.dropped_samples == 1
    assert change.isfinite().all()
    job.share(None)
    (line,) = lines_of(job.folder / "True", "samples")
    assert [(each["rank"], each["place"]) for each in line["samples"]] == [(1, 2)]


def case_a_failing_loss_function_is_one_error_on_all_ranks(job):
    class Failing(Job):
        def loss_of(self, batch):
            losses = super().loss_of(batch)
            if self.guard.position.batch == 5:
                self.before = frozen(self.optimizer)
                return losses[: 16 - 3 * job.rank]
            return losses

    for number, wrap in enumerate((None, DistributedDataParallel, fsdp2)):
        run = Failing(rank=job.rank, ranks=2, wrap=wrap)
        with pytest.raises(spikeguard.RankFailure, match=r"rank 1 .* batch 5.*shape \(13,\)"):
            run.train(job.folder / str(number))
        assert_same(frozen(run.optimizer), run.before)
