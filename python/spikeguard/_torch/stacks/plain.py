"""How gradients are made, found, applied and dropped in plain PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..communicators import Communicator
from ..gradients import Gradients, Placement
from ..scaler import LossScaler
from ..state.holders import WeightView


class Stack:
    """The other stacks override what they do otherwise."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], scaler: Any) -> None:
        self.model, self.optimizers = model, optimizers
        self.scaler: Any = None
        if scaler is not None and scaler.is_enabled():
            self.scaler = LossScaler(scaler, optimizers)
        self.schedulers: list[Any] = []
        self.weights: WeightView | None = None
        # Set where the caller's own step would not be the one that the verdict allows.
        self.why_not_check = ""
        self.needs_closure = any(map(_needs_closure, optimizers))
        self._stepped: Sequence[Any] = optimizers

    def gradients(
        self, communicator: Communicator, placement: Placement | None, otherwise: Placement
    ) -> Gradients:
        return Gradients(self.model, self.optimizers, communicator, placement, otherwise)

    def take_over(self, undo: ExitStack) -> None:
        """For as long as the guard is open."""

    # A stack may add up several micro-batches by itself.

    def accumulation(self) -> int:
        return 1

    def ends_batch_with(self, loader: object) -> bool:
        """Whether the loader's last item completes a batch, however few that has."""
        return False

    def takes_micro_batch(self) -> bool:
        """After a backward pass. True if more of them follow before the step."""
        return False

    def backward(self, loss: Tensor, is_last: bool) -> None:
        (self.scaler.scaler.scale(loss) if self.scaler else loss).backward()

    def step(self, evaluate: Callable[[], float] | None) -> None:
        for optimizer, stepped in zip(self.optimizers, self._stepped, strict=True):
            if evaluate and self.needs_closure and _needs_closure(optimizer):
                # LBFGS decorates its closure, which a function of the extension cannot bear.
                stepped.step(partial(evaluate))
            else:
                stepped.step()

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        if self.scaler is not None:
            self.scaler.forget_batch()

    def show_step(self, counts: bool) -> None:
        """Tells the stack whether its schedule is to move on after this batch."""

    def end_without_step(self, is_overflow: bool) -> None:
        """A batch that was run is not applied."""


def _needs_closure(optimizer: object) -> bool:
    step = getattr(optimizer, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is closure.empty
