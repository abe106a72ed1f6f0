"""What CUDA graphs ask of a guard: no call in a capture, and gradients that stay in place."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from .._errors import InputError
from .gradients import Gradients
from .tensors import is_device


def refuse_capture(call: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InputError(
            f"guard.{call} was called while a CUDA graph is being captured; capture the forward "
            "and backward pass alone, call the guard after each replay, and set gradients_in_place"
        )


class RefillCheck:
    """A graph fills the same memory at each replay and never sets `.grad`. If the guard drops that,
    every later step would move nothing."""

    def __init__(self) -> None:
        self._dropped: weakref.ref[Tensor] | None = None
        self._version = 0
        # The memory and version of this batch's loss, and of the one whose gradient was dropped.
        self._loss: tuple[weakref.ref[object], int] | None = None
        self._loss_then: tuple[weakref.ref[object], int] | None = None

    def note_loss(self, loss: object) -> None:
        self._loss = None
        if type(loss) is Tensor and is_device(loss.device) and not loss.is_inference():
            self._loss = weakref.ref(loss.untyped_storage()), loss._version

    def before_dropping(self, gradients: Gradients) -> None:
        if (gradient := gradients.any_gradient()) is not None:
            self._dropped, self._version = weakref.ref(gradient), gradient._version
            self._loss_then = self._loss

    def before_verdict(self, has_loss: bool, gradients: Gradients) -> None:
        if self._dropped is None or not has_loss or gradients.any_gradient() is not None:
            return
        old = self._dropped()
        # Unlike an operator, a replay leaves the version of what it writes alone.
        is_replayed = self._loss is not None and self._loss == self._loss_then
        if is_replayed or (old is not None and old._version != self._version):
            raise InputError(
                "the pass has left no gradients, and seems to fill the tensors of an earlier one, "
                "as a CUDA graph does; set gradients_in_place=True, so that the guard keeps them"
            )
