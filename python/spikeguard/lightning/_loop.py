"""Puts the guard between the backward pass and the optimizer step of a Lightning Trainer.

No hook of a callback can stop a step or leave out a batch, so methods of the Trainer's loop objects
are wrapped for the length of one fit.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _errors
from .._torch.in_trainer import InTrainer
from .._torch.wrapping import is_of_class, require_attributes, wrap_method
from .._verdict import Verdict
from ._exception import for_lightning
from ._logged import Logged, Mark
from ._packages import TESTED

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def wrap_private(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    require_attributes(owner, (name,), TESTED)
    wrap_method(undo, owner, name, wrapper)


class GuardedLoop:
    """What automatic and manual optimization have in common."""

    def __init__(
        self, trainer: Trainer, undo: ExitStack, on_verdict: Callable[[Verdict], None]
    ) -> None:
        self._trainer, self._on_verdict = trainer, on_verdict
        self.guard: InTrainer
        self.experiment_name = ""
        self._logged = Logged(trainer)
        self._mark: Mark | None = None
        self._is_refused = False
        self._own_signals: list[str] = []
        self._unseen_signals: set[str] | None = None
        require_attributes(
            trainer.fit_loop.epoch_loop, ("_results", "_batches_that_stepped"), TESTED
        )
        wrap_private(undo, trainer._logger_connector, "on_batch_end", self._end_micro_batch)
        for callback in trainer.callbacks:
            if is_of_class(callback, "WeightAveraging"):
                wrap_private(undo, callback, "should_update", self._should_average)

    def rerun(self, item: Any) -> Tensor:
        raise NotImplementedError

    def log_counts(self) -> None:
        step = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        if counts := self.guard.counts():
            for logger in self._trainer.loggers:
                logger.log_metrics(counts, step)
                logger.save()

    def _begin_batch(self, batch: object) -> None:
        guard, trainer = self.guard, self._trainer
        if not guard.is_running:
            length = trainer.num_training_batches
            guard.begin(batch, self.experiment_name, length if isinstance(length, int) else None)
        guard.follow(trainer.optimizers)
        while guard.guarded.position.epoch < trainer.current_epoch:
            guard.guarded.run.end_epoch()
        self._is_refused = False
        self._mark = self._logged.mark() if guard.guarded.may_intervene else None

    def _observe_signals(self, values: Any) -> None:
        guarded = self.guard.guarded
        names = [name for name in guarded.signals if name not in self._own_signals]
        if self._unseen_signals is None:
            self._unseen_signals = set(names)
        for name in names:
            if name in values:
                guarded.observe(name, values[name])
                self._unseen_signals.discard(name)

    def _judge(self, batch_idx: int) -> Verdict:
        if self._unseen_signals:
            self.guard.guarded.run.tell(
                f"the signal {min(self._unseen_signals)!r} has no value yet, so it is not judged; "
                "return it from training_step, or under manual optimization log it before the step"
            )
            self._unseen_signals = set()
        try:
            verdict = self.guard.check()
        except _errors.TrainingSpikeException as raised:
            self._note(raised.verdict)
            raise for_lightning(raised, batch_idx) from None
        self._note(verdict)
        return verdict

    def _note(self, verdict: Verdict) -> None:
        self._is_refused = self._is_refused or not (verdict.applied or verdict.overflow)
        self._take_back_logs()
        if self.guard.note(verdict):
            self.log_counts()
        self._on_verdict(verdict)

    def _take_back_logs(self) -> None:
        if self._is_refused and self._mark is not None:
            self._mark.take_back()

    def _end_micro_batch(self, end: Callable[[], None]) -> None:
        # Once more, for what the hooks have logged since the verdict.
        if self._trainer.training:
            self._take_back_logs()
        end()

    def _should_average(self, should_update: Callable[..., bool], **place: Any) -> bool:
        return should_update(**place) and not (self._is_refused and "step_idx" in place)


class AutomaticLoop(GuardedLoop):
    def __init__(
        self, trainer: Trainer, undo: ExitStack, on_verdict: Callable[[Verdict], None]
    ) -> None:
        super().__init__(trainer, undo, on_verdict)
        self._is_open = self._is_left_out = self._observing = self._has_loss = False
        self._counts_as_step = True
        epoch_loop = trainer.fit_loop.epoch_loop
        self._optimization = optimization = epoch_loop.automatic_optimization
        require_attributes(optimization, ("_skip_backward", "_training_step"), TESTED)
        self._bare_training_step = optimization._training_step
        wrap_private(undo, optimization, "run", self._run_micro_batch)
        wrap_private(undo, optimization, "_training_step", self._training_step)
        wrap_private(undo, optimization, "_optimizer_step", self._optimizer_step)
        wrap_private(undo, epoch_loop, "update_lr_schedulers", self._update_schedulers)

    def rerun(self, item: Any) -> Tensor:
        mark = self._logged.mark()
        try:
            loss: Tensor = self._bare_training_step(item).loss
        finally:
            mark.take_back()
        return loss * int(self._trainer.accumulate_grad_batches)

    def _run_micro_batch(
        self, run: Callable[..., Any], optimizer: object, batch_idx: int, kwargs: Any
    ) -> Any:
        trainer, guard = self._trainer, self.guard
        # Weight averaging ends with a pass that only renews BatchNorm's statistics.
        if self._optimization._skip_backward:
            self._counts_as_step, self._is_refused = True, False
            return run(optimizer, batch_idx, kwargs)
        # A step that takes the iterator draws for itself, so it has to run even if it is excluded.
        is_drawn = "batch" in kwargs
        self._counts_as_step = False
        if not self._is_open:
            self._begin_batch(kwargs.get("batch"))
            guarded = guard.guarded
            # A checkpoint from the moment of a raise has Lightning draw that batch once more.
            number = batch_idx // trainer.accumulate_grad_batches
            if is_drawn and number < guarded.position.batch_in_epoch:
                return {}
            self._is_open, self._has_loss = True, False
            self._is_left_out = is_drawn and guarded.run.leaves_out_next()
            if is_drawn and not self._is_left_out:
                guarded.run.open_batch()
        if self._is_left_out:
            if not trainer.fit_loop._should_accumulate():
                self._is_open = False
                self._note(guard.guarded.run.pass_over())
            return {}
        if is_drawn:
            guard.hold(kwargs)
        self._observing = True
        return run(optimizer, batch_idx, kwargs)

    def _training_step(self, training_step: Callable[..., Any], kwargs: object) -> Any:
        result = training_step(kwargs)
        if self._observing and result.loss is None:
            self.guard.let_go()
        elif self._observing:
            self._has_loss = True
            # Lightning has divided the loss by the accumulation count.
            self.guard.guarded.observe("loss", result.loss * self._trainer.accumulate_grad_batches)
            self._observe_signals(result.extra)
        return result

    def _optimizer_step(
        self, optimizer_step: Callable[..., None], batch_idx: int, closure: Callable[[], Any]
    ) -> None:
        if self._optimization._skip_backward:
            return optimizer_step(batch_idx, closure)
        losses, guarded = [closure()], self.guard.guarded
        self._observing = self._is_open = False
        guarded.gradients.are_absent = not self._has_loss
        verdict = self._judge(batch_idx)
        # Unguarded, Lightning counts a step that its scaler has dropped.
        self._counts_as_step = verdict.overflow or guarded.counts_as_step(verdict)
        if verdict.applied:
            with guarded.stepping(verdict.lr_scale):
                # The optimizer's first call gets the pass that has been judged. LBFGS makes more.
                optimizer_step(batch_idx, lambda: losses.pop() if losses else closure())
        elif self._counts_as_step:
            progress = self._optimization.optim_progress.optimizer.step
            progress.increment_ready()
            progress.increment_completed()
        return None

    def _update_schedulers(
        self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        if self._counts_as_step or interval != "step":
            update(interval, update_plateau_schedulers)
