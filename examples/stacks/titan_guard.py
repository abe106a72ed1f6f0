"""A recipe to copy: torchtitan's Trainer under spikeguard. It was tested with torchtitan 0.4."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

import spikeguard


class GuardedEngine(TrainingEngine):
    options: dict[str, Any]

    def initialize(self, **arguments: Any) -> None:
        super().initialize(**arguments)
        optimizers = list(self.optim.optimizers)
        # After the verdict and before the update, so that a healthy run stays bit-equal.
        optimizers[0].register_step_pre_hook(self._clip)
        self.guard = spikeguard.Guard(
            torch.nn.ModuleList(self.model_parts),
            optimizers,
            scheduler=self.optim.lr_schedulers.schedulers,
            **self.options,
        )
        self.grad_norm = self.last_loss = torch.zeros(())

    def optim_step(self) -> torch.Tensor:
        self.num_completed_steps += 1
        if hasattr(self, "checkpointer"):
            self.checkpointer.maybe_wait_for_staging()
        # The loss is this rank's share of the mean, and only a pipeline's last stage has one.
        mesh = self.parallelism_context.get_optional_mesh("loss")
        has_loss = self.optim.pp_has_last_stage or not self.parallelism_context.pp_enabled
        verdict = self.guard.step(self.loss * (mesh.size() if mesh else 1) if has_loss else None)
        if verdict.applied:
            self.last_loss = self.loss.clone()
            if self.optim.ema is not None:
                self.optim.ema.step(self.num_completed_steps)
        else:
            # The Trainer logs this tensor next.
            self.loss.copy_(self.last_loss)
        return self.grad_norm

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()
        return state | {"guard": self.guard.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.guard.load_state_dict(state_dict["guard"])

    def close(self) -> None:
        if hasattr(self, "guard"):
            self.guard.close()
        super().close()

    def _clip(self, *_: object) -> None:
        self.grad_norm = self.optim.gradient_clipper.clip_grad_norm_(
            self.optim.parameters,
            self.optim.config.max_norm,
            parallelism_context=self.parallelism_context,
        )


def guarded(config: Trainer.Config, **options: Any) -> Trainer.Config:
    """The same configuration, for a Trainer with these options of `spikeguard.Guard`."""
    options.setdefault("directory", f"{config.dump_folder}/spikeguard")

    class GuardedTrainer(Trainer):
        engine_cls = type("Engine", (GuardedEngine,), {"options": options})

        # A configuration builds the class that declares it.
        @dataclass(kw_only=True, slots=True)
        class Config(Trainer.Config):
            pass

    return GuardedTrainer.Config(
        **{each.name: getattr(config, each.name) for each in fields(config)}
    )
