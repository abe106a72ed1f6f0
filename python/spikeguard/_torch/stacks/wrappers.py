"""The optimizers of Accelerate and of Lightning, which wrap PyTorch's and bring a loss scaler."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..._errors import InputError
from ..wrapping import is_of_class, require_attributes
from .plain import Stack

_OWN_SCALER = "the optimizer's own step would unscale the gradients a second time"


class AcceleratedStack(Stack):
    """It steps the inner optimizers, since the wrappers ignore calls between two syncs."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
        self._wrappers = [each for each in optimizers if is_of_class(each, "AcceleratedOptimizer")]
        for each in self._wrappers:
            require_attributes(
                each, ("_is_overflow", "gradient_state", "scaler"), "Accelerate 1.13"
            )
        kind = self._wrappers[0].accelerator_state.distributed_type
        if kind in ("XLA", "MEGATRON_LM"):
            raise InputError(f"under {kind.value}, Accelerate keeps the gradients from the guard")
        inner = [_inside(each) for each in optimizers]
        super().__init__(model, inner, scaler or self._wrappers[0].scaler)
        self._state = self._wrappers[0].gradient_state
        self.why_not_check = _OWN_SCALER if self.scaler else ""

    def accumulation(self) -> int:
        return int(self._state.num_steps)

    def ends_batch_with(self, loader: object) -> bool:
        return bool(self._state.sync_with_dataloader) and hasattr(loader, "end_of_dataloader")

    def takes_micro_batch(self) -> bool:
        return not self._state.sync_gradients

    def show_step(self, counts: bool) -> None:
        # A prepared scheduler reads it, and so does `accelerator.optimizer_step_was_skipped`.
        for each in self._wrappers:
            each._is_overflow = not counts


class LightningStack(Stack):
    """Fabric, or a Trainer's manual optimization. Their wrappers count steps and call hooks."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
        wrapper = next(each for each in optimizers if _inside(each) is not each)
        require_attributes(wrapper, ("_strategy",), "Lightning 2.6")
        strategy = wrapper._strategy
        precision = getattr(strategy, "precision_plugin", None) or strategy.precision
        own = getattr(precision, "scaler", None)
        super().__init__(model, [_inside(each) for each in optimizers], scaler or own)
        self._stepped = optimizers
        self.why_not_check = _OWN_SCALER if own is not None else ""
        fabrics = (base for base in type(wrapper).__mro__ if base.__name__ == "_FabricOptimizer")
        self._fabric: Any = next((sys.modules[base.__module__] for base in fabrics), None)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self._fabric is None:
            return super().backward(loss, is_last)
        # Under mixed precision, Fabric's modules refuse a backward pass that is not its own.
        self._fabric._in_fabric_backward = True
        try:
            return super().backward(loss, is_last)
        finally:
            self._fabric._in_fabric_backward = False


def _inside(optimizer: Any) -> Any:
    while is_of_class(optimizer, "AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer
