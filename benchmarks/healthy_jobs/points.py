"""Generative models of points in the plane, and a regression on a table."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

from .job import Job, Metric, mlp, warm_cosine


def moons(count: int) -> Tensor:
    """Two half circles that hook into each other."""
    angle = math.pi * torch.rand(count)
    side = 2 * torch.randint(2, (count, 1)) - 1
    arc = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], 1)
    return side * arc + 0.05 * torch.randn(count, 2)


def distance_from_moons(points: Tensor) -> float:
    """The sliced Wasserstein distance. A Gaussian of the right mean and covariance has 0.17."""
    angles = torch.arange(64) * math.pi / 64
    directions = torch.stack([angles.cos(), angles.sin()])
    made, real = ((each @ directions).sort(0).values for each in (points, moons(len(points))))
    return (made - real).square().mean().sqrt().item()


class Diffusion(Job):
    """DDPM: predicts the noise at a random one of 100 levels."""

    batches = 3000
    metric = Metric("sliced Wasserstein distance", higher_is_better=False, bar=0.1)
    LEVELS = 100

    def __init__(self) -> None:
        super().__init__()
        self.betas = torch.linspace(1e-4, 0.12, self.LEVELS)
        self.kept = (1 - self.betas).cumprod(0)
        phases = torch.arange(self.LEVELS)[:, None] * torch.logspace(-2, -0.3, 7)
        self.level_codes = torch.cat([phases.sin(), phases.cos()], 1)
        self.network = mlp(2 + 14, 64, 64, 64, 2, activation=nn.SiLU)
        optimizer = torch.optim.AdamW(self.parameters(), lr=4e-3)
        self.optimizers, self.schedulers = [optimizer], [warm_cosine(optimizer, self.batches)]

    def noise_in(self, points: Tensor, levels: Tensor) -> Tensor:
        noise: Tensor = self.network(torch.cat([points, self.level_codes[levels]], 1))
        return noise

    def loss(self, batch: int) -> Tensor:
        levels, noise = torch.randint(self.LEVELS, (128,)), torch.randn(128, 2)
        kept = self.kept[levels, None]
        noisy = kept.sqrt() * moons(128) + (1 - kept).sqrt() * noise
        return functional.mse_loss(self.noise_in(noisy, levels), noise)

    def quality(self) -> float:
        points = torch.randn(4000, 2)
        for level in reversed(range(self.LEVELS)):
            beta, kept = self.betas[level], self.kept[level]
            noise = self.noise_in(points, torch.full((len(points),), level))
            points = (points - beta / (1 - kept).sqrt() * noise) / (1 - beta).sqrt()
            points += beta.sqrt() * torch.randn_like(points)
        return distance_from_moons(points)


class Gan(Job):
    """The non-saturating loss. A guard steps its optimizers together, so both move at once."""

    batches = 2500
    metric = Metric("sliced Wasserstein distance", higher_is_better=False, bar=0.1)

    def __init__(self) -> None:
        super().__init__()
        self.generator = mlp(8, 48, 48, 2)
        self.critic = mlp(2, 48, 48, 1, activation=lambda: nn.LeakyReLU(0.2))
        self.optimizers = [
            torch.optim.Adam(self.generator.parameters(), lr=1e-3, betas=(0.5, 0.999)),
            torch.optim.Adam(self.critic.parameters(), lr=3e-3, betas=(0.5, 0.999)),
        ]
        self.schedulers = [LinearLR(each, 1, 0, self.batches) for each in self.optimizers]

    def loss(self, batch: int) -> Tensor:
        made = self.generator(torch.randn(96, 8))
        # The sum has one backward pass, in which each loss must reach only its own network.
        self.critic.requires_grad_(False)
        of_generator = -functional.logsigmoid(self.critic(made)).mean()
        self.critic.requires_grad_(True)
        on_real, on_made = self.critic(torch.cat([moons(96), made.detach()])).chunk(2)
        of_critic = -(functional.logsigmoid(on_real) + functional.logsigmoid(-on_made)).mean()
        return of_generator + of_critic

    def quality(self) -> float:
        return distance_from_moons(self.generator(torch.randn(4000, 8)))


class Flow(Job):
    """RealNVP by maximum likelihood. The loss starts above zero and ends below it."""

    batches = 1500
    metric = Metric("negative log-likelihood", higher_is_better=False, bar=-0.4)

    def __init__(self) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(mlp(1, 32, 32, 2) for _ in range(4))
        optimizer = torch.optim.Adamax(self.parameters(), lr=5e-3)
        self.optimizers, self.schedulers = [optimizer], [CosineAnnealingLR(optimizer, self.batches)]

    def loss_of(self, count: int) -> Tensor:
        fixed, moved = (moons(count) / 2).chunk(2, 1)
        log_determinant = torch.zeros(count, 1)
        for coupling in self.couplings:
            shift, raw_scale = coupling(fixed).chunk(2, 1)
            log_scale = 2 * raw_scale.tanh()
            fixed, moved = (moved + shift) * log_scale.exp(), fixed
            log_determinant = log_determinant + log_scale
        return torch.mean((fixed**2 + moved**2) / 2 - log_determinant) + math.log(2 * math.pi)

    def loss(self, batch: int) -> Tensor:
        return self.loss_of(128)

    def quality(self) -> float:
        return self.loss_of(4000).item()


class HeavyTails(Job):
    """Squared error on Friedman's function, under Student's t noise with 3 degrees of freedom."""

    batches = 4000
    metric = Metric("R² without the noise", higher_is_better=True, bar=0.9)

    def __init__(self) -> None:
        super().__init__()
        self.network = mlp(10, 64, 64, 1)
        self.noise = torch.distributions.StudentT(3.0, scale=0.3)
        self.optimizers = [torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, nesterov=True)]

    def predicted_and_true(self, count: int) -> tuple[Tensor, Tensor]:
        features = torch.rand(count, 10)
        a, b, c, d, e = features.T[:5]
        true = 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        # Both sides are standardised, as they would be in practice.
        return self.network((features - 0.5) * math.sqrt(12))[:, 0], (true - 14.4) / 4.9

    def loss(self, batch: int) -> Tensor:
        predicted, true = self.predicted_and_true(64)
        return functional.mse_loss(predicted, true + self.noise.sample(true.shape))

    def quality(self) -> float:
        predicted, true = self.predicted_and_true(4000)
        return 1 - (functional.mse_loss(predicted, true) / true.var()).item()
