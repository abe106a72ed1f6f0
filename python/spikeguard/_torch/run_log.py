"""The metrics.csv of a run's folder, which `spikeguard replay`, `tune` and `report` read."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from .. import _engine
from .._errors import Error, report
from .._verdict import Verdict


class RunLog:
    """Rank 0's log. If the disk fails it, it says so and stops; the run goes on."""

    def __init__(self, directory: Path, tensorboard: bool) -> None:
        self._directory, self._tensorboard = directory, tensorboard
        self._file: _engine.RunLog | None = None
        self._failed = False
        self._last_time = time.perf_counter()

    def rewind(self) -> None:
        """The next row replaces what was logged for its batch and later ones."""
        self._file = None

    def write(self, verdict: Verdict, step: int, values: dict[str, float]) -> None:
        now = time.perf_counter()
        if verdict.applied:
            values["step_time"] = now - self._last_time
            if not math.isnan(verdict.grad_norm):
                values["avg_grad_norm"] = verdict.grad_norm
        self._last_time = now
        events = [f"{event.signal} {event.kind}: {event.action}" for event in verdict.events]
        events += ["excluded"] * verdict.excluded + ["overflow"] * verdict.overflow

        def write_row() -> None:
            if self._file is None:
                self._file = _engine.RunLog(self._directory, verdict.batch, self._tensorboard)
            number = step if verdict.applied else None
            self._file.write(verdict.batch, number, list(values.items()), "; ".join(events))

        self._attempt(write_row)

    def sync(self) -> None:
        if self._file is not None:
            self._attempt(self._file.sync)

    def _attempt(self, work: Callable[[], None]) -> None:
        if self._failed:
            return
        try:
            work()
        except Error as error:
            self._failed = True
            report(f"no more metrics are logged: {error}")
