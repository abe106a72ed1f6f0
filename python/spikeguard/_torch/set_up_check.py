"""Notices within a run's first steps that its set-up goes round the guard."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._errors import InputError, report
from .communicators import Communicator
from .gradients import Gradients

# A guard may be made in the middle of its first batch, so it takes a second one to be sure.
_STEPS_TO_WATCH = 2

_NO_GRADIENT = (
    "a verdict found a loss but no gradient, so it guards nothing. Either backward has not reached "
    "the optimizer's parameters, or the optimizer has stepped or zeroed them already, or a CUDA "
    "graph fills them and needs gradients_in_place"
)


class SetUpCheck:
    """Inside a trainer it raises. A loop of the user's own may have its reasons, and is told."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        communicator: Communicator,
        framework: str | None,
    ) -> None:
        self._communicator, self._framework = communicator, framework
        self._hooks = ExitStack()
        self._steps = 0
        self._told: set[str] = set()
        self.may_step = False
        for optimizer in optimizers:
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                hook = _weak(self, SetUpCheck._note_step)
                self._hooks.enter_context(optimizer.register_step_pre_hook(hook))
        modules = model.modules() if communicator.size > 1 else ()
        self._replicas = [each for each in modules if isinstance(each, DistributedDataParallel)]

    def close(self) -> None:
        self._hooks.close()

    def before_verdict(self, has_loss: bool, gradients: Gradients) -> None:
        if self._steps < _STEPS_TO_WATCH and has_loss and not gradients.exist():
            self._complain(_NO_GRADIENT)
        if self._steps < _STEPS_TO_WATCH and not self._framework and _accelerate_accumulates():
            self._complain(
                "Accelerate is in the middle of accumulating, and the guard steps all the same; "
                "give it the optimizer that accelerator.prepare has returned"
            )

    def allow_step(self, gradients: Gradients) -> None:
        """Collective. After a verdict that applies its batch."""
        self.may_step = True
        self._steps += 1
        if self._steps == _STEPS_TO_WATCH and self._is_gone_round() and gradients.has("replicated"):
            self._require_averaging(gradients.scan("replicated").norm)
        if self._steps > _STEPS_TO_WATCH:
            self.close()

    def _is_gone_round(self) -> bool:
        """DDP marks its first forward pass. A hook would be compiled in, and cause a recompile."""
        return bool(self._replicas) and not any(each._lazy_init_ran for each in self._replicas)

    def _require_averaging(self, norm: float) -> None:
        norms = self._communicator.share(norm)
        # Some ways of compiling it leave no such mark, and average all the same.
        if max(norms) > 1.001 * min(norms):
            raise InputError(
                "the forward pass goes round DistributedDataParallel, so the ranks' gradients are "
                "not averaged; call the wrapper itself, or give the guard the module inside it"
            )

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        groups = optimizer.param_groups
        # torch.distributed.checkpoint makes an optimizer's state by a step at rate 0.
        moves = any(
            each.grad is not None for group in groups if group.get("lr") for each in group["params"]
        )
        if self.may_step or not moves:
            return
        remedy = "call guard.step in its place"
        if self._framework:
            remedy = f"let {self._framework} step it, or step the wrapper that it gives you"
        self._complain(f"the optimizer steps without a verdict, which is not guarded; {remedy}")

    def _complain(self, text: str) -> None:
        if self._framework:
            raise InputError(text)
        if text not in self._told:
            self._told.add(text)
            report(text)


def _accelerate_accumulates() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and not state.GradientState().sync_gradients


def _weak(check: SetUpCheck, method: Callable[..., None]) -> Callable[..., None]:
    def call(reference: weakref.ref[SetUpCheck], *args: Any) -> None:
        if (alive := reference()) is not None:
            method(alive, *args)

    return partial(call, weakref.ref(check))
