"""Keeps state that is not finite out of the checkpoints of a Lightning Trainer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _errors
from .._torch.guarded_model import GuardedModel
from ._exception import for_lightning
from ._loop import wrap_method

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def require_finite_state(trainer: Trainer, guarded: GuardedModel) -> None:
    """Collective."""
    try:
        guarded.require_finite_state()
    except _errors.TrainingSpikeException as raised:
        raise for_lightning(raised, trainer.fit_loop.epoch_loop.batch_idx) from None


def scan_before_saves(trainer: Trainer, guarded: GuardedModel, undo: ExitStack) -> None:
    """The hook `on_save_checkpoint` would miss a checkpoint of the weights alone."""

    def save_checkpoint(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # After an exception the other ranks may be anywhere.
        if not trainer.interrupted:
            require_finite_state(trainer, guarded)
        save(*args, **kwargs)

    wrap_method(undo, trainer, "save_checkpoint", save_checkpoint)


def scan_after_exception(trainer: Trainer, guarded: GuardedModel, on_all_ranks: bool) -> None:
    """Holds back the checkpoint callbacks, which hear of an exception last.

    A second exception would hide the first, and keep the Trainer from tearing down.
    """
    # The exception may have been that the device is lost.
    with suppress(RuntimeError):
        try:
            guarded.require_finite_state(on_all_ranks)
        except _errors.TrainingSpikeException as raised:
            guarded.run.tell(f"no checkpoint after the exception: {raised}")
            for callback in trainer.checkpoint_callbacks:
                undo = ExitStack()
                wrap_method(undo, callback, "on_exception", partial(_pass_once, undo))


def _pass_once(undo: ExitStack, *_: object) -> None:
    undo.close()
