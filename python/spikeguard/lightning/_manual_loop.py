"""Guards a `training_step` that steps its own optimizers, of which there may be several."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._errors import InputError
from .._verdict import Verdict
from ._loop import GuardedLoop, wrap_private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _later_losses(optimizers: int) -> list[str]:
    return [f"loss_{number}" for number in range(2, optimizers + 1)]


def options_for_several(options: Mapping[str, Any], optimizers: int) -> dict[str, Any]:
    """Each further loss of a step has a level of its own. So has its gradient, but no detector."""
    if optimizers < 2:
        return dict(options)
    return dict(options) | {
        "signals": {name: {} for name in _later_losses(optimizers)}
        | dict(options.get("signals", {})),
        "grad_norm": {"on_spike": "observe"} | options.get("grad_norm", {}),
    }


class ManualLoop(GuardedLoop):
    """A verdict comes before each step that follows a backward pass, and holds until the next."""

    def __init__(
        self, trainer: Trainer, undo: ExitStack, on_verdict: Callable[[Verdict], None]
    ) -> None:
        super().__init__(trainer, undo, on_verdict)
        self._verdict: Verdict | None = None
        self._verdicts_in_step = 0
        self._own_signals = _later_losses(len(trainer.optimizers))
        # Under which names the losses of this step's remaining verdicts are observed.
        self._signals: list[str] = []
        self._has_new_gradients = self._is_stepping = False
        wrap_private(undo, trainer.fit_loop.epoch_loop.manual_optimization, "run", self._run_batch)
        wrap_private(undo, trainer.strategy, "backward", self._backward)
        wrap_private(undo, trainer.strategy, "optimizer_step", self._optimizer_step)

    def _run_batch(self, run: Callable[..., Any], kwargs: Any) -> Any:
        # The module may accumulate over several calls.
        if not self._has_new_gradients:
            self._begin_batch(kwargs.get("batch"))
        self._signals = ["loss", *self._own_signals]
        self._verdict, self._verdicts_in_step = None, 0
        output = run(kwargs)
        if self._verdicts_in_step > 1 and not self._has_new_gradients:
            self._judge_as_adversaries()
        return output

    def _judge_as_adversaries(self) -> None:
        """The first of several losses may rise because the other network has become better."""
        options = self.guard.options
        loss, recovery = options.get("loss", {}), options.get("recovery", {})
        if options.get("recover") and "on_level_shift" not in loss and "signal" not in recovery:
            options["loss"] = loss | {"on_level_shift": "observe"}
            self.guard.reopen()
            self.guard.guarded.run.tell(
                "this step has several losses, so recover only mends sudden damage; to have it "
                "judge the progress, name a signal in recovery.signal"
            )

    def _backward(
        self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_stepping:
            self._has_new_gradients = True
            self.guard.guarded.observe(self._signals[0], loss.mean())
        return backward(loss, *args, **kwargs)

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: object, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        results, guarded = [closure()], self.guard.guarded
        if self._has_new_gradients or self._verdict is None:
            if not self._has_new_gradients and guarded.gradients.exist():
                raise InputError("the guard has seen no loss before this step; use manual_backward")
            self._has_new_gradients = False
            self._verdicts_in_step += 1
            self._observe_signals(self._trainer.callback_metrics)
            self._signals = self._signals[1:] or self._signals
            self._verdict = self._judge(self._trainer.fit_loop.epoch_loop.batch_idx)
        if not self._verdict.applied:
            return results[0]
        self._is_stepping = True
        try:
            with guarded.stepping(self._verdict.lr_scale):
                return step(optimizer, lambda: results.pop() if results else closure(), **kwargs)
        finally:
            self._is_stepping = False
