"""A small regression with dropout, BatchNorm, shuffling and a schedule, and faults to put in it."""

import copy
import math
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spikeguard

# Small batches make a noisy loss. Every fault here is far above this.
LENIENT = {"loss": {"threshold": 30}, "grad_norm": {"threshold": 30}}


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)
    )


def new_data(size=128, seed=0):
    """Sample numbers, inputs and targets."""
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(torch.arange(size), inputs, inputs.sum(1, keepdim=True).tanh())


def loss_of(model, batch, fault=None):
    _, inputs, targets = batch
    outputs = model(inputs * math.inf if fault == "nan-loss" else inputs)
    if fault == "nan-grad":
        outputs = outputs + (outputs * 0).sqrt()
    return (outputs - (targets + 100 if fault == "spike" else targets)).square().mean()


def frozen(*holders):
    """A copy of their state, with this rank's part of a sharded tensor."""

    def local(value):
        if isinstance(value, dict):
            return {key: local(item) for key, item in value.items()}
        return copy.deepcopy(value.to_local() if hasattr(value, "to_local") else value)

    return [local(holder.state_dict()) for holder in holders]


def assert_same(one, other, path=""):
    """Bit for bit."""
    if isinstance(one, dict):
        assert one.keys() == other.keys(), path
        for key in one:
            assert_same(one[key], other[key], f"{path}/{key}")
    elif isinstance(one, list | tuple):
        for index, pair in enumerate(zip(one, other, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    elif isinstance(one, torch.Tensor):
        assert torch.equal(one, other), path
    else:
        assert one == other, path


def excluded_in(folder):
    return list(spikeguard.read_exclusions(folder))


def refused(pattern):
    return pytest.raises(spikeguard.InputError, match=pattern)


@dataclass
class Run:
    """`faults` maps a batch index to a kind of fault. `rank` chooses the data."""

    faults: dict = field(default_factory=dict)
    epochs: int = 3
    stop_at: int | None = None
    rank: int = 0
    wrap: object = None
    loader_options: dict = field(default_factory=dict)

    def prepare(self):
        self.inner = new_model()
        self.model = self.wrap(self.inner) if self.wrap else self.inner
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        data = new_data(seed=self.rank)
        self.loader = DataLoader(data, **{"batch_size": 8, "shuffle": True} | self.loader_options)
        self.samples, self.verdicts = {}, {}
        torch.manual_seed(100 + self.rank)

    def new_guard(self, **options):
        self.prepare()
        options = LENIENT | options
        return spikeguard.Guard(self.model, self.optimizer, scheduler=self.scheduler, **options)

    def train(self, **options):
        with self.new_guard(**options) as guard:
            return self.train_with(guard)

    def train_with(self, guard):
        self.guard = guard
        for _ in guard.epochs(self.epochs):
            for micro_batches in guard.batches(self.loader, accumulate=2):
                self._train_batch(guard.position.batch, micro_batches)
            self.position = guard.position
            if not guard.stopped:
                self._validate()
        self.saved = guard.state_dict()
        return self

    def train_unguarded(self):
        self.prepare()
        for _ in range(self.epochs):
            for index, batch in enumerate(self.loader):
                (loss_of(self.model, batch) / 2).backward()
                if index % 2 == 1:
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
            self._validate()
        return self

    def state(self):
        return frozen(self.inner, self.optimizer, self.scheduler)

    def events(self):
        return [event for verdict in self.verdicts.values() for event in verdict.events]

    def _train_batch(self, index, micro_batches):
        self.samples[index] = [batch[0].tolist() for batch in micro_batches]
        for batch in micro_batches:
            loss = loss_of(self.model, batch, self.faults.get(index))
            (loss / 2).backward()
            self.guard.observe(loss)
            if index == self.stop_at:
                self.guard.request_stop()
        self.verdicts[index] = self.guard.step()
        if self.faults.get(index) == "bad-update":
            self.inner[-1].bias.detach().add_(50)

    def _validate(self):
        # A loader draws from the global generator even when it does not shuffle.
        iter(DataLoader(new_data(8)))
