from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Action = Literal["observe", "clip", "zero", "skip", "rollback", "raise"]
Cause = Literal["hardware", "samples", "data", "state", "recipe"]
EventKind = Literal["spike", "non_finite", "drift", "level_shift"]
Stop = Literal["end_of_data", "uneven_data", "requested"]


@dataclass(frozen=True)
class Position:
    """Where a run stands: the next batch to draw, and the steps applied so far."""

    batch: int
    """The index of the next batch. It counts from 0, through all epochs and skips."""
    step: int
    """How many updates have been applied."""
    epoch: int
    """The present epoch, counted from 0."""
    batch_in_epoch: int
    """The index of the next batch within its epoch."""


@dataclass(frozen=True)
class Event:
    """Something wrong with one signal in one batch. It prints as one sentence."""

    kind: EventKind
    """One of "spike", "non_finite", "drift" and "level_shift"."""
    signal: str
    """The value that was wrong: "loss", "grad_norm", a signal of yours, or "weights" for any state
    of the model or the optimizer. Empty for a batch that the program has dropped itself.
    """
    action: Action
    """What the guard did about it; "observe" if it only reported it."""
    batch: int
    """The index of the batch."""
    since_batch: int
    """Where a drift or level shift began; otherwise `batch`."""
    value: float
    """The worst rank's value, or the mean of all ranks where only that was flagged."""
    expected: float
    """What the detector had predicted for `value`."""
    limit: float
    """The value past which an event begins."""
    ranks: list[int]
    """The ranks that flagged it; all ranks where only their mean was flagged."""
    host: str
    """The worst rank's host; empty where only the mean was flagged."""
    micro_batch: int | None
    """The first micro-batch with a non-finite value, counted from 0, where there were several."""
    parameters: str
    """The first parameter with a non-finite gradient, or those that hold most of the norm."""
    origin: str
    """Where the first NaN or infinity was born, if the batch was run again to find out."""
    transient: bool
    """It did not come back when the batch was run again."""
    remedy: str
    """What to do next; empty where nothing is needed."""
    message: str
    """The whole event as one sentence."""
    cause: Cause | None = None
    """Under `recover`, where the trouble came from."""
    dropped_samples: int = 0
    """Above 0, the action applies to so many samples and not to their batch."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Rollback:
    """A return to the checkpoint at `to_batch`, which excludes the batches `first` to `last`.

    A return under `recover` that reads the data again excludes nothing, and `last` is then below
    `first`.
    """

    to_batch: int
    """The next batch to draw at the point that the run goes back to."""
    first: int
    """The first excluded batch."""
    last: int
    """The last excluded batch."""
    attempt: int
    """1 for the first try at this trouble."""


@dataclass(frozen=True)
class Verdict:
    """The guard's decision on one batch. It is the same on every rank."""

    batch: int
    """The index of the batch, counted from 0 at the start of the run."""
    applied: bool
    """Whether the optimizer steps on this batch."""
    action: Action
    """The strongest action among the events, or "observe" where there are none."""
    events: list[Event]
    """All that was wrong with this batch; empty for an ordinary one."""
    loss: float
    """The weighted mean of the finite losses of all ranks; NaN where there are none."""
    grad_norm: float
    """The norm of the averaged gradient before `max_grad_norm` clips it; NaN if not measured."""
    lr_scale: float
    """The factor on the rate in this step: 1, unless a rollback or `recover` has lowered it."""
    excluded: bool
    """The batch was already excluded."""
    overflow: bool
    """A loss scaler overflowed. The batch is dropped, and is no event."""
    stop: Stop | None
    """Why the loop should end here: "end_of_data", "uneven_data" or "requested"; else None."""
    rollback: Rollback | None
    """Where the run goes back to, if the action is "rollback"."""
    reason: str
    """Why the loop stops, or why the guard acts as the events alone would not have it."""
    cause: Cause | None = None
    """Under `recover`, where a trouble in this batch came from: "hardware", "samples", "data",
    "state" or "recipe".
    """
    dropped_samples: int = 0
    """How many broken samples were left out of it, on all ranks together."""


def waiting_verdict(batch: int) -> Verdict:
    """For a micro-batch after which more are accumulated."""
    nan = float("nan")
    return Verdict(
        batch, False, "observe", [], nan, nan, 1, False, False, None, None, "accumulating"
    )


def verdict_from(fields: dict[str, Any]) -> Verdict:
    fields["events"] = [Event(**event) for event in fields["events"]]
    if fields["rollback"]:
        fields["rollback"] = Rollback(*fields["rollback"])
    return Verdict(**fields)
