"""The full guard for the Trainer of Hugging Face Transformers."""

from __future__ import annotations

from collections.abc import Sized
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from . import _engine
from ._errors import InputError
from ._options import RunOptions, engine_options
from ._torch.communicators import communicator_for
from ._torch.guarded_model import GuardedModel
from ._torch.non_finite_state import finite_names
from ._verdict import Position, Verdict

__all__ = ["GuardMixin"]

_IGNORED_LABEL = -100


class GuardMixin:
    """Put it before the trainer's class: `class Guarded(GuardMixin, Trainer): ...`.

    The keyword `guard` takes the options of `spikeguard.Guard`, as a dictionary. `directory`
    defaults to the folder `spikeguard` in `output_dir`. `verdict` is the one on the last batch.
    """

    if TYPE_CHECKING:
        # All else comes from the trainer.
        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any("_inner_training_loop" in vars(base) for base in _bases_before_mixin(cls)):
            raise InputError(f"{cls.__name__} must list GuardMixin before the trainer's class")

    def __init__(self, *args: Any, guard: RunOptions | None = None, **kwargs: Any) -> None:
        engine_options(guard or {})
        super().__init__(*args, **kwargs)
        self.verdict: Verdict | None = None
        self._train_call = _TrainCall(self, guard or {})

    def announce_change(self) -> None:
        """Says that the loss changes on purpose with the next verdict, as `Guard`'s does."""
        self._train_call.change_is_announced = True

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._train_call.finite_before_resume = finite_names(self.model)
        # First in line, so that the other callbacks find the step finished.
        self.callback_handler.callbacks.insert(0, self._train_call)
        try:
            output = super().train(*args, **kwargs)  # type: ignore[misc]
            # Not in `on_train_end`, which a pruned trial of a search calls on one rank alone.
            self._train_call.require_finite_state(on_all_ranks=True)
            return output
        finally:
            self.callback_handler.callbacks.remove(self._train_call)
            self._train_call.close()

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        call = self._train_call
        if call.leaves_out_batch():
            return call.pass_over()
        labels = inputs.get("labels")
        loss: Tensor = super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        call.observe(loss, labels, num_items_in_batch)
        return loss

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # A checkpoint begins with this call, on all ranks. Any other may be on one rank alone.
        is_checkpoint = _internal_call and output_dir is not None
        self._train_call.require_finite_state(on_all_ranks=is_checkpoint)
        super().save_model(output_dir, _internal_call)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        self._train_call.save(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        self._train_call.checkpoint = checkpoint


class _TrainCall(TrainerCallback):
    """One call of `train`. A callback, to hear when it begins and when a step is over."""

    def __init__(self, trainer: Any, options: RunOptions) -> None:
        self._trainer, self._options = trainer, options
        self.checkpoint: str | None = None
        self.finite_before_resume: list[str] = []
        self.change_is_announced = False
        self._guarded: GuardedModel | None = None
        self._step = ExitStack()
        self._judged = False
        self._last_loss = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled or "lomo" in str(args.optim).lower():
            raise InputError(
                "DeepSpeed and LOMO change the weights during the backward pass, before a verdict"
            )
        communicator = communicator_for(args.world_size)
        defaults = {
            "directory": Path(args.output_dir, "spikeguard"),
            "data_order": communicator.share(self._data_order())[0],
        }
        self._guarded = guarded = GuardedModel(
            trainer.model_wrapped,
            [getattr(trainer.optimizer, "optimizer", trainer.optimizer)],
            communicator,
            defaults | dict(self._options),
            scaler=trainer.accelerator.scaler,
            framework="Transformers",
        )
        if self.checkpoint is not None:
            self._resume(guarded, Path(self.checkpoint), state)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._judged:
            raise InputError(
                f"{type(self._trainer).__name__} stepped without a verdict: its training_step must "
                "call that of GuardMixin, or come after it among the base classes"
            )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._judged = False
        self._step.close()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._guarded is not None and not control.should_training_stop:
            self._guarded.run.end_epoch()

    def close(self) -> None:
        self._step.close()
        if self._guarded is not None:
            self._guarded.close()
        self._guarded = self.checkpoint = None

    def leaves_out_batch(self) -> bool:
        guarded = self._guarded
        if guarded is None:
            return False
        if not guarded.run.batch_is_open():
            guarded.run.open_batch()
        return guarded.run.next_is_excluded()

    def pass_over(self) -> Tensor:
        """Returns a stand-in for the loss, since the Trainer averages over every step."""
        assert self._guarded is not None
        trainer = self._trainer
        if trainer.accelerator.sync_gradients:
            self._carry_out(self._guarded, self._guarded.run.pass_over())
        share = self._last_loss / trainer.current_gradient_accumulation_steps
        return torch.tensor(share, device=trainer.args.device)

    def observe(self, loss: Tensor, labels: object, num_items: Any) -> None:
        guarded, trainer = self._guarded, self._trainer
        if guarded is None:
            return
        args = trainer.args
        per_token = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if per_token and num_items is not None and isinstance(labels, Tensor) and args.n_gpu <= 1:
            # The Trainer's loss is this micro-batch's sum over the whole batch's token count.
            tokens = labels.ne(_IGNORED_LABEL).sum().to(loss.device)
            ranks = args.world_size if args.average_tokens_across_devices else 1
            guarded.observe("loss", loss.float() * num_items / (tokens * ranks), tokens.float())
        else:
            guarded.observe("loss", loss * trainer.current_gradient_accumulation_steps)
        if trainer.accelerator.sync_gradients:
            if self.change_is_announced:
                guarded.run.announce_change()
                self.change_is_announced = False
            self._carry_out(guarded, guarded.run.check())

    def require_finite_state(self, on_all_ranks: bool) -> None:
        if self._guarded is not None:
            self._guarded.require_finite_state(on_all_ranks)

    def save(self, folder: Path) -> None:
        guarded = self._guarded
        if guarded is not None:
            guarded.run.sync_log()
            path = _state_file(folder, guarded.communicator.rank)
            guarded.communicator.together(
                lambda: _engine.replace_file(path, guarded.run.save_state())
            )

    def _carry_out(self, guarded: GuardedModel, verdict: Verdict) -> None:
        trainer = self._trainer
        trainer.verdict, self._judged = verdict, True
        self._step.enter_context(guarded.stepping(verdict.lr_scale))
        # Accelerate then leaves the optimizer alone, and the Trainer the schedule.
        trainer.accelerator.gradient_state._set_sync_gradients(verdict.applied)
        self._step.callback(trainer.accelerator.gradient_state._set_sync_gradients, True)
        trainer.optimizer._is_overflow = not verdict.applied
        if verdict.applied:
            self._last_loss = verdict.loss

    def _resume(self, guarded: GuardedModel, folder: Path, state: Any) -> None:
        def read() -> str | None:
            files = (_state_file(folder, rank) for rank in (guarded.communicator.rank, 0))
            return next((_engine.read_text(file) for file in files if file.exists()), None)

        guarded.run.withdraw_exemptions(self.finite_before_resume)
        saved = guarded.communicator.together(read)
        if all(guarded.communicator.share(saved is not None)) and saved is not None:
            guarded.load_state(saved)
        else:
            guarded.start_at(Position(state.global_step, state.global_step, int(state.epoch), 0))
        # A checkpoint from an epoch's last step is written before that epoch has ended.
        if guarded.position.epoch < int(state.epoch):
            guarded.run.end_epoch()

    def _data_order(self) -> dict[str, int]:
        trainer, args = self._trainer, self._trainer.args
        order = {"seed": args.seed if args.data_seed is None else args.data_seed}
        if not args.auto_find_batch_size:
            order["global_batch_size"] = trainer.get_total_train_batch_size(args)
        data = trainer.train_dataset
        if isinstance(data, Sized) and not isinstance(data, IterableDataset):
            order["data_size"] = len(data)
        return order


def _state_file(folder: Path, rank: int) -> Path:
    return folder / f"spikeguard_state_{rank}.json"


def _bases_before_mixin(cls: type) -> tuple[type, ...]:
    return cls.__mro__[1 : cls.__mro__.index(GuardMixin)]
