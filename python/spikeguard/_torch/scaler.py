"""Drives a GradScaler by the verdict of all ranks instead of by this rank's gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from .._errors import InputError

# GradScaler has no floor of its own. Gradients that overflow without any scaling are a fault.
_FLOOR = 1.0


class LossScaler:
    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer]) -> None:
        self.scaler = scaler
        self._optimizers = optimizers
        self._is_idle = False

    def unscale(self) -> None:
        groups = (group for each in self._optimizers for group in each.param_groups)
        # An unguarded run does not count a pass without gradients toward a larger scale.
        self._is_idle = all(each.grad is None for group in groups for each in group["params"])
        if self._is_idle:
            return
        if self.scaler._scale is None:
            raise InputError("the guard has a scaler, so call scaler.scale(loss).backward()")
        for optimizer in self._optimizers:
            state = self.scaler._per_optimizer_states[id(optimizer)]
            if state["stage"] is not OptState.READY:
                continue
            if _unscale_shards(optimizer, self.scaler._scale):
                state["stage"] = OptState.UNSCALED
            else:
                self.scaler.unscale_(optimizer)

    def settings(self) -> list[Tensor]:
        """What `can_back_off` will read."""
        return [] if self.scaler._scale is None else [self.scaler._scale]

    def can_back_off(self, read: Callable[[Tensor], float]) -> bool:
        scale = self.scaler._scale
        return (self.scaler.get_scale() if scale is None else read(scale)) > _FLOOR

    def update(self, overflow: bool) -> None:
        scale = self.scaler._scale
        if scale is None or (self._is_idle and not overflow):
            return
        self.scaler._per_optimizer_states[id(self._optimizers[0])]["found_inf_per_device"] = {
            scale.device: scale.new_full((), float(overflow))
        }
        for optimizer in self._optimizers[1:]:
            self.scaler._per_optimizer_states.pop(id(optimizer), None)
        self.scaler.update()

    def forget_batch(self) -> None:
        self.scaler._per_optimizer_states.clear()

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """For a framework's own step, which would unscale and update a second time."""
        self.scaler._enabled = False
        try:
            yield
        finally:
            self.scaler._enabled = True


def _unscale_shards(optimizer: Optimizer, scale: Tensor) -> bool:
    """Where there are DTensors, for which the scaler would ask all ranks about overflows."""
    groups = optimizer.param_groups
    grads = [each.grad for group in groups for each in group["params"] if each.grad is not None]
    if not any(hasattr(each, "_local_tensor") for each in grads):
        return False
    shards = [getattr(each, "_local_tensor", each) for each in grads]
    usual = torch.float32, torch.strided, scale.device.type
    if any((each.dtype, each.layout, each.device.type) != usual for each in shards):
        return False
    inverse, unread = scale.double().reciprocal().float(), torch.zeros_like(scale)
    with torch.no_grad():
        torch._amp_foreach_non_finite_check_and_unscale_(shards, unread, inverse)
    return True
