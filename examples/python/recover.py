"""A run with two broken samples and a learning rate that is far too high. `recover` saves it.

    python recover.py --no-guard   # ends with a useless model
    python recover.py --watch      # the same, but the guard reports what it sees
    python recover.py              # the guard drops the samples and caps the rate

It writes into the folder `run`. Delete that to start afresh.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import spikeguard

parser = argparse.ArgumentParser()
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--no-guard", action="store_true", help="judge nothing")
mode.add_argument("--watch", action="store_true", help="report, and change nothing")
parser.add_argument("--lr", type=float, default=1.0, help="the peak of the learning rate")
flags = parser.parse_args()


def points_on_a_wave(count: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, 1)
    return x, (2 * x).sin() + 0.1 * torch.randn_like(x)


torch.manual_seed(0)
inputs, targets = points_on_a_wave(600 * 32)
targets[[2000, 15000]] = -9999  # a sensor's code for "no reading"
loader = DataLoader(TensorDataset(inputs, targets), batch_size=32)
held_out = points_on_a_wave(1000)

model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)
# The rate climbs from a thousandth of its peak to the peak in 300 steps.
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1000 ** min(step / 300 - 1, 0))


def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
    x, y = batch
    return nn.functional.mse_loss(model(x), y, reduction="none").mean(1)  # one for each sample


if flags.no_guard:
    guard = spikeguard.Guard(model, optimizer, scheduler=warm_up, directory="run", enabled=False)
elif flags.watch:
    guard = spikeguard.Guard(model, optimizer, scheduler=warm_up, directory="run", watch=True)
else:
    guard = spikeguard.Guard(model, optimizer, scheduler=warm_up, directory="run", recover=True)

for _ in guard.epochs(1):
    for batch in guard.batches(loader):
        guard.run(loss_of, batch)  # forward, backward and the step

with torch.no_grad():
    print(f"held-out loss {loss_of(held_out).mean():.3f}")
