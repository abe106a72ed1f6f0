"""The keyword options of the package, named and nested as in an options file.

Each class here only describes the keys of a dictionary. Pass keywords and plain dictionaries, as in
`Guard(model, optimizer, recover=True, loss={"threshold": 8})`. The engine checks them.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Literal, TypedDict

import numpy as np

from . import _engine
from ._errors import InputError
from ._verdict import Action, Event

PathLike = str | os.PathLike[str]


class DetectorOptions(TypedDict, total=False):
    """How a detector decides that a value is unusual. These are the keywords of `Detector`."""

    window: int
    """How many recent values the spread is measured over. The default is 1024."""
    threshold: float
    """How many standard deviations past the expected value a spike is. The default is 6."""
    warmup: int
    """How many values are seen before a finite one can be flagged. The default is 4."""
    finite_only: bool
    """On by default: any NaN or infinity is an event. Off, only infinity in the bad direction."""
    mode: Literal["min", "max"]
    """Which direction is good: "min", the default, for a loss, and "max" for an accuracy."""
    atol: float | None
    """If set, a spike must also be this far from the expected value."""
    rtol: float | None
    """A spike must also be this share of the expected value away. Unset: 4% at threshold 6."""
    rule: Literal["adaptive", "lightning"]
    """The default, "adaptive", is spikeguard's rule. "lightning" is that of `SpikeDetection`."""


class SignalOptions(DetectorOptions, total=False):
    """How one signal is judged. It also takes the keys of :class:`.DetectorOptions`."""

    on_spike: Action
    """The action for every spike or non-finite value of this signal.

    If it is unset, the guard clips a spike of the gradient norm and skips any other, but trains on
    a spike that is slight or keeps coming back.
    """
    on_drift: Action
    """The action when the signal slowly gets worse: "observe", "rollback" or "raise"."""
    on_level_shift: Action
    """The action when the signal jumps and stays worse: "observe", "rollback" or "raise"."""


class SkipBudget(TypedDict, total=False):
    """How many skips the guard accepts before it raises."""

    in_a_row: int
    """The most skips in a row. The default is 20."""
    share: float
    """The largest share of the last `window` batches that may be skipped. The default is 0.25."""
    window: int
    """How many recent batches `share` refers to. The default is 200."""


class RollbackOptions(TypedDict, total=False):
    """How the guard goes back to a checkpoint or a snapshot."""

    lookback: int
    """How many trained batches before the trouble are excluded with it. The default is 8."""
    max_attempts: int
    """How often the guard tries at one trouble before it raises. The default is 3."""
    probation: int
    """For this many batches after the undone steps are done again, a trouble counts as the same
    one. The default is 20.
    """
    lr_scale: float
    """A factor on the learning rate after a rollback. The default is 1."""
    lr_batches: int
    """For how many batches `lr_scale` applies. The default is 100."""


class RecoveryOptions(TypedDict, total=False):
    """How far the option `recover` goes."""

    budget: float
    """How many extra forward and backward passes `recover` may spend for each batch of the run, on
    top of 256. The default is 3.
    """
    max_attempts: int
    """How often in a row the guard goes back, with no cap on the rate lifted in between, before it
    stops the run. The default is 6.
    """
    signal: str
    """One of `signals`, by which the model is judged where the loss says little."""


class DataOrder(TypedDict, total=False):
    """What fixes the order of the data. Files written under other values are refused."""

    seed: int | None
    """The seed with which you shuffle the data."""
    global_batch_size: int | None
    """The samples in one batch, over all ranks and micro-batches."""
    data_size: int | None
    """The size of the dataset."""


class Options(TypedDict, total=False):
    """The keywords that `Guard`, `replay` and `tune` share."""

    config: PathLike | None
    """An options file, such as `tune` writes. The other keywords override it."""
    preset: Literal["lightning"]
    """Judges the loss by the rule of Lightning's `SpikeDetection`, and raises on a spike."""
    on_spike: Action
    """Sets both `loss.on_spike` and `on_non_finite_gradient`, each where the action is allowed."""
    loss: SignalOptions
    """How the loss is judged."""
    grad_norm: SignalOptions
    """How the norm of the gradient is judged."""
    signals: Mapping[str, SignalOptions]
    """Further values to judge, by the names under which you pass them to `observe` or `step`."""
    on_non_finite_gradient: Action
    """One of "zero", "skip", "rollback" and "raise". The default is to skip the batch."""
    max_grad_norm: float | None
    """If set, the averaged gradient of every step is clipped to this norm."""
    lookback: int
    """How many earlier batches the action "raise" also excludes. The default is 0."""
    budget: SkipBudget
    """How many skips the guard accepts before it raises."""
    rollback: RollbackOptions
    """How the guard goes back to a checkpoint or a snapshot."""


class RunOptions(Options, total=False):
    """The keywords of `Guard`. It also takes those of :class:`.Options`."""

    directory: PathLike | None
    """The run's folder, on rank 0's host. Without it nothing is stored."""
    excluded: PathLike | None
    """Another run's excluded-batches file or folder, whose exclusions this run takes over."""
    data_order: DataOrder
    """What fixes the order of the data, so that files of another order are refused."""
    enabled: bool
    """If False, nothing is judged. Ranks still average, clip, omit exclusions and stop together."""
    watch: bool
    """If True, the guard reports what it would do, and trains as if `enabled` were False."""
    recover: bool
    """If True, the guard finds the cause of a trouble by experiment and mends that.

    See :meth:`spikeguard.Guard.run`. Where the data cannot be read again, the guard restores older
    weights, lets the data go on, and excludes the batches in between.
    """
    recovery: RecoveryOptions
    """The limits of `recover`."""
    tensorboard: bool
    """If True, the guard writes TensorBoard's event files beside metrics.csv."""
    on_event: Callable[[Event], object] | None
    """A function that gets each event on rank 0. All ranks wait while it runs."""


class TrainerOptions(RunOptions, total=False):
    """The options in Lightning and Transformers, together with those of :class:`.RunOptions`."""

    snapshot_every: int
    """The steps between the copies of the state that are kept in memory. It needs `recover`."""
    snapshot_memory: int | None
    """The most bytes that those copies may take on a rank. It needs `recover`."""


def to_json(options: Mapping[str, object]) -> str:
    return json.dumps({name: _plain(value, name) for name, value in options.items()})


def split_config(options: Mapping[str, object]) -> tuple[PathLike | None, str]:
    """The options file, and the options that override it as JSON."""
    rest = dict(options)
    config = _pop_path(rest, "config")
    return config, to_json(rest)


def engine_options(options: Mapping[str, object]) -> _engine.GuardOptions:
    """Checks `RunOptions` on this rank."""
    rest = dict(options)
    rest.pop("tensorboard", None)
    on_event = rest.pop("on_event", None)
    if on_event is not None and not callable(on_event):
        raise InputError(f"on_event is {on_event!r}, but must be a function")
    paths = [_pop_path(rest, name) for name in ("directory", "excluded")]
    run = {name: rest.pop(name) for name in ("data_order", "enabled") if name in rest}
    return _engine.run_options(*split_config(rest), to_json(run), *paths)


def require_count(name: str, value: object, least: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) < 2**31
    ):
        raise InputError(f"{name} is {value!r}, but must be a whole number of at least {least}")


def _pop_path(options: dict[str, object], name: str) -> PathLike | None:
    path = options.pop(name, None)
    if path is not None and not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} is {path!r}, but must be a path")
    return path


def _plain(value: object, name: str) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise InputError(f"{name} is {value!r}, but must be a number, a string or a dictionary")
