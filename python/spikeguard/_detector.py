from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from . import _engine
from ._errors import InputError
from ._options import DetectorOptions, to_json
from ._verdict import EventKind

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Judgement(NamedTuple):
    """What a detector makes of one value."""

    event: EventKind | None
    """None for an ordinary value."""
    expected: float
    """The prediction from earlier values; NaN when there are none."""
    limit: float
    """The value past which an event begins; infinite during warmup."""
    score: float
    """The smallest `threshold` under which this value would have passed."""


class Detector:
    """A running mean and variance detector for one signal. It can be copied and pickled.

    `ranks` says how many such detectors judge each batch side by side; the limit widens with it.
    The other keywords are those of :class:`.DetectorOptions`.
    """

    def __init__(self, *, ranks: int = 1, **options: Unpack[DetectorOptions]) -> None:
        self._arguments = (to_json(options), ranks)
        self._detector = _engine.Detector(*self._arguments)

    def judge(self, value: SupportsFloat) -> Judgement:
        """Judges a value against the earlier ones, and changes nothing."""
        return Judgement(*self._detector.judge(float(value)))

    def update(self, value: SupportsFloat) -> Judgement:
        """Judges a value, then learns from it."""
        return Judgement(*self._detector.update(float(value)))

    def state_dict(self) -> dict[str, Any]:
        """What the detector has learnt, for `load_state_dict`."""
        return {"detector": self._detector.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over what was learnt, and keeps its own options."""
        if not isinstance(state.get("detector"), str):
            raise InputError("this is not the state of a spikeguard.Detector")
        self._detector.load(state["detector"])

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments, **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._arguments = state["arguments"]
        self._detector = _engine.Detector(*self._arguments)
        self.load_state_dict(state)
