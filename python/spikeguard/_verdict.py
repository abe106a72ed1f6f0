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
    step: int
    epoch: int
    batch_in_epoch: int


@dataclass(frozen=True)
class Event:
    """Something wrong with one signal in one batch. It prints as one sentence."""

    kind: EventKind
    signal: str
    """Empty for a batch that the program has dropped itself."""
    action: Action
    batch: int
    since_batch: int
    """Where a drift or level shift began; otherwise `batch`."""
    value: float
    expected: float
    limit: float
    ranks: list[int]
    """The ranks that flagged it; all ranks where only their mean was flagged."""
    host: str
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
    first: int
    last: int
    attempt: int


@dataclass(frozen=True)
class Verdict:
    """The guard's decision on one batch. It is the same on every rank."""

    batch: int
    applied: bool
    """Whether the optimizer steps on this batch."""
    action: Action
    """The strongest action among the events; `observe` where there are none."""
    events: list[Event]
    loss: float
    """The weighted mean of the finite losses of all ranks; NaN where there are none."""
    grad_norm: float
    """The norm of the averaged gradient before `max_grad_norm` clips it; NaN if not measured."""
    lr_scale: float
    """What the learning rate is multiplied by in this step: 1, except under a cut or a cap."""
    excluded: bool
    """The batch was already excluded."""
    overflow: bool
    """A loss scaler overflowed. The batch is dropped, and is no event."""
    stop: Stop | None
    rollback: Rollback | None
    reason: str
    """Why the loop stops, or why the guard acts as the events alone would not have it."""
    cause: Cause | None = None
    """Under `recover`, where a trouble in this batch came from."""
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
