"""Keeps the batches that were not trained on out of the figures that a Trainer logs."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import fmean
from typing import Any

from .._verdict import Verdict


class LossLog:
    """The Trainer divides by all its steps. As long as each was trained on, its figures stand."""

    def __init__(self) -> None:
        self._batches: list[int] = []
        self._losses: list[float] = []
        self._since_last_row: list[float] = []
        self._row_is_spoilt = self._run_is_spoilt = self._last_was_refused = False

    def note(self, verdict: Verdict) -> None:
        if verdict.rollback is not None:
            kept = bisect_left(self._batches, verdict.rollback.to_batch)
            del self._batches[kept:], self._losses[kept:]
        # An unguarded run logs the loss of a batch that overflowed, too.
        self._last_was_refused = not (verdict.applied or verdict.overflow)
        if self._last_was_refused:
            self._row_is_spoilt = self._run_is_spoilt = True
        elif math.isfinite(verdict.loss):
            self._batches.append(verdict.batch)
            self._losses.append(verdict.loss)
            self._since_last_row.append(verdict.loss)

    def correct(self, logs: dict[str, float]) -> None:
        if "train_loss" in logs and self._run_is_spoilt:
            _put_mean(logs, "train_loss", self._losses)
        if "loss" not in logs:
            return
        if self._row_is_spoilt:
            _put_mean(logs, "loss", self._since_last_row or self._losses[-1:])
        if self._last_was_refused:
            logs.pop("grad_norm", None)
        self._since_last_row, self._row_is_spoilt = [], False

    def corrected_output(self, output: Any) -> Any:
        if not (self._run_is_spoilt and self._losses and hasattr(output, "training_loss")):
            return output
        return output._replace(training_loss=fmean(self._losses))


def _put_mean(logs: dict[str, float], name: str, losses: list[float]) -> None:
    if losses:
        logs[name] = fmean(losses)
    else:
        del logs[name]


def trl_metrics(trainer: object) -> dict[str, list[float]]:
    """What TRL's trainers collect at each pass, and average when they log."""
    collected = getattr(trainer, "_metrics", None)
    found: dict[str, list[float]] = (
        collected.get("train", {}) if isinstance(collected, dict) else {}
    )
    return found


def mark_trl_metrics(trainer: Any) -> Callable[[], None]:
    """Returns the function that takes back what is collected from now on."""
    lengths = {name: len(values) for name, values in trl_metrics(trainer).items()}
    tokens = getattr(trainer, "_total_train_tokens", None)

    def take_back() -> None:
        metrics = trl_metrics(trainer)
        for name in list(metrics):
            del metrics[name][lengths.get(name, 0) :]
            if not metrics[name]:
                del metrics[name]
        if tokens is not None:
            trainer._total_train_tokens = tokens
            if "num_tokens" in metrics:
                metrics["num_tokens"] = [tokens]

    return take_back
