"""`spikeguard replay` and `spikeguard tune` on arrays."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _engine
from ._errors import InputError
from ._exclusions import first_and_last
from ._options import Options, PathLike, split_config
from ._verdict import Event

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack

    Run = ArrayLike | Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Tuning:
    """The settings that `tune` chose."""

    options: dict[str, Any]
    """Keyword options for `Guard` and `replay`."""
    warnings: list[str]
    """What was assumed, and where the result is weak."""
    report: dict[str, Any] = field(repr=False)
    """The object that `spikeguard tune --json` prints."""


def replay(run: Run, /, **options: Unpack[Options]) -> list[Event]:
    """The events that a guard would have seen in a run. `Event.batch` is the step.

    `run` is an array of losses, or named arrays: `loss`, `grad_norm`, signals of yours and, if the
    steps are not 0, 1, 2..., `step`. A masked entry was not logged, which is not the same as NaN.
    As in a log, a step with no value at all is left out.
    """
    return [Event(**fields) for fields in _engine.replay(_series(run, 1), *split_config(options))]


def tune(
    *runs: Run,
    max_alarms: float = 5.0,
    ranks: int | None = None,
    bad_steps: Iterable[int | range] = (),
    out: PathLike | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """Finds the window and threshold that detect the smallest spike in runs like these.

    `max_alarms` is the budget of false alarms per 10,000 steps on `ranks` ranks. `bad_steps` are
    known faults, which are to be caught. `out` gets the options file that `config=` loads.
    """
    series = [_series(run, number) for number, run in enumerate(runs, 1)]
    bad = [first_and_last(steps) for steps in bad_steps]
    report = json.loads(_engine.tune(series, *split_config(options), max_alarms, ranks, bad, out))
    keywords = copy.deepcopy(report["options"])
    del keywords["version"]
    return Tuning(keywords, list(report["warnings"]), report)


def _series(run: Run, number: int) -> _engine.Run:
    arrays = dict(run) if hasattr(run, "keys") else {"loss": run}  # type: ignore[arg-type]
    columns = {str(name): _column(name, values) for name, values in arrays.items()}
    steps = columns.pop("step", None)
    if not columns:
        raise InputError("the run has no values: give an array of losses, or named arrays")
    if steps is None:
        whole_steps = list(range(len(next(iter(columns.values())))))
    else:
        whole_steps = [int(step) for step in steps if step is not None and step.is_integer()]
        if len(whole_steps) != len(steps):
            raise InputError("step must hold whole numbers")
    return f"run {number}", whole_steps, list(columns.items())


def _column(name: object, values: object) -> list[float | None]:
    try:
        array = np.asanyarray(values)
        if array.dtype == object:
            array = np.ma.array(array, mask=[value is None for value in array]).astype(np.float64)
        array = array.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    if array.ndim != 1:
        raise InputError(f"{name} has shape {array.shape}, but must have one value per step")
    column: list[float | None] = array.tolist()
    return column
