"""What the outcome benchmark needs to know of a job."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

Schedule = Callable[[float], float]
"""From the share of the run that is done to the factor on the rate."""


@dataclass
class Job:
    model: nn.Module
    optimizer: Optimizer
    schedule: Schedule
    batches: Sequence[Any]
    held_out: Any
    loss: Callable[[nn.Module, Any], Tensor]
    """One number, or one for each sample. Its mean on the held-out data is above 0."""
    passes: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        steps = len(self.batches)
        self.scheduler = LambdaLR(self.optimizer, lambda step: self.schedule((step + 1) / steps))

    def loss_of(self, batch: Any) -> Tensor:
        # A backward pass takes about twice the work of a forward pass.
        self.passes += 1 if torch.is_grad_enabled() else 1 / 3
        return self.loss(self.model, batch)

    @torch.no_grad()
    def final_loss(self) -> float:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.loss(self.model.eval(), self.held_out).mean().item()


def constant(done: float) -> float:
    return 1


def up_and_down(peak_at: float) -> Schedule:
    return lambda done: max(0.0, min(done / peak_at, (1.01 - done) / (1.01 - peak_at)))


def cosine(warm_up: float) -> Schedule:
    return lambda done: min(1, done / warm_up) * (0.525 + 0.475 * math.cos(math.pi * done))


def steps_down(done: float) -> float:
    return 1 if done < 0.6 else 0.2 if done < 0.85 else 0.04
