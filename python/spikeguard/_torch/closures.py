"""A step of the caller's own may run a closure, whose results would differ by rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class OwnClosures:
    def __init__(self, average_pass: Callable[[float], float]) -> None:
        """`average_pass` averages the gradients over the ranks, and returns the mean loss."""
        self._average_pass = average_pass
        self._expected: set[int] = set()

    def watch(self, optimizers: Sequence[Optimizer], undo: ExitStack) -> None:
        for optimizer in optimizers:
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                undo.enter_context(optimizer.register_step_pre_hook(self.hook))

    def expect(self, optimizers: Sequence[Optimizer]) -> None:
        """Those that the caller is to step by itself on the last batch."""
        self._expected = set(map(id, optimizers))

    def hook(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if id(optimizer) not in self._expected:
            return None
        self._expected.remove(id(optimizer))
        if not callable(closure):
            return None

        def averaged() -> Any:
            loss = closure()
            if isinstance(loss, Tensor):
                return torch.full_like(loss, self._average_pass(float(loss.detach().mean())))
            mean = self._average_pass(loss if isinstance(loss, float) else 0)
            return mean if isinstance(loss, float) else loss

        if len(args) > 1:
            return (args[0], averaged, *args[2:]), kwargs
        return args, kwargs | {"closure": averaged}
