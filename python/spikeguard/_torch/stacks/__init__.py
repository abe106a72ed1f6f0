"""What Accelerate, Lightning Fabric and DeepSpeed put around a model and its optimizers.

None of them is imported. A stack is known by the classes of the objects that the guard is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..wrapping import is_of_class
from .plain import Stack
from .wrappers import AcceleratedStack, LightningStack

__all__ = ["Stack", "stack_of"]


def stack_of(model: nn.Module, optimizers: Sequence[Any], scaler: Any = None) -> Stack:
    engine = next((each for each in model.modules() if is_of_class(each, "DeepSpeedEngine")), None)
    if engine is not None:
        from .deepspeed import DeepSpeedStack

        return DeepSpeedStack(engine, optimizers)
    if any(is_of_class(each, "AcceleratedOptimizer") for each in optimizers):
        return AcceleratedStack(model, optimizers, scaler)
    if any(is_of_class(each, "_FabricOptimizer", "LightningOptimizer") for each in optimizers):
        return LightningStack(model, optimizers, scaler)
    return Stack(model, optimizers, scaler)
