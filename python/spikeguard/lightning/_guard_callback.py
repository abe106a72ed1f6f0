from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import InputError
from .._options import TrainerOptions
from .._torch.communicators import Communicator, communicator_for
from .._torch.in_trainer import InTrainer, Parts, check_options
from .._torch.loaders import data_order_of
from .._torch.non_finite_state import finite_names
from .._torch.wrapping import is_of_class
from .._verdict import Position, Verdict
from ._data import DataPlace
from ._exception import TrainingSpikeException
from ._loop import AutomaticLoop, GuardedLoop
from ._manual_loop import ManualLoop, options_for_several
from ._packages import CALLBACKS
from ._saving import Saves

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from typing_extensions import Unpack

_STATE_VERSION = 1
_OLDER_CHECKPOINTS = "ModelCheckpoint keeps older ones with save_top_k=-1."


class GuardCallback(*CALLBACKS):  # type: ignore[misc]
    """The full guard for a Lightning Trainer: a verdict before each optimizer step, and excluded
    batches left out on a restart.

    It takes the keywords of :class:`.TrainerOptions`. `directory` defaults to the folder
    `spikeguard` in the Trainer's `default_root_dir`. A signal's values are read from the dictionary
    that `training_step` returns, or under manual optimization from what it logs.

    Apart from `announce_change`, its methods are hooks that Lightning calls.
    """

    def __init__(self, **options: Unpack[TrainerOptions]) -> None:
        check_options(options)
        self._options = options
        self.verdict: Verdict | None = None
        """The verdict on the last batch."""
        # Each rank's state, from a checkpoint or the last fit.
        self._ranks: list[dict[str, Any]] = []
        self._loop: GuardedLoop | None = None
        self._place: DataPlace | None = None
        self._saves: Saves | None = None
        self._finite_before_resume: list[str] = []
        self._change_is_announced = False
        self._undo = ExitStack()

    def announce_change(self) -> None:
        """Says that the loss changes on purpose with the next verdict, as `Guard`'s does."""
        self._change_is_announced = self._loop is None
        if self._loop is not None:
            self._loop.guard.announce_change()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No later hook comes before the weights of a checkpoint are loaded, nor before
        # `estimated_stepping_batches` has begun the loader.
        if stage == "fit":
            self._finite_before_resume = finite_names(pl_module)
            self._place = DataPlace(trainer, pl_module, self._undo)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.handles_gradient_accumulation:
            raise InputError(
                f"{type(trainer.strategy).__name__} keeps the gradients to itself, so "
                "GuardCallback cannot judge them; use spikeguard.Guard with Fabric, or "
                "SpikeDetection, which watches the loss alone"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._place is not None
        communicator = communicator_for(trainer.world_size)
        kind = AutomaticLoop if pl_module.automatic_optimization else ManualLoop
        self._loop = loop = kind(trainer, self._undo, self._keep_verdict)
        options = self._options_for(trainer, communicator)
        if kind is ManualLoop:
            options = options_for_several(options, len(trainer.optimizers))
        loop.guard = InTrainer("Lightning", communicator, options, _parts_of(trainer), loop.rerun)
        self._undo.callback(loop.guard.close)
        if "directory" not in self._options and (logger := trainer.logger) is not None:
            loop.experiment_name = f"{logger.name} {logger.version}"
        self._saves = Saves(trainer, loop.guard, self._undo)
        self._resume(trainer, loop.guard, self._place)
        if self._change_is_announced:
            self.announce_change()

    def on_train_batch_end(self, *_: object) -> None:
        if self._saves is not None:
            self._saves.renew_outdated()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # What is saved from here on is saved without the guard.
        if self._loop and self._saves and self._guard is not None:
            self._saves.require_finite_state()
            self._loop.log_counts()
            self._guard.finish()
        self._finish(on_all_ranks=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        self._place = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        on_all_ranks = isinstance(exception, TrainingSpikeException)
        if self._saves is not None and self._guard is not None:
            self._guard.guarded.note_exit(exception)
            self._saves.after_exception(exception, on_all_ranks)
        self._finish(on_all_ranks)

    def state_dict(self) -> dict[str, Any]:
        ranks = self._ranks if self._guard is None else [self._own_state(self._guard)]
        return {"version": _STATE_VERSION, "ranks": ranks}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning stores rank 0's state alone.
        if (guard := self._guard) is not None:
            guard.guarded.run.sync_log()
            ranks = guard.communicator.share(self._own_state(guard))
            checkpoint["callbacks"][self.state_key]["ranks"] = ranks

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != _STATE_VERSION:
            raise InputError(f"this is not a version {_STATE_VERSION} state of a GuardCallback")
        self._ranks = state_dict["ranks"]

    @property
    def _guard(self) -> InTrainer | None:
        """From the first batch of a fit on, or from its resume."""
        guard: InTrainer | None = getattr(self._loop, "guard", None)
        return guard if guard is not None and guard.is_running else None

    def _keep_verdict(self, verdict: Verdict) -> None:
        assert self._saves is not None
        self.verdict = verdict
        self._saves.note(verdict)

    def _options_for(self, trainer: Trainer, communicator: Communicator) -> dict[str, Any]:
        return {
            "directory": Path(trainer.default_root_dir, "spikeguard"),
            # Many programs give each rank a seed or a shard of its own.
            "data_order": communicator.share(_data_order(trainer))[0],
        } | dict(self._options)

    def _own_state(self, guard: InTrainer) -> dict[str, Any]:
        assert self._place is not None
        state = guard.guarded.run.save_state()
        return {"guard": state, "data": self._place.state(), "subfolder": guard.subfolder}

    def _resume(self, trainer: Trainer, guard: InTrainer, place: DataPlace) -> None:
        if trainer.fit_loop.epoch_loop.batch_progress.total.ready == 0:
            return
        communicator, finite = guard.communicator, self._finite_before_resume
        data: dict[str, Any] = {}
        if self._ranks:
            state = self._ranks[communicator.rank % len(self._ranks)]
            guard.resume(state["guard"], state.get("subfolder", "."), finite, _OLDER_CHECKPOINTS)
            data = state["data"] if len(self._ranks) == communicator.size else {}
        else:
            steps = trainer.global_step
            guard.join(Position(steps, steps, trainer.current_epoch, 0), finite)
        if trainer.ckpt_path is not None:
            place.go_to(data)

    def _finish(self, on_all_ranks: bool) -> None:
        if (guard := self._guard) is not None:
            own = self._own_state(guard)
            self._ranks = guard.communicator.share(own) if on_all_ranks else [own]
        self._loop = self._place = self._saves = None
        self._undo.close()


def _parts_of(trainer: Trainer) -> Parts:
    # An average that has taken in damaged weights goes back with them.
    averages = [each for each in trainer.callbacks if is_of_class(each, "WeightAveraging")]
    return Parts(
        trainer.model or trainer.lightning_module,
        list(trainer.optimizers),
        getattr(trainer.precision_plugin, "scaler", None),
        {f"average_{number}": each._average_model for number, each in enumerate(averages)},
    )


def _data_order(trainer: Trainer) -> dict[str, int]:
    draws = trainer.accumulate_grad_batches * trainer.world_size
    order = data_order_of(trainer.train_dataloader, draws)
    if any(is_of_class(each, "GradientAccumulationScheduler") for each in trainer.callbacks):
        order.pop("global_batch_size", None)
    if trainer.reload_dataloaders_every_n_epochs:
        order.clear()
    if os.environ.get("PL_GLOBAL_SEED", "").isdecimal():
        order["seed"] = int(os.environ["PL_GLOBAL_SEED"])
    return order
