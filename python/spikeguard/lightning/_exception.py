from __future__ import annotations

from typing import Any

from lightning.fabric.utilities import spike

from .. import _errors


class TrainingSpikeException(spike.TrainingSpikeException, _errors.TrainingSpikeException):
    """Both Lightning's exception and spikeguard's, so that either `except` catches it.

    Only `GuardCallback` gives it a `verdict`.
    """

    def __init__(self, batch_idx: int, *args: Any) -> None:
        super().__init__(batch_idx, *args)
        self.batch_idx = batch_idx

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.batch_idx,), {**vars(self), "args": self.args}


def for_lightning(raised: _errors.TrainingSpikeException, batch_idx: int) -> TrainingSpikeException:
    """The guard's exception, with its words and its verdict."""
    error = TrainingSpikeException(batch_idx)
    error.args, error.verdict = raised.args, raised.verdict
    return error
