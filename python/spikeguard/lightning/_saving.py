"""Keeps the checkpoints of a Lightning Trainer finite, and of use after a return."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _engine, _errors
from .._torch.in_trainer import InTrainer
from .._torch.wrapping import wrap_method
from .._verdict import Verdict
from ._exception import for_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Saves:
    def __init__(self, trainer: Trainer, guard: InTrainer, undo: ExitStack) -> None:
        self._trainer, self._guard = trainer, guard
        # By path, the batch at which it was saved, and with which further arguments.
        self._saved: dict[str, tuple[int, tuple[Any, ...], dict[str, Any]]] = {}
        self._returned_to: int | None = None
        # The hook `on_save_checkpoint` would miss a checkpoint of the weights alone.
        wrap_method(undo, trainer, "save_checkpoint", self._save_checkpoint)

    def require_finite_state(self) -> None:
        """Collective."""
        try:
            self._guard.guarded.require_finite_state()
        except _errors.TrainingSpikeException as raised:
            raise for_lightning(raised, self._trainer.fit_loop.epoch_loop.batch_idx) from None

    def note(self, verdict: Verdict) -> None:
        if verdict.rollback is not None:
            self._returned_to = verdict.rollback.to_batch

    def renew_outdated(self) -> None:
        """Collective. A requeued job resumes from the newest, which a return may have outdated."""
        to_batch, self._returned_to = self._returned_to, None
        if to_batch is None:
            return
        newest = set()
        for saver in self._trainer.checkpoint_callbacks:
            newest.add(getattr(saver, "last_model_path", ""))
            if getattr(saver, "monitor", "") is None:
                newest.add(saver.best_model_path)
        for path in sorted(newest & self._saved.keys()):
            batch, args, kwargs = self._saved[path]
            if batch > to_batch:
                self._trainer.save_checkpoint(path, *args, **kwargs)

    def after_exception(self, exception: BaseException, on_all_ranks: bool) -> None:
        """Holds back the checkpoint callbacks, which hear of an exception last.

        A second exception would hide the first, and keep the Trainer from tearing down.
        """
        guarded, folder = self._guard.guarded, self._guard.folder
        # The exception may have been that the device is lost.
        with suppress(RuntimeError):
            try:
                guarded.require_finite_state(on_all_ranks)
            except _errors.TrainingSpikeException as raised:
                guarded.run.tell(f"no checkpoint after the exception: {raised}")
                for callback in self._trainer.checkpoint_callbacks:
                    undo = ExitStack()
                    wrap_method(undo, callback, "on_exception", partial(_pass_once, undo))
                return
            if on_all_ranks and self._returned_to is not None and folder is not None:
                self._trainer.save_checkpoint(folder / "best.ckpt")
                where = _engine.printable(str(folder / "best.ckpt"))
                guarded.run.tell(f"the best state is in {where}")

    def _save_checkpoint(
        self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        # After an exception the other ranks may be anywhere.
        if self._guard.is_running and not self._trainer.interrupted:
            self.require_finite_state()
            self._saved[os.fspath(filepath)] = self._guard.guarded.position.batch, args, kwargs
        save(filepath, *args, **kwargs)


def _pass_once(undo: ExitStack, *_: object) -> None:
    undo.close()
