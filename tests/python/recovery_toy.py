"""A small job for `recover`, with dropout, BatchNorm, shuffling, two groups and a schedule."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from toy import frozen, new_data, new_model

import spikeguard

# The untrained model has 0.53, and a healthy run ends at 0.12.
GOOD_LOSS = 0.15


def lines_of(folder, kind):
    return [each for each in spikeguard.read_exclusions(folder).lines if each["type"] == kind]


@dataclass
class Job:
    """`broken` maps a sample's index to its input, or with "target" to an absurd target."""

    broken: dict = field(default_factory=dict)
    rate: float = 0.01
    # From this step on the rate is a thousand times as high.
    hot_from: float = math.inf
    epochs: int = 4
    accumulate: int = 1
    per_sample: bool = True
    rank: int = 0
    ranks: int = 1
    wrap: object = None
    half: bool = False
    before_batch: object = None
    loader_options: dict = field(default_factory=dict)

    def prepare(self):
        self.inner = new_model()
        self.model = self.wrap(self.inner) if self.wrap else self.inner
        first, *others = self.model.parameters()
        groups = [{"params": [first], "lr": self.rate / 2}, {"params": others}]
        self.optimizer = torch.optim.Adam(groups if others else groups[:1], self.rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 0.999**step * (1000 if step >= self.hot_from else 1)
        )
        self.scaler = torch.amp.GradScaler("cpu", 2.0**18, enabled=self.half)
        data = new_data(512 * self.ranks * self.accumulate)
        for index, value in self.broken.items():
            data.tensors[2 if value == "target" else 1][index] = (
                -1e5 if value == "target" else value
            )
        self.sampler = DistributedSampler(data, self.ranks, self.rank)
        self.loader = DataLoader(data, 16, sampler=self.sampler, **self.loader_options)
        self.calls, self.verdicts = 0, []
        torch.manual_seed(100 + self.rank)

    def loss_of(self, batch):
        self.calls += 1
        _, inputs, targets = batch
        with torch.autocast("cpu", torch.half, enabled=self.half):
            outputs = self.model(inputs)
        losses = (outputs.float() - targets).square()[:, 0]
        return losses if self.per_sample else losses.mean()

    def train(self, directory, **options):
        self.prepare()
        options = {"recover": True, "scheduler": self.scheduler, "scaler": self.scaler} | options
        with spikeguard.Guard(self.model, self.optimizer, directory=directory, **options) as guard:
            self.guard = guard
            for epoch in guard.epochs(self.epochs):
                self.sampler.set_epoch(epoch)
                for items in guard.batches(self.loader, accumulate=self.accumulate):
                    if self.before_batch:
                        self.before_batch(self, guard.position.batch, items)
                    self.verdicts.append(guard.run(self.loss_of, items))
        return self

    def train_unguarded(self):
        self.prepare()
        for epoch in range(self.epochs):
            self.sampler.set_epoch(epoch)
            for drawn, item in enumerate(self.loader):
                batch, is_last = divmod(drawn, self.accumulate)
                is_last = is_last == self.accumulate - 1
                if self.before_batch:
                    self.before_batch(self, 32 * epoch + batch, [item])
                with ExitStack() as stack:
                    if not is_last and isinstance(self.model, nn.parallel.DistributedDataParallel):
                        stack.enter_context(self.model.no_sync())
                    self.scaler.scale(self.loss_of(item).mean() / self.accumulate).backward()
                if is_last:
                    self._step()
        return self

    def state(self):
        return [*frozen(self.inner, self.optimizer, self.scheduler), torch.get_rng_state()]

    @torch.no_grad()
    def final_loss(self):
        _, inputs, targets = new_data(256, seed=1).tensors
        return (self.model.eval()(inputs) - targets).square().mean().item()

    def causes(self):
        return [verdict.cause for verdict in self.verdicts if verdict.cause]

    def _step(self):
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scaler.get_scale() >= scale:
            self.scheduler.step()
        self.optimizer.zero_grad()


def hard_batches(job, batch, items):
    """Makes the guard experiment, and find nothing to mend."""
    if batch in (70, 100):
        for item in items:
            item[2] += 3
