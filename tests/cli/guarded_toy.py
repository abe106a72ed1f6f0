"""Small real runs under Python's guard, each with a trouble of its own, in the folder `run`."""

import contextlib
import math
from dataclasses import dataclass, field

import torch
from torch.utils.data import DataLoader, TensorDataset

import spikeguard

BATCH = 8


@dataclass
class Toy:
    """A line that is fitted to noisy points. The keys and members of its fields are batches."""

    batches: int = 260
    seed: int = 0
    lr: float = 0.02
    # What is added to the targets of a whole batch, and of its sample 3.
    shifted: dict = field(default_factory=dict)
    broken: dict = field(default_factory=dict)
    # After its first update, the weights are multiplied by so much.
    blows: dict = field(default_factory=dict)
    # From here on, the rate is multiplied by so much.
    rate_from: dict = field(default_factory=dict)
    glitches: tuple = ()
    announced: tuple = ()
    # The loop draws its batches itself, so the guard cannot go back in the data.
    is_stream: bool = False
    after: object = None

    def data(self):
        x = torch.randn(self.batches * BATCH, 4)
        y = x.sum(1) + 0.3 * torch.randn(len(x))
        for batch, shift in self.shifted.items():
            y[batch * BATCH : (batch + 1) * BATCH] += shift
        for batch, shift in self.broken.items():
            y[batch * BATCH + 3] += shift
        return DataLoader(TensorDataset(x, y), batch_size=BATCH)

    def factor(self, step):
        return math.prod(factor for since, factor in self.rate_from.items() if step >= since)

    def train(self, **options):
        """Returns the guard's events, in the order in which it told of them."""
        torch.manual_seed(self.seed)
        loader, model = self.data(), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.factor)
        events, blows, glitches = [], dict(self.blows), set(self.glitches)

        def loss_of(batch):
            losses = (model(batch[0])[:, 0] - batch[1]) ** 2
            if guard.position.batch not in glitches:
                return losses
            glitches.remove(guard.position.batch)
            return losses * math.nan

        options = {"directory": "run", "on_event": events.append, **options}
        with (
            contextlib.suppress(spikeguard.TrainingSpikeException),
            spikeguard.Guard(model, optimizer, scheduler=scheduler, **options) as guard,
        ):
            for batch in guard.batches(iter(list(loader)) if self.is_stream else loader):
                if guard.position.batch in self.announced:
                    guard.announce_change()
                verdict = guard.run(loss_of, batch)
                model.weight.data.mul_(blows.pop(verdict.batch, 1))
                if self.after:
                    self.after(guard, verdict)
        return events
