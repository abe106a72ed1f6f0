"""How gradients are made, found, applied and dropped in plain PyTorch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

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
        self.can_be_tallied, self.keeps_gradients = True, False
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

    def can_hold_step(self, own_hooks: Collection[object]) -> bool:
        """Whether `step_unless` gives the bits of `step`, and leaves no trace if it is held."""
        return type(self) is Stack and all(
            _can_be_held(each, own_hooks) for each in self.optimizers
        )

    def step_unless(self, is_held: Tensor) -> None:
        """The device reads `is_held`, and the host does not wait for it."""
        for optimizer in self.optimizers:
            vars(optimizer)["found_inf"] = is_held
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["found_inf"]

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(
                set_to_none=False
            ) if self.keeps_gradients else optimizer.zero_grad()
        if self.scaler is not None:
            self.scaler.forget_batch()

    def show_step(self, counts: bool) -> None:
        """Tells the stack whether its schedule is to move on after this batch."""

    def end_without_step(self, is_overflow: bool) -> None:
        """A batch that was run is not applied."""


def _can_be_held(optimizer: Optimizer, own_hooks: Collection[object]) -> bool:
    groups = optimizer.param_groups
    if type(optimizer) not in (Adam, AdamW, SGD) or not all(each.get("fused") for each in groups):
        return False
    # A hook or a wrapper would be called for a batch that is then refused.
    module = sys.modules[Optimizer.__module__]
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *module._global_optimizer_pre_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    )
    step: Any = vars(optimizer).get("step")
    is_schedulers = hasattr(step, "_wrapped_by_lr_sched")
    is_wrapped = step and not (is_schedulers and step.__wrapped__ is type(optimizer).step)
    if is_wrapped or any(each not in own_hooks for each in hooks):
        return False
    # A parameter's first step makes its state, held or not.
    return all(
        each.grad is None or optimizer.state.get(each)
        for group in groups
        if group.get("momentum") != 0
        for each in group["params"]
    )


def _needs_closure(optimizer: object) -> bool:
    step = getattr(optimizer, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is closure.empty
