from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from . import _engine

if TYPE_CHECKING:
    from ._finding import Finding
    from ._verdict import Verdict


class Error(RuntimeError):
    """The base of everything that spikeguard raises."""


class InputError(Error, ValueError):
    """A bad option, or a file that cannot be used."""


class RankFailure(Error):
    """A rank failed or left early. Raised on every rank that is still there, naming that rank."""


class TrainingSpikeException(Error):
    """The guard has stopped the run. Raised on every rank, after the batch went on record."""

    verdict: Verdict
    """The verdict on the batch at which the guard stopped the run."""


class AnomalyError(Error):
    """`detect_anomaly` found where a NaN or infinity was born."""

    finding: Finding
    """Where it was born."""


def report(text: str) -> None:
    """Tells the user. Unless logging is set up otherwise, it goes to standard error."""
    logging.getLogger("spikeguard").warning("spikeguard: %s", _engine.printable(text))
