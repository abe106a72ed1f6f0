from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler

from .._errors import InputError
from .._options import RunOptions, engine_options
from .._torch.communicators import communicator_for
from .._torch.data import data_order_of
from .._torch.guarded_model import GuardedModel
from .._torch.non_finite_state import finite_names
from .._verdict import Position, Verdict
from ._data import DataPlace
from ._exception import TrainingSpikeException
from ._loop import GuardedLoop
from ._saving import require_finite_state, scan_after_exception, scan_before_saves

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from typing_extensions import Unpack

_STATE_VERSION = 1


class GuardCallback(Callback):
    """The full guard for a Lightning Trainer: a verdict before each optimizer step, and excluded
    batches left out on a restart.

    It takes the options of `spikeguard.Guard`. `directory` defaults to the folder `spikeguard` in
    the Trainer's `default_root_dir`. A signal's values are read from the dictionary that
    `training_step` returns.
    """

    def __init__(self, **options: Unpack[RunOptions]) -> None:
        engine_options(options)
        self._options = options
        self.verdict: Verdict | None = None
        """The verdict on the last batch."""
        # Each rank's state, from a checkpoint or the last fit.
        self._ranks: list[dict[str, Any]] = []
        self._guarded: GuardedModel | None = None
        self._place: DataPlace | None = None
        self._finite_before_resume: list[str] = []
        self._change_is_announced = False
        self._undo = ExitStack()

    def announce_change(self) -> None:
        """Says that the loss changes on purpose with the next verdict, as `Guard`'s does."""
        self._change_is_announced = self._guarded is None
        if self._guarded is not None:
            self._guarded.run.announce_change()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No later hook comes before the weights of a checkpoint are loaded.
        if stage == "fit":
            self._finite_before_resume = finite_names(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise InputError(
                "GuardCallback needs automatic optimization; in a training_step that steps its own "
                "optimizers, use spikeguard.Guard"
            )
        if trainer.strategy.handles_gradient_accumulation:
            raise InputError(
                f"{type(trainer.strategy).__name__} keeps the gradients to itself, so "
                "GuardCallback cannot judge them; SpikeDetection watches the loss alone"
            )
        self._place = DataPlace(trainer, pl_module, self._undo)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._place is not None
        communicator = communicator_for(trainer.world_size)
        defaults = {
            "directory": Path(trainer.default_root_dir, "spikeguard"),
            # Many programs give each rank a seed or a shard of its own.
            "data_order": communicator.share(_data_order(trainer))[0],
        }
        self._guarded = guarded = GuardedModel(
            trainer.model or pl_module,
            trainer.optimizers,
            communicator,
            defaults | dict(self._options),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            framework="Lightning",
        )
        self._undo.callback(guarded.close)
        GuardedLoop(trainer, guarded, self._undo, self._keep_verdict)
        scan_before_saves(trainer, guarded, self._undo)
        self._resume(trainer, guarded, self._place)
        if self._change_is_announced:
            self.announce_change()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # What is saved from here on is saved without the guard.
        if self._guarded is not None:
            require_finite_state(trainer, self._guarded)
        self._finish(on_all_ranks=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        self._place = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        on_all_ranks = isinstance(exception, TrainingSpikeException)
        if self._guarded is not None:
            scan_after_exception(trainer, self._guarded, on_all_ranks)
        self._finish(on_all_ranks)

    def state_dict(self) -> dict[str, Any]:
        ranks = self._ranks if self._guarded is None else [self._own_state()]
        return {"version": _STATE_VERSION, "ranks": ranks}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning stores rank 0's state alone.
        if self._guarded is not None:
            self._guarded.run.sync_log()
            ranks = self._guarded.communicator.share(self._own_state())
            checkpoint["callbacks"][self.state_key]["ranks"] = ranks

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != _STATE_VERSION:
            raise InputError(f"this is not a version {_STATE_VERSION} state of a GuardCallback")
        self._ranks = state_dict["ranks"]

    def _keep_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def _own_state(self) -> dict[str, Any]:
        assert self._guarded is not None
        assert self._place is not None
        return {"guard": self._guarded.run.save_state(), "data": self._place.state()}

    def _resume(self, trainer: Trainer, guarded: GuardedModel, place: DataPlace) -> None:
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.total.ready == 0:
            return
        guarded.run.withdraw_exemptions(self._finite_before_resume)
        communicator = guarded.communicator
        data: dict[str, Any] = {}
        if self._ranks:
            state = self._ranks[communicator.rank % len(self._ranks)]
            guarded.load_state(state["guard"])
            data = state["data"] if len(self._ranks) == communicator.size else {}
        else:
            steps = trainer.global_step
            guarded.start_at(Position(steps, steps, trainer.current_epoch, 0))
        if trainer.ckpt_path is not None:
            place.go_to(data)

    def _finish(self, on_all_ranks: bool) -> None:
        if self._guarded is not None:
            own = self._own_state()
            self._ranks = self._guarded.communicator.share(own) if on_all_ranks else [own]
        self._guarded = self._place = None
        self._undo.close()


def _data_order(trainer: Trainer) -> dict[str, int]:
    draws = trainer.accumulate_grad_batches * trainer.world_size
    order = data_order_of(trainer.train_dataloader, draws)
    if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
        order.pop("global_batch_size", None)
    if trainer.reload_dataloaders_every_n_epochs:
        order.clear()
    if os.environ.get("PL_GLOBAL_SEED", "").isdecimal():
        order["seed"] = int(os.environ["PL_GLOBAL_SEED"])
    return order
