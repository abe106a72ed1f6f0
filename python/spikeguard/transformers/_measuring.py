"""Reads a micro-batch's loss and signals from a Trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from .._errors import InputError
from .._torch.guarded_model import GuardedModel
from ._logs import mark_trl_metrics, trl_metrics
from ._set_up import makes_its_own_batches

_IGNORED_LABEL = -100


class Measuring:
    def __init__(self, trainer: Any, signals: Sequence[str]) -> None:
        self._trainer, self._signals, self._unseen_signals = trainer, signals, set(signals)
        self._outputs: dict[str, Any] = {}
        self._metrics: dict[str, float] = {}

    def watching_outputs(self) -> AbstractContextManager[object]:
        model: nn.Module = self._trainer.model
        return model.register_forward_hook(self._keep_outputs) if self._signals else nullcontext()

    def require_signals(self) -> None:
        if self._unseen_signals:
            raise InputError(
                f"the signal {min(self._unseen_signals)!r} has no values; the model's output or "
                "the metrics of a TRL trainer must hold a number of that name"
            )

    def can_be_run_again(self, inputs: Any) -> bool:
        trainer = self._trainer
        is_split = trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1
        return isinstance(inputs, Mapping) and not (is_split or makes_its_own_batches(trainer))

    def count_tokens(self, inputs: Any, num_items: Any) -> Tensor | None:
        """Where the Trainer's loss is this micro-batch's sum over the whole batch's token count."""
        trainer = self._trainer
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        per_token = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if not per_token or num_items is None or trainer.args.n_gpu > 1:
            return None
        return labels.ne(_IGNORED_LABEL).sum() if isinstance(labels, Tensor) else None

    def per_token(self, loss: Tensor, tokens: Tensor, num_items: Any) -> Tensor:
        args = self._trainer.args
        # The ranks of a tensor-parallel group hold the same tokens.
        shares = args.world_size // self._trainer.get_tp_size()
        ranks = shares if args.average_tokens_across_devices else 1
        per_token: Tensor = loss.float() * num_items / (tokens.to(loss.device) * ranks)
        return per_token

    def observe(
        self, guarded: GuardedModel, loss: Tensor, tokens: Tensor | None, num_items: Any
    ) -> None:
        trainer = self._trainer
        if tokens is None:
            guarded.observe("loss", loss * trainer.current_gradient_accumulation_steps)
        else:
            weight = tokens.to(loss.device).float()
            guarded.observe("loss", self.per_token(loss, tokens, num_items), weight)
        outputs, self._outputs = self._outputs, {}
        for name in self._signals:
            if (value := outputs.get(name, self._newest_metric(name))) is not None:
                guarded.observe(name, value)
                self._unseen_signals.discard(name)

    def _keep_outputs(self, model: nn.Module, inputs: object, outputs: object) -> None:
        if isinstance(outputs, Mapping) and model.training:
            self._outputs = {name: outputs[name] for name in self._signals if name in outputs}

    def _newest_metric(self, name: str) -> float | None:
        """One generation serves several steps, and TRL forgets its figures when it logs."""
        if values := trl_metrics(self._trainer).get(name):
            self._metrics[name] = values[-1]
        return self._metrics.get(name)

    def rerun(self, item: tuple[Any, Any]) -> Tensor:
        trainer, (inputs, num_items) = self._trainer, item
        tokens, take_back = self.count_tokens(inputs, num_items), mark_trl_metrics(trainer)
        with trainer.compute_loss_context_manager():
            prepared = trainer._prepare_inputs(inputs)
            loss: Tensor = trainer.compute_loss(
                trainer.model_wrapped, prepared, num_items_in_batch=num_items
            )
        take_back()
        if tokens is None:
            return loss.mean()
        return self.per_token(loss.mean(), tokens.clamp(min=1), num_items)
