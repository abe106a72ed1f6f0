"""What CUDA graphs ask of a guard: no call in a capture, and gradients that stay in place."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from .._errors import InputError
from .gradients import Gradients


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
        # The last loss, and the one whose gradient was dropped.
        self._loss: weakref.ref[Tensor] | None = None
        self._loss_then: weakref.ref[Tensor] | None = None
        self._has_loss = self._is_same_loss = False

    def note_loss(self, loss: object) -> None:
        self._has_loss = True
        self._is_same_loss = self._loss_then is not None and self._loss_then() is loss
        self._loss = weakref.ref(loss) if isinstance(loss, Tensor) else None

    def before_dropping(self, gradients: Gradients) -> None:
        if (gradient := gradients.any_gradient()) is not None:
            self._dropped, self._version = weakref.ref(gradient), gradient._version
            self._loss_then = self._loss

    def before_verdict(self, gradients: Gradients) -> None:
        has_loss, self._has_loss = self._has_loss, False
        if self._dropped is None or not has_loss:
            return
        old = self._dropped()
        is_refilled = self._is_same_loss or (old is not None and old._version != self._version)
        if is_refilled and gradients.any_gradient() is None:
            raise InputError(
                "the pass has left no gradients, and seems to fill the tensors of an earlier one, "
                "as a CUDA graph does; set gradients_in_place=True, so that the guard keeps them"
            )
