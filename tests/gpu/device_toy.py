"""A small job on the device under test, and a count of what its steps wait for."""

import math
import os
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from toy import frozen

import spikeguard
from spikeguard import _scan
from spikeguard._torch import tensors
from spikeguard._torch.communicators import TorchCommunicator
from spikeguard._torch.group_scan import GroupScan
from spikeguard._torch.tally import Tallier

DEVICE = torch.device(os.environ.get("SPIKEGUARD_TEST_DEVICE", "cpu"))
ROWS = 64


@contextmanager
def as_on_a_device():
    with mock.patch.object(tensors, "_HOST_TYPES", () if DEVICE.type == "cpu" else ("cpu",)):
        yield


def without_tallies():
    return mock.patch.object(Tallier, "applies", return_value=False)


def new_model(dropout=0.1, norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    layers = nn.Linear(8, 32), norm(32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 2)
    return nn.Sequential(*layers).to(DEVICE)


def fused_adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, fused=True)


def new_batches(count, seed=0):
    inputs = torch.randn(count, ROWS, 8, generator=torch.Generator().manual_seed(seed))
    return [(each.to(DEVICE), each[:, :2].tanh().to(DEVICE)) for each in inputs]


@dataclass
class Job:
    """`faults` maps a batch to a kind of fault."""

    faults: dict = field(default_factory=dict)
    steps: int = 60
    optimizer_of: object = fused_adamw
    wrap: object = None
    half: bool = False
    # So high that the first steps overflow.
    scale: float = 2.0**19
    # "step", "check" or "run".
    call: str = "step"
    hot_from: float = math.inf
    seed: int = 0
    model_options: dict = field(default_factory=dict)

    def prepare(self):
        self.inner = new_model(**self.model_options)
        self.model = self.wrap(self.inner) if self.wrap else self.inner
        self.optimizer = self.optimizer_of(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 0.99**step * (1000 if step >= self.hot_from else 1)
        )
        self.scaler = torch.amp.GradScaler(DEVICE.type, self.scale, enabled=self.half)
        self.data = new_batches(self.steps, self.seed)
        for batch, fault in self.faults.items():
            inputs, targets = self.data[batch]
            if fault == "nan-loss":
                inputs[3] = math.nan
            targets[: {"spike": ROWS, "sample": 1}.get(fault, 0)] += 1e4
            targets += 1 if fault == "hard" else 0
        self.verdicts = []
        torch.manual_seed(100 + self.seed)
        return self

    def new_guard(self, **options):
        self.guard = spikeguard.Guard(
            self.model, self.optimizer, scheduler=self.scheduler, scaler=self.scaler, **options
        )
        return self.guard

    def losses_of(self, batch):
        with torch.autocast(DEVICE.type, torch.half, enabled=self.half):
            outputs = self.model(batch[0])
        return (outputs.float() - batch[1]).square().mean(1)

    def backward(self, batch):
        loss = self.losses_of(batch).mean()
        self.scaler.scale(loss).backward()
        return loss

    def train_on(self, batch):
        guard = self.guard
        fault = self.faults.get(guard.position.batch)
        if self.call == "run":
            return guard.run(self.losses_of, batch)
        loss = self.backward(batch)
        if fault in ("nan-grad", "large-grad"):
            next(self.model.parameters()).grad.mul_(math.nan if fault == "nan-grad" else 1e6)
        if self.call == "step":
            verdict = guard.step(loss)
        else:
            guard.observe(loss)
            if (verdict := guard.check()).applied:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        if fault == "bad-update" and verdict.applied:
            self.inner[-1].bias.detach().fill_(math.nan)
        return verdict

    def train(self, **options):
        with self.prepare().new_guard(**options) as guard:
            for _ in guard.epochs(1):
                self.verdicts += [self.train_on(batch) for batch in guard.batches(self.data)]
            self.learnt = guard._guarded.run.save_state() if not guard.stopped else None
        return self

    def step_unguarded(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def train_unguarded(self, without=()):
        for number, batch in enumerate(self.prepare().data):
            if number not in without:
                self.step_unguarded(batch)
        return self

    def state(self):
        return frozen(self.inner, self.optimizer, self.scheduler, self.scaler)

    def abandoned(self):
        (back,) = [each.rollback for each in self.verdicts if each.rollback]
        return range(back.first, back.last + 1)

    def refused(self):
        return [each.batch for each in self.verdicts if not each.applied]


class _Reads(TorchFunctionMode):
    """On the CPU nothing waits, so this counts the calls that would on a device."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = ("item", "tolist", "numpy", "equal", "__float__", "__int__", "__bool__")
        # A generator's state is always on the host.
        if func.__name__ in names and args[0].dtype != torch.uint8:
            self._counts["waits"] += 1
        return func(*args, **(kwargs or {}))


def _collectives():
    groups = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return sum(each._get_sequence_number_for_group() for each in groups)


@contextmanager
def counting():
    """Gives a Counter of waits, collectives, those of them that stay on the host, and steps that
    were queued before the wait."""
    counts = Counter()

    def count_calls(stack, owner, name, key):
        original = getattr(owner, name)

        def counted(*args):
            waits = counts["waits"]
            result = original(*args)
            counts[key] += result is not False
            if key == "on_host" and DEVICE.type == "cpu":
                counts["waits"] = waits
            return result

        stack.enter_context(mock.patch.object(owner, name, counted))

    before = _collectives()
    with ExitStack() as stack:
        # The engine waits through a CUDA runtime of its own, which PyTorch does not see.
        count_calls(stack, GroupScan, "start", "waits")
        count_calls(stack, _scan.TensorList, "scan", "waits")
        count_calls(stack, _scan.TensorList, "norms", "waits")
        count_calls(stack, TorchCommunicator, "sum_on_host", "on_host")
        count_calls(stack, Tallier, "queue_step", "ahead")
        told = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        if DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            stack.enter_context(_Reads(counts))
        yield counts
    counts["waits"] += sum("called a synchronizing" in str(each.message) for each in told)
    counts["collectives"] = _collectives() - before


def cost_of_steps(job, loader=lambda data: data, before_step=None, batches=None, **options):
    """What the guard adds to each of some healthy steps, once the run is under way."""
    first, count, job.scale = 18, 5, 2.0**10
    for batch in job.prepare().data[:first]:
        job.step_unguarded(batch)
    with counting() as unguarded:
        for batch in job.data[first : first + count]:
            job.step_unguarded(batch)
    with job.prepare().new_guard(**options) as guard:
        drawn = guard.batches(loader(job.data), **(batches or {}))

        def step():
            batch = next(drawn)
            if before_step:
                before_step(guard, batch)
            return job.train_on(batch)

        for _ in range(first):
            step()
        with counting() as guarded:
            verdicts = [step() for _ in range(count)]
        drawn.close()
    assert all(each.applied and not each.events for each in verdicts)
    guarded.subtract(unguarded)
    cost = {key: value / count for key, value in guarded.items() if value}
    print("a step costs", cost)
    return cost
