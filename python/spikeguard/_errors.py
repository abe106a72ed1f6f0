from __future__ import annotations

import logging
from typing import TYPE_CHECKING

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
    """The action `raise`. Raised on every rank, after the batch went on record."""

    verdict: Verdict


class AnomalyError(Error):
    """`detect_anomaly` found where a NaN or infinity was born."""

    finding: Finding


def report(text: str) -> None:
    """Tells the user. Unless logging is set up otherwise, it goes to standard error."""
    logging.getLogger("spikeguard").warning("spikeguard: %s", text)
