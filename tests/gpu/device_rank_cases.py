"""Two ranks on the device under test: under NCCL on a GPU, and under gloo on the CPU."""

import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

import pytest
import torch
from device_toy import DEVICE, Job, as_on_a_device, cost_of_steps, counting, without_tallies
from jobs import run_cases
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from toy import assert_same

import spikeguard

ONE_OF_EACH = {"waits": 1, "collectives": 1, "ahead": 1}
WITH_A_ROLL_CALL = {"waits": 1, "collectives": 2, "on_host": 1, "ahead": 1}


def mesh():
    return init_device_mesh(DEVICE.type, (2,))


def fsdp2(model):
    fully_shard(model[0], mesh=mesh())
    return fully_shard(model, mesh=mesh())


def tensor_parallel(model):
    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "4": RowwiseParallel()})


def job_under(wrap, rank, **options):
    if wrap is tensor_parallel:
        return Job(wrap=wrap, model_options={"norm": nn.Identity, "dropout": 0}, **options)
    return Job(wrap=wrap, seed=rank, **{"steps": 30} | options)


WRAPPERS = DistributedDataParallel, fsdp2, tensor_parallel


def case_a_step_has_one_wait_and_one_collective(job):
    for number, wrap in enumerate(WRAPPERS):
        options = {"directory": job.folder / str(number), "max_grad_norm": 0.01}
        assert cost_of_steps(job_under(wrap, job.rank), **options) == ONE_OF_EACH, wrap


def case_so_it_has_with_a_scaler(job):
    for wrap in WRAPPERS:
        run = job_under(wrap, job.rank, half=True)
        assert cost_of_steps(run) == ONE_OF_EACH, wrap
        norms = [
            each.prepare().new_guard().step(each.backward(each.data[0])).grad_norm
            for each in (run, job_under(wrap, job.rank))
        ]
        assert norms[0] == pytest.approx(norms[1], rel=0.01)


def case_run_adds_a_roll_call_on_the_host_but_under_ddp(job):
    for wrap in WRAPPERS:
        cost = cost_of_steps(job_under(wrap, job.rank, call="run"), recover=True)
        assert cost == (ONE_OF_EACH if wrap is DistributedDataParallel else WITH_A_ROLL_CALL), wrap


def case_without_a_wrapper_the_average_takes_a_second_of_each(job):
    cost = cost_of_steps(job_under(None, job.rank), max_grad_norm=0.01)
    assert cost == {"waits": 2, "collectives": 2}


def case_a_loss_that_is_a_pending_sum_is_not_gathered(job):
    class Parted(Job):
        def backward(self, batch):
            self.whole = super().backward(batch).detach()
            return DTensor.from_local(self.whole * (0.25 + job.rank / 2), self.mesh, [Partial()])

    run = Parted(wrap=tensor_parallel, model_options={"norm": nn.Identity, "dropout": 0})
    run.mesh = mesh()
    assert cost_of_steps(run) == ONE_OF_EACH
    loss = run.new_guard().step(run.backward(run.data[0])).loss
    assert loss == pytest.approx(run.whole.item())


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def case_a_stream_that_is_read_ahead_adds_nothing(job):
    run = job_under(DistributedDataParallel, job.rank)
    assert cost_of_steps(run, Stream, batches={"read_ahead": True}) == ONE_OF_EACH
    assert cost_of_steps(run, Stream) == WITH_A_ROLL_CALL

    class Numbered(Job):
        def train_on(self, number):
            return super().train_on(self.data[number])

    def with_workers(data):
        return DataLoader(Stream(range(len(data))), batch_size=None, num_workers=1)

    assert cost_of_steps(Numbered(wrap=DistributedDataParallel), with_workers) == ONE_OF_EACH


def case_reading_ahead_loses_no_item_and_hides_no_error(job):
    def numbers():
        yield from range(12)
        raise OSError("the shard is gone")

    def drawing():
        for number in range(9):
            yield torch.randperm(4) if number == 5 else number

    run = job_under(DistributedDataParallel, job.rank).prepare()
    guard, stream, seen = run.new_guard(), numbers(), []

    def train(stream, accumulate=1, steps=None):
        for items in islice(guard.batches(stream, accumulate=accumulate, read_ahead=True), steps):
            seen.extend(items)
            run.train_on(run.data[len(seen)])

    train(stream, 3, steps=2)
    train(stream, 1, steps=2)
    with pytest.raises(OSError, match="shard is gone"):
        train(stream, 2)
    assert seen == list(range(12))
    with pytest.raises(spikeguard.InputError, match="global random generators"):
        train(drawing())


def case_uneven_streams_end_together_and_resume_when_read_ahead(job):
    class Seekable:
        def __init__(self, data):
            self.data, self.place = data, 0

        def __iter__(self):
            while self.place < len(self.data):
                self.place += 1
                yield self.data[self.place - 1]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    def train(folder, read_ahead, until=None):
        run = job_under(DistributedDataParallel, job.rank, faults={7: "nan-loss"}).prepare()
        with run.new_guard(directory=job.folder / folder, checkpoint_every=5) as guard:
            stream = Seekable(run.data[: 20 + 3 * job.rank])
            for batch in guard.batches(stream, read_ahead=read_ahead):
                if (last := run.train_on(batch).batch) == until:
                    break
        assert last == (until or 19)
        return run.state()

    train("cut", True, until=13)
    assert_same(train("cut", True), train("whole", False))


def case_faults_on_one_rank_give_the_bits_of_the_hosts_path(job):
    faults = [{9: "nan-loss", 24: "large-grad"}, {15: "spike", 20: "nan-grad"}][job.rank]
    for wrap in (DistributedDataParallel, fsdp2, None):
        results = []
        # In the second run only rank 0 tallies.
        for has_tallies in (False, job.rank == 0, True):
            with nullcontext() if has_tallies else without_tallies(), counting() as counts:
                run = job_under(wrap, job.rank, faults=faults).train(max_grad_norm=0.3)
            results.append((run.state(), repr(run.verdicts), run.learnt))
            assert {9, 15, 20} <= set(run.refused())
        assert counts["ahead"] > 20 or wrap is None
        assert_same(results[1], results[0])
        assert_same(results[2], results[0])


def case_a_stop_on_one_rank_ends_both(job):
    run = job_under(DistributedDataParallel, job.rank).prepare()
    with run.new_guard() as guard:
        for batch in guard.batches(run.data):
            if job.rank == 1 and guard.position.batch == 8:
                guard.request_stop()
            run.train_on(batch)
        assert guard.position.step == 9


def case_a_failing_loss_function_is_one_error_on_both(job):
    class Failing(Job):
        def losses_of(self, batch):
            losses = super().losses_of(batch)
            if self.guard.position.batch == self.steps - 1 and job.rank == 1:
                raise ValueError("no such label")
            return losses

    for wrap, steps in [(DistributedDataParallel, 1), (DistributedDataParallel, 8), (fsdp2, 8)]:
        run = Failing(wrap=wrap, call="run", steps=steps)
        with pytest.raises(spikeguard.RankFailure, match=r"rank 1 .*no such label"):
            run.train()
        assert {int(each["step"]) for each in run.optimizer.state.values()} <= {steps - 1}


def case_recover_drops_a_broken_sample_and_caps_the_rate(job):
    for number, wrap in enumerate((DistributedDataParallel, fsdp2)):
        faults = {30: "sample"} if job.rank == 1 else {}
        run = job_under(wrap, job.rank, faults=faults, call="run", steps=110, hot_from=70)
        run.train(directory=job.folder / str(number), recover=True)
        assert run.verdicts[30].dropped_samples == 1
        assert run.verdicts[-1].lr_scale < 0.1
        assert run.verdicts[-1].loss < run.verdicts[0].loss / 4


def case_the_guard_causes_no_recompile_under_ddp(job):
    def wrap(model):
        return torch.compile(DistributedDataParallel(model), backend="aot_eager")

    def graphs_after(train):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        train(job_under(wrap, job.rank, steps=8))
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    assert graphs_after(Job.train) == graphs_after(Job.train_unguarded)


if __name__ == "__main__":
    with as_on_a_device():
        run_cases(globals(), backend="nccl" if DEVICE.type == "cuda" else "gloo")
