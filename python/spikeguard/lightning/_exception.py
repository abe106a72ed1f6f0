from __future__ import annotations

from typing import Any

from .. import _errors
from ._packages import SPIKE_EXCEPTIONS


class TrainingSpikeException(*SPIKE_EXCEPTIONS, _errors.TrainingSpikeException):  # type: ignore[misc]
    """Both Lightning's exception and spikeguard's, so that either `except` catches it.

    Only `GuardCallback` gives it a `verdict`.
    """

    def __init__(self, batch_idx: int, *args: Any) -> None:
        # Each of Lightning's classes would take the other's message for a batch index.
        self.args = SPIKE_EXCEPTIONS[0](batch_idx, *args).args
        self.batch_idx = batch_idx

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.batch_idx,), {**vars(self), "args": self.args}


def for_lightning(raised: _errors.TrainingSpikeException, batch_idx: int) -> TrainingSpikeException:
    """The guard's exception, with its words and its verdict."""
    error = TrainingSpikeException(batch_idx)
    error.args, error.verdict = raised.args, raised.verdict
    return error
