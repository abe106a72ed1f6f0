"""Puts the guard between the backward pass and the optimizer step of a Lightning Trainer.

No hook of a callback can stop a step or leave out a batch, so four methods of the Trainer's loop
objects are wrapped for the length of one fit.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _errors
from .._errors import InputError
from .._torch.guarded_model import GuardedModel
from .._verdict import Verdict
from ._exception import for_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def wrap_method(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, `wrapper` is called instead, with the original as first argument."""
    if not hasattr(owner, name):
        raise InputError(
            f"GuardCallback does not know this version of Lightning: {type(owner).__name__} has "
            f"no {name}"
        )
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


class GuardedLoop:
    def __init__(
        self,
        trainer: Trainer,
        guarded: GuardedModel,
        undo: ExitStack,
        on_verdict: Callable[[Verdict], None],
    ) -> None:
        self._trainer, self._guarded, self._on_verdict = trainer, guarded, on_verdict
        self._applied = self._observing = False
        epoch_loop = trainer.fit_loop.epoch_loop
        optimization = epoch_loop.automatic_optimization
        wrap_method(undo, optimization, "run", self._run_micro_batch)
        wrap_method(undo, optimization, "_training_step", self._training_step)
        wrap_method(undo, optimization, "_optimizer_step", self._optimizer_step)
        wrap_method(undo, epoch_loop, "update_lr_schedulers", self._update_schedulers)

    def _run_micro_batch(
        self, run: Callable[..., Any], optimizer: object, batch_idx: int, kwargs: object
    ) -> Any:
        trainer, guarded = self._trainer, self._guarded
        while guarded.position.epoch < trainer.current_epoch:
            guarded.run.end_epoch()
        self._applied = False
        # A checkpoint from the moment of a raise has Lightning draw the refused batch once more.
        if batch_idx // trainer.accumulate_grad_batches < guarded.position.batch_in_epoch:
            return {}
        if guarded.run.next_is_excluded():
            if not trainer.fit_loop._should_accumulate():
                self._on_verdict(guarded.run.pass_over())
            return {}
        if not guarded.run.batch_is_open():
            guarded.run.open_batch()
        self._observing = True
        return run(optimizer, batch_idx, kwargs)

    def _training_step(self, training_step: Callable[..., Any], kwargs: object) -> Any:
        result = training_step(kwargs)
        if self._observing and result.loss is not None:
            # Lightning has divided the loss by the accumulation count.
            self._guarded.observe("loss", result.loss * self._trainer.accumulate_grad_batches)
            for name in self._guarded.signals:
                if name in result.extra:
                    self._guarded.observe(name, result.extra[name])
        return result

    def _optimizer_step(
        self, optimizer_step: Callable[..., None], batch_idx: int, closure: Callable[[], Any]
    ) -> None:
        losses = [closure()]
        self._observing = False
        try:
            verdict = self._guarded.run.check()
        except _errors.TrainingSpikeException as raised:
            self._on_verdict(raised.verdict)
            raise for_lightning(raised, batch_idx) from None
        self._on_verdict(verdict)
        self._applied = verdict.applied
        if verdict.applied:
            with self._guarded.stepping(verdict.lr_scale):
                # The optimizer's first call gets the pass that has been judged. LBFGS makes more.
                optimizer_step(batch_idx, lambda: losses.pop() if losses else closure())

    def _update_schedulers(
        self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        if self._applied or interval != "step":
            update(interval, update_plateau_schedulers)
