"""Stops a bad training step before it reaches the weights, on all ranks together.

Importing this needs no PyTorch. `Guard`, `detect_anomaly` and `Monitor` load it when first used.
"""

import importlib
from typing import TYPE_CHECKING

from . import _engine
from ._analysis import Tuning, replay, tune
from ._detector import Detector, Judgement
from ._errors import AnomalyError, Error, InputError, RankFailure, TrainingSpikeException
from ._exclusions import Exclusions, exclude, include, read_exclusions
from ._finding import Finding
from ._scan import ScanResult, scan
from ._verdict import Event, Position, Rollback, Verdict

__version__: str = _engine.version

__all__ = [
    "AnomalyError",
    "Detector",
    "Error",
    "Event",
    "Exclusions",
    "Finding",
    "Guard",
    "InputError",
    "Judgement",
    "Monitor",
    "Position",
    "RankFailure",
    "Rollback",
    "ScanResult",
    "TrainingSpikeException",
    "Tuning",
    "Verdict",
    "detect_anomaly",
    "exclude",
    "include",
    "read_exclusions",
    "replay",
    "scan",
    "tune",
]

if TYPE_CHECKING:
    from ._torch.anomaly import detect_anomaly
    from ._torch.guard import Guard
    from ._torch.monitor import Monitor
else:
    _NEED_TORCH = {"Guard": "guard", "Monitor": "monitor", "detect_anomaly": "anomaly"}

    def __getattr__(name: str) -> object:
        if name in _NEED_TORCH:
            return getattr(importlib.import_module(f"._torch.{_NEED_TORCH[name]}", __name__), name)
        if name in ("lightning", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
