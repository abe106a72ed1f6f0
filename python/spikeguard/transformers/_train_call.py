"""Puts the guard between the backward pass and the optimizer step of a Transformers Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from .. import _engine
from .._errors import InputError, TrainingSpikeException
from .._torch.communicators import communicator_for, find_communicator
from .._torch.in_trainer import InTrainer, check_options
from .._torch.non_finite_state import finite_names
from .._torch.wrapping import require_attributes
from .._verdict import Verdict
from ._checkpoints import resume, save_state
from ._logs import LossLog, mark_trl_metrics
from ._measuring import Measuring
from ._set_up import makes_its_own_batches, options_for, parts_of

TESTED = "Transformers 5.9"


class TrainCall(TrainerCallback):
    """The calls of `train`, one at a time. A callback, to hear when a step begins and ends."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self.checkpoint: str | None = None
        self.change_is_announced = False
        self.logs = LossLog()
        self._guard: InTrainer | None = None
        self._finite_before_resume: list[str] = []
        self._finished_calls = 0
        self._step, self._hooks = ExitStack(), ExitStack()
        self._is_judged = self._is_open = self._is_left_out = self._has_news = False
        self._take_back_metrics: Callable[[], None] = lambda: None
        self._measuring = Measuring(trainer, ())

    @contextmanager
    def running(self) -> Iterator[None]:
        trainer = self._trainer
        self._finite_before_resume = finite_names(trainer.model)
        # First in line, so that the other callbacks find the step finished.
        trainer.callback_handler.callbacks.insert(0, self)
        try:
            yield
        except BaseException as error:
            if self._guard is not None and self._guard.is_running:
                self._guard.guarded.note_exit(error)
            raise
        finally:
            trainer.callback_handler.callbacks.remove(self)
            self._close()
            self.checkpoint = None

    def finish(self) -> None:
        self.require_finite_state(on_all_ranks=True)
        if self._guard is not None and self._guard.is_running:
            self._guard.finish()
        self._finished_calls += 1

    def _close(self) -> None:
        self._step.close()
        self._hooks.close()
        if self._guard is not None:
            self._guard.close()
        self._guard, self._is_open, self._is_judged = None, False, False

    # The Trainer's events

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # With auto_find_batch_size, training begins again after running out of memory.
        self._close()
        trainer = self._trainer
        # DeepSpeed spreads the model over all ranks, whatever the arguments say.
        is_spread = trainer.is_deepspeed_enabled
        communicator = find_communicator(None) if is_spread else communicator_for(args.world_size)
        require_attributes(trainer.accelerator.gradient_state, ("_set_sync_gradients",), TESTED)
        options = options_for(trainer, communicator, self._options)
        self._measuring = measuring = Measuring(trainer, check_options(options).signals())
        self._hooks.enter_context(measuring.watching_outputs())
        parts = parts_of(trainer)
        self._guard = InTrainer("Transformers", communicator, options, parts, measuring.rerun)
        self.logs = LossLog()
        if self.checkpoint is not None:
            resume(self._guard, Path(self.checkpoint), state, self._finite_before_resume)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_judged:
            raise InputError(
                f"{type(self._trainer).__name__} stepped without a verdict: its training_step must "
                "call that of GuardMixin, or come after it among the base classes"
            )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_judged = False
        self._step.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_news and args.logging_strategy != "no":
            control.should_log = True
        # A requeued job resumes from the newest checkpoint, which the return may have outdated.
        if self._trainer.verdict.rollback and args.save_strategy in ("steps", "epoch"):
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._guard and self._guard.is_running and not control.should_training_stop:
            self._guard.guarded.run.end_epoch()

    # One micro-batch

    def run_micro_batch(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, num_items: Any
    ) -> Tensor:
        guard, trainer = self._guard, self._trainer
        if guard is None:
            return training_step(model, inputs, num_items)
        if not self._is_open:
            self._begin_batch(guard, inputs)
        if self._is_left_out:
            loss = torch.zeros((), device=trainer.args.device)
        else:
            if self._measuring.can_be_run_again(inputs):
                guard.hold((inputs, num_items))
            tokens = self._measuring.count_tokens(inputs, num_items)
            loss = training_step(model, inputs, num_items)
            self._measuring.observe(guard.guarded, loss, tokens, num_items)
        if trainer.accelerator.sync_gradients:
            self._judge(guard)
        # Without the filter, one NaN would stay in the Trainer's running sum for good.
        is_as_given = trainer.args.logging_nan_inf_filter or not guard.guarded.may_intervene
        return loss if is_as_given else loss.nan_to_num(0, 0, 0)

    def _begin_batch(self, guard: InTrainer, inputs: Any) -> None:
        trainer = self._trainer
        if not guard.is_running:
            searched = trainer.state.train_batch_size if trainer.args.auto_find_batch_size else None
            guard.begin(inputs, f"call {self._finished_calls + 1}", searched)
        guard.follow([trainer.optimizer])
        run, self._is_open, self._is_left_out = guard.guarded.run, True, False
        self._take_back_metrics = mark_trl_metrics(trainer)
        if not makes_its_own_batches(trainer):
            self._is_left_out = run.leaves_out_next()
            if not self._is_left_out:
                run.open_batch()

    # The verdict

    def _judge(self, guard: InTrainer) -> None:
        trainer, guarded, self._is_open = self._trainer, guard.guarded, False
        if not self._is_left_out:
            self._measuring.require_signals()
        if self.change_is_announced:
            guard.announce_change()
            self.change_is_announced = False
        try:
            verdict = guarded.run.pass_over() if self._is_left_out else guard.check()
        except TrainingSpikeException as raised:
            self._report_raise(guard, raised.verdict)
            raise
        trainer.verdict, self._is_judged = verdict, True
        self._has_news = guard.note(verdict) and verdict.action != "observe"
        self.logs.note(verdict)
        if not (verdict.applied or verdict.overflow or makes_its_own_batches(trainer)):
            self._take_back_metrics()
        self._carry_out(guard, verdict)

    def _carry_out(self, guard: InTrainer, verdict: Verdict) -> None:
        trainer, guarded = self._trainer, guard.guarded
        # The Trainer reads from the stack whether to step the schedule.
        guarded.stack.show_step(guarded.counts_as_step(verdict))
        if not trainer.is_deepspeed_enabled:
            self._step.enter_context(guarded.stepping(verdict.lr_scale))
            # Accelerate then leaves the optimizer alone.
            trainer.accelerator.gradient_state._set_sync_gradients(verdict.applied)
            self._step.callback(trainer.accelerator.gradient_state._set_sync_gradients, True)
        elif verdict.applied:
            guarded.step(verdict.lr_scale, None)
            guarded.clear_gradients()
        elif guarded.counts_as_step(verdict):
            guarded.step_schedulers()

    def _report_raise(self, guard: InTrainer, verdict: Verdict) -> None:
        trainer = self._trainer
        trainer.verdict = verdict
        guard.note(verdict)
        trainer.log(guard.counts())
        if verdict.rollback is not None and guard.folder is not None:
            trainer.save_model(str(guard.folder / "best"), _internal_call=True)
            where = _engine.printable(str(guard.folder / "best"))
            guard.guarded.run.tell(f"the best weights are in {where}")

    def complete_logs(self, logs: dict[str, float]) -> None:
        if self._guard is not None and self._guard.is_running:
            is_of_training = "loss" in logs or "train_loss" in logs
            self.logs.correct(logs)
            logs.update(self._guard.counts() if is_of_training else {})

    # Checkpoints

    def require_finite_state(self, on_all_ranks: bool) -> None:
        if self._guard is not None and self._guard.is_running:
            self._guard.guarded.require_finite_state(on_all_ranks)

    def save(self, folder: Path) -> None:
        if self._guard is not None and self._guard.is_running:
            save_state(self._guard, folder)
