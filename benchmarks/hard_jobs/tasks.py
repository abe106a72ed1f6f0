"""Models with their data. Each takes the parts of its recipe that the jobs vary."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from healthy_jobs.images import SIDE, Digits
from healthy_jobs.job import mlp
from healthy_jobs.points import moons
from healthy_jobs.sequences import ALPHABET, Block, source_code, windows
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from .job import Job, Schedule

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]
Table = dict[str, Tensor]


def digits(optimizer: MakeOptimizer, schedule: Schedule, batch_norm: bool) -> Job:
    data = Digits(epoch_batches=200, batch_size=32, epochs=4, noise=0.4)
    model = nn.Sequential()
    for inputs, outputs in (1, 8), (8, 16):
        model.append(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1))
        model.extend([nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Dropout(0.1), nn.Linear(16 * 3 * 3, 10)])

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    batches = [data[index] for index in range(800)]
    held_out = data.held_out_images, data.held_out_labels
    return Job(model, optimizer(model.parameters()), schedule, batches, held_out, loss)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(ALPHABET, 36), nn.Embedding(20, 36)
        self.layers = nn.Sequential(Block(36, 3), Block(36, 3), nn.LayerNorm(36))
        self.head = nn.Linear(36, ALPHABET)

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.tokens(text) + self.places.weight))
        return logits


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(ALPHABET, 24), nn.Linear(64, ALPHABET)
        self.cell = nn.GRU(24, 64, batch_first=True)

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.cell(self.tokens(text))[0])
        return logits


def code(model: nn.Module, optimizer: MakeOptimizer, schedule: Schedule) -> Job:
    """It returns one loss for the whole batch, as most language models do."""
    text, held_out = source_code()

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    batches = [windows(text, 12, 20) for _ in range(600)]
    return Job(
        model, optimizer(model.parameters()), schedule, batches, windows(held_out, 500, 20), loss
    )


def autoencoder(optimizer: MakeOptimizer, schedule: Schedule) -> Job:
    data = Digits(epoch_batches=200, batch_size=32, epochs=5, noise=0)
    model = nn.ModuleList([mlp(SIDE**2, 64, 2 * 6), mlp(6, 64, SIDE**2)])

    def loss(model: Any, images: Tensor) -> Tensor:
        pixels = (images.flatten(1) > 0.4).float()
        mean, log_variance = model[0](pixels).chunk(2, 1)
        logits = model[1](mean + (log_variance / 2).exp() * torch.randn_like(mean))
        error = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="none")
        divergence: Tensor = (mean**2 + log_variance.exp() - log_variance - 1) / 2
        return error.sum(1) + divergence.sum(1)

    batches = [data[index][0] for index in range(1000)]
    return Job(model, optimizer(model.parameters()), schedule, batches, data.held_out_images, loss)


def flow(optimizer: MakeOptimizer, schedule: Schedule) -> Job:
    """Its training loss crosses zero. The held-out loss has 2 added."""
    model = nn.ModuleList(mlp(1, 24, 24, 2) for _ in range(4))

    def loss(model: Any, points: Tensor) -> Tensor:
        fixed, moved = (points / 2).chunk(2, 1)
        stretch = torch.zeros(len(points), 1)
        for coupling in model:
            shift, log_scale = coupling(fixed).chunk(2, 1)
            fixed, moved = (moved + shift) * log_scale.exp(), fixed
            stretch = stretch + log_scale
        constant = math.log(2 * math.pi) + (0 if model.training else 2)
        return ((fixed**2 + moved**2) / 2 - stretch)[:, 0] + constant

    batches = [moons(96) for _ in range(800)]
    return Job(model, optimizer(model.parameters()), schedule, batches, moons(3000), loss)


def prices(count: int) -> Table:
    features = 2 * torch.rand(count, 6) - 1
    a, b, c, d = features.T[:4]
    price = (2 * a * b).tanh() + c.square() - 0.5 * d
    return {"features": features, "price": price + 0.05 * torch.randn(count)}


def table(
    optimizer: MakeOptimizer,
    schedule: Schedule,
    draw: Callable[[int], Table] = lambda _: prices(48),
    held_out: Table | None = None,
    reduction: str = "none",
) -> Job:
    model = mlp(6, 40, 40, 1, activation=nn.SiLU)

    def loss(model: nn.Module, rows: Table) -> Tensor:
        guess = model(rows["features"])[:, 0]
        return functional.mse_loss(guess, rows["price"], reduction=reduction)

    batches = [draw(index) for index in range(1200)]
    return Job(
        model, optimizer(model.parameters()), schedule, batches, held_out or prices(3000), loss
    )
