"""What the runner needs to know of a job."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    bar: float
    """What the unguarded run must reach to count as healthy."""

    def is_met_by(self, value: float) -> bool:
        return value >= self.bar if self.higher_is_better else value <= self.bar


class Job(nn.Module):
    """A model with its data and recipe.

    All randomness comes from PyTorch's global generator, which the runner seeds before each call.
    """

    batches: int
    metric: Metric
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[LRScheduler] = ()
    max_grad_norm: float | None = None

    def loss(self, batch: int) -> Tensor:
        """The loss of that batch. Under a guard, indices may be left out or come again."""
        raise NotImplementedError

    def quality(self) -> float:
        """The metric, on data or episodes that were not trained on."""
        raise NotImplementedError


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def warm_cosine(optimizer: Optimizer, steps: int) -> LRScheduler:
    """A linear warm-up over 5% of the steps, and a cosine down to a tenth of the rate."""

    def factor(step: int) -> float:
        return min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    return LambdaLR(optimizer, factor)
