"""Two ranks under torchrun, with a model that DDP or FSDP averages, then the cases without one."""

import copy
import math

import pytest
import rank_cases
import recovery_cases
import torch
from jobs import run_cases
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from toy import Run, assert_same, loss_of, new_data, new_model, refused

import spikeguard


def sharded(model, shape=(2,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_norm(job, wrap):
    reference = new_model().eval()
    model = wrap(copy.deepcopy(reference))
    for rank in range(2):
        (loss_of(reference, new_data(seed=rank)[:8]) / 2).backward()
    norm = math.hypot(*(float(each.grad.double().norm()) for each in reference.parameters()))
    guard = spikeguard.Guard(model, torch.optim.SGD(model.parameters()), max_grad_norm=norm / 4)
    loss_of(model, new_data(seed=job.rank)[:8]).backward()
    assert guard.check().grad_norm == pytest.approx(norm, rel=1e-5)
    assert guard.check().grad_norm == pytest.approx(norm / 4, rel=1e-5)


def case_ddp_norm(job):
    check_norm(job, DistributedDataParallel)


def case_fsdp2_norm(job):
    check_norm(job, sharded)


def case_fsdp2_norm_counts_replicas_once(job):
    check_norm(job, lambda model: sharded(model, (2, 1)))


def case_ddp_faults(job):
    run = rank_cases.check_faults_on_each_rank(job, DistributedDataParallel)
    assert run.verdicts[21].events[0].parameters == "0.weight"
    assert_same(*job.share(rank_cases.weights_of(run)))


def case_ddp_lbfgs(job):
    rank_cases.check_lbfgs(job, DistributedDataParallel)


def case_fsdp2_faults(job):
    rank_cases.check_faults_on_each_rank(job, sharded)


def case_ddp_and_fsdp2_are_bit_equal_to_unguarded_runs(job):
    for wrap in (DistributedDataParallel, sharded):
        guarded = Run(rank=job.rank, wrap=wrap).train()
        assert_same(guarded.state(), Run(rank=job.rank, wrap=wrap).train_unguarded().state())


def case_ddp_and_fsdp2_with_uneven_streams(job):
    for wrap in (DistributedDataParallel, sharded):
        rank_cases.check_uneven_streams(job, wrap)


def case_ddp_sigterm(job):
    rank_cases.check_sigterm(job, DistributedDataParallel)


def case_fsdp2_sigterm(job):
    rank_cases.check_sigterm(job, sharded)
    if job.rank == 0:
        stage = {"gradients": "sharded", "communicator": "single"}
        with refused("rank count of 2"):
            Run().new_guard(directory=job.folder, checkpoint_every=100, **stage)


def case_fsdp2_rollback(job):
    rank_cases.check_rollback(job, sharded)


def case_infinity_in_a_shard_that_the_other_rank_has_no_part_of(job):
    run = Run(rank=job.rank, wrap=sharded)
    guard = run.new_guard()
    loss = loss_of(run.model, new_data()[:8])
    loss.backward()
    shard = run.model[4].bias.grad.to_local()
    assert shard.numel() == 1 - job.rank
    shard.fill_(math.inf)
    (event,) = guard.step(loss).events
    assert (event.action, event.ranks, event.parameters) == ("skip", [0], "4.bias")


def case_infinite_optimizer_state_in_one_ranks_shard_is_rolled_back(job):
    run = Run(rank=job.rank, wrap=sharded)
    guard, events = run.new_guard(directory=job.folder, checkpoint_every=4), []
    for _ in guard.epochs(1):
        for batch in guard.batches(run.loader):
            loss = loss_of(run.model, batch)
            loss.backward()
            verdict = guard.step(loss)
            events += verdict.events
            if (verdict.batch, job.rank) == (7, 1):
                run.optimizer.state[run.model[0].bias]["exp_avg_sq"].to_local().fill_(math.inf)
    assert [(event.action, event.ranks, event.parameters) for event in events] == [
        ("rollback", [1], "exp_avg_sq of 0.bias in the optimizer")
    ]


def case_a_retry_names_the_rank_that_ddp_and_fsdp2_hide(job):
    for wrap in (DistributedDataParallel, sharded):
        run = Run(rank=job.rank, wrap=wrap)

        def run_batch(run=run):
            loss = loss_of(run.model, new_data()[:8], "nan-grad" if job.rank else None)
            loss.backward()
            return loss

        (event,) = run.new_guard().step(run_batch).events
        assert "SqrtBackward0" in event.origin, event
        assert event.origin.endswith("on rank 1"), event


def case_a_forward_pass_that_goes_round_ddp_is_refused(job):
    def train(forward_of):
        wrapper = DistributedDataParallel(new_model())
        guard = spikeguard.Guard(wrapper, torch.optim.SGD(wrapper.parameters()))
        for _ in range(3):
            loss = loss_of(forward_of(wrapper), new_data(seed=job.rank)[:8])
            loss.backward()
            guard.step(loss)

    train(lambda wrapper: wrapper.forward)
    with refused("goes round DistributedDataParallel"):
        train(lambda wrapper: wrapper.module)


def case_a_healthy_batch_takes_one_all_reduce(job):
    run = Run(rank=job.rank, wrap=DistributedDataParallel)
    guard, calls, all_reduce = run.new_guard(), [], torch.distributed.ProcessGroup.allreduce

    def counted(*arguments):
        calls.append(arguments)
        return all_reduce(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed.ProcessGroup, "allreduce", counted)
        run.epochs = 1
        run.train_with(guard)
    # Two more share the length of the loader, and two tell all ranks that the data has ended.
    assert len(calls) == len(run.verdicts) + 4


if __name__ == "__main__":
    run_cases(globals(), vars(rank_cases), vars(recovery_cases))
